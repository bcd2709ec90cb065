package wire

import (
	"encoding/binary"
	"io"
	"time"

	"github.com/hashicorp/yamux"
)

// The link is the one byte stream between host and guest. The agent sends Ready
// or a Failure. On a simulated platform the host answers with Start, and an agent that
// was restored or has rehearsed sends Ready again. Then the link carries yamux, and the
// host speaks first: it opens a stream for each owner's connection. The agent opens a stream for
// each request of its own, and names the service in its first byte.

// Version is that of the exchanges between agent and host. A runner serves every
// release that has the same.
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
	// Rehearse asks the guest to warm its emulator with a run of its own making.
	Rehearse bool
	UnixNano int64
	// Seed is random, and sets a copy apart from the others.
	Seed [32]byte
}

// ServiceSimulator takes 64 bytes of report data and returns simulated evidence.
const ServiceSimulator byte = 1

// ServiceRelay connects the agent to a destination that the manifest allows.
const ServiceRelay byte = 6

// ServiceEgress is ServiceRelay, but the host sends the upstream's bytes as they are. The
// agent then cannot tell a reset from a close.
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
	// A stream may stay half closed for long, and a timer would keep an ended VM in memory.
	config.StreamOpenTimeout, config.StreamCloseTimeout = 0, 0
	config.ConnectionWriteTimeout = 365 * 24 * time.Hour
	if link = (&wholeFrames{ReadWriteCloser: link}); isHost {
		return yamux.Client(link, config)
	}
	return yamux.Server(link, config)
}

// wholeFrames joins the header of a yamux frame to its body, which yamux writes apart.
// Each write costs a TLS record or a trip through the VMM, and a sandbox has one yamux
// inside another.
type wholeFrames struct {
	io.ReadWriteCloser
	held []byte // a header whose body is the next write
}

func (w *wholeFrames) Write(p []byte) (int, error) {
	const headerSize, typeData, maxJoined = 12, 0, 8 << 10
	held := w.held
	w.held = w.held[:0]
	switch {
	case len(held) == 0 && len(p) == headerSize && p[1] == typeData && binary.BigEndian.Uint32(p[8:]) > 0:
		w.held = append(held, p...)
		return len(p), nil
	case len(held) == 0:
		return w.ReadWriteCloser.Write(p)
	case len(p) <= maxJoined: // a longer body is not worth copying
		held = append(held, p...)
		w.held = held[:0]
		n, err := w.ReadWriteCloser.Write(held)
		return max(n-headerSize, 0), err
	}
	if _, err := w.ReadWriteCloser.Write(held); err != nil {
		return 0, err
	}
	return w.ReadWriteCloser.Write(p)
}
