// Package wire holds the formats that the guest agent shares with the owner,
// the host and the key broker.
//
// The host reaches the agent over a link (link.go). Through it the owner makes
// one TLS connection (tls.go), on which frames go in this order:
//
//	agent  Hello       evidence over this connection and the agent's keys
//	owner  Job         the manifest, sent only once Hello is verified
//	owner  Challenge   \
//	agent  Evidence     } for each broker that the manifest names
//	owner  Release     /
//	owner  a tree for each input
//	owner  the checkpoint that the manifest names, if any, as Stdin
//	owner  Begin       without which the agent starts nothing
//	agent  Started
//	both   Stdin, Signal, Resize, CloseStream; Stdout, Stderr, StdinTaken, Alive
//	agent  Exit
//	agent  the tree of /out, if Job asked for it; or sealed output, as Stdout
//	agent  Account
//
// After Started, a detached run takes an Expiry and answers Started again. Each later
// connection goes from Job straight to Started, and gets all output from its beginning.
//
// The agent may send a Failure in place of any frame, and then says no more.
package wire
