//go:build linux && amd64

package guest

import (
	"crypto/tls"
	"io"
	"net"
	"time"

	"github.com/cloister/cloister/guest/wire"
)

// While a workload runs, strangers may hold only so much of its guest's memory,
// and each only so long. A handshake takes little, and a Job can be large.
const (
	maxStrangers  = 16
	maxJobs       = 2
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
		s = a.greet(raw, nil)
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
	strangers, jobs := make(chan struct{}, maxStrangers), make(chan struct{}, maxJobs)
	for {
		raw, err := connections.Accept()
		if err != nil {
			return err
		}
		strangers <- struct{}{}
		go func() {
			limit := time.AfterFunc(strangerLimit, func() { _ = raw.SetDeadline(time.Now()) })
			sent := false
			s := a.greet(raw, func() { jobs <- struct{}{}; sent = true })
			if limit.Stop(); sent {
				<-jobs
			}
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

// greet returns nil for anyone but the owner, who has then been told why. It calls
// beforeJob, if that is set, when the Job begins to arrive.
func (a *agent) greet(raw net.Conn, beforeJob func()) *session {
	a.greeting.Add(1)
	defer a.greeting.Add(-1)
	secure := tls.Server(raw, a.tls)
	conn := wire.NewConn(&announced{secure, beforeJob})
	s, err := a.admit(secure, conn)
	if err != nil {
		_ = conn.Send(failure(err))
		_ = secure.Close()
		return nil
	}
	return s
}

// announced calls first before it passes on its first bytes.
type announced struct {
	io.ReadWriter
	first func()
}

func (a *announced) Read(p []byte) (int, error) {
	n, err := a.ReadWriter.Read(p)
	if n > 0 && a.first != nil {
		a.first()
		a.first = nil
	}
	return n, err
}

// hangUp also releases a Read, which closing a yamux stream leaves waiting.
type hangUp struct{ stream net.Conn }

func (h hangUp) Close() error {
	_ = h.stream.SetDeadline(time.Now())
	return h.stream.Close()
}
