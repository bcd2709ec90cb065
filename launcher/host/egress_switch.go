package host

import (
	"context"
	"net"
	"sync"

	"github.com/cloister/cloister/guest/wire"
)

// An EgressSwitch stops a running VM's traffic with the network. While it is off no
// connection is made, and those that are open carry nothing but are not cut. The zero
// value is on.
type EgressSwitch struct {
	mu sync.Mutex
	// back is nil while the switch is on, and is closed when it is turned on again.
	back chan struct{}
}

// Set turns s on or off.
func (s *EgressSwitch) Set(on bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if on && s.back != nil {
		close(s.back)
		s.back = nil
	} else if !on && s.back == nil {
		s.back = make(chan struct{})
	}
}

func (s *EgressSwitch) await(ctx context.Context) error {
	s.mu.Lock()
	back := s.back
	s.mu.Unlock()
	if back == nil {
		return nil
	}
	select {
	case <-back:
		return nil
	case <-ctx.Done():
		return net.ErrClosed
	}
}

// pass hands a guest's request for a connection to serve, once s is on. s may be nil.
func (s *EgressSwitch) pass(ctx context.Context, guest net.Conn, serve func(net.Conn)) {
	if s == nil {
		serve(guest)
		return
	}
	connecting, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	if s.await(connecting) != nil {
		_, _ = guest.Write([]byte{byte(wire.Unreachable)}) // a guest that is gone needs no answer
		return
	}
	serve(switchedEgress{guest, func() error { return s.await(ctx) }})
}

type switchedEgress struct {
	net.Conn
	await func() error
}

// Read waits after it has read, since the switch may be turned off meanwhile.
func (c switchedEgress) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if gone := c.await(); gone != nil {
		return 0, gone
	}
	return n, err
}

func (c switchedEgress) Write(p []byte) (int, error) {
	if err := c.await(); err != nil {
		return 0, err
	}
	return c.Conn.Write(p)
}
