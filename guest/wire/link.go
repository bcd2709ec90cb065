package wire

import (
	"io"
	"time"

	"github.com/hashicorp/yamux"
)

// The link is the one byte stream between host and guest. The agent sends Ready
// or a Failure. On a simulated platform the host answers with Start, and a restored
// agent sends Ready again. From then on the link carries yamux, and the host speaks
// first: it opens a stream for each owner's connection. The agent opens a stream for
// each request of its own, and names the service in its first byte.

// Version is that of every exchange in this package.
const Version = 1

// Ready opens the link. The host learns nothing from it but that the guest is up.
type Ready struct {
	Version int `json:"version"`
}

// Start ends the wait in which a simulated guest may be saved. It is sent as
// encoding/binary writes it, big-endian and in no frame.
type Start struct {
	// Restored tells a copy of a snapshot that it is one.
	Restored bool
	UnixNano int64
	// Seed is random, and sets a copy apart from the others.
	Seed [32]byte
}

// ServiceSimulator takes 64 bytes of report data and returns simulated evidence.
const ServiceSimulator byte = 1

// ServiceEgress connects the agent to a destination that the manifest allows.
const ServiceEgress byte = 2

// MaxEvidence bounds evidence together with its certificates and collateral.
const MaxEvidence = 256 << 10

// Multiplex starts yamux on an opened link. The two ends differ in isHost.
func Multiplex(link io.ReadWriteCloser, isHost bool) (*yamux.Session, error) {
	config := yamux.DefaultConfig()
	config.LogOutput = io.Discard
	config.AcceptBacklog = 16
	config.MaxStreamWindowSize = 1 << 20
	// A busy or stopped guest is not a dead one. The owner keeps the deadlines.
	config.EnableKeepAlive = false
	config.StreamOpenTimeout = 0
	config.ConnectionWriteTimeout = 365 * 24 * time.Hour
	if isHost {
		return yamux.Client(link, config)
	}
	return yamux.Server(link, config)
}
