//go:build linux && amd64

package guest

import (
	"crypto/tls"
	"net"
	"time"

	"github.com/cloister/cloister/guest/wire"
)

// While a workload runs, strangers may hold only so much of its guest's memory,
// and each only so long.
const (
	maxStrangers  = 2
	strangerLimit = time.Minute
)

// serve turns connections away until one proves to be the owner's, and returns
// when that run is over: a VM never runs its manifest a second time.
func (a *agent) serve(connections net.Listener) error {
	var s *session
	for s == nil {
		raw, err := connections.Accept()
		if err != nil {
			return err
		}
		s = a.greet(raw)
	}
	run, err := s.run()
	if err != nil {
		_ = s.conn.Send(failure(err))
	}
	if run != nil {
		return a.serveAgain(connections, run)
	}
	// The host ends the VM once the owner has read everything. Ending it
	// before that would lose what is still on its way.
	_, _ = connections.Accept()
	return err
}

// serveAgain lets the owner return to run until the host ends the VM. Each
// connection is attested, and must prove itself, as the first did.
func (a *agent) serveAgain(connections net.Listener, run resumer) error {
	strangers := make(chan struct{}, maxStrangers)
	for {
		raw, err := connections.Accept()
		if err != nil {
			return err
		}
		strangers <- struct{}{}
		go func() {
			limit := time.AfterFunc(strangerLimit, func() { _ = raw.SetDeadline(time.Now()) })
			s := a.greet(raw)
			limit.Stop()
			if <-strangers; s == nil {
				return
			}
			defer func() { _ = raw.Close() }()
			conn, err := s.conn, refuse("this guest has run its manifest already")
			if s.job.Mode == wire.Resume {
				err = run.resume(s)
			}
			if err != nil {
				_ = conn.Send(failure(err))
			}
		}()
	}
}

// greet returns nil for anyone but the owner, who has then been told why.
func (a *agent) greet(raw net.Conn) *session {
	a.greeting.Add(1)
	defer a.greeting.Add(-1)
	secure := tls.Server(raw, a.tls)
	conn := wire.NewConn(secure)
	s, err := a.admit(secure, conn)
	if err != nil {
		_ = conn.Send(failure(err))
		_ = secure.Close()
		return nil
	}
	return s
}
