// Package wire holds the formats that the guest agent shares with the owner,
// the host and the key broker.
package wire
