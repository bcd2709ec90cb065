//go:build linux && amd64

package guest

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cloister/cloister/guest/internal/confine"
	"github.com/cloister/cloister/guest/wire"
)

// A detached run goes on without its owner, who comes back for the results, and
// may come again if that is cut short.
type detached struct {
	first *session
	done  chan struct{} // closed once exit and err are set
	exit  wire.Exit
	err   error

	mu      sync.Mutex // guards latest
	latest  context.CancelCauseFunc
	waiting atomic.Int32
	serving sync.Mutex // guards first's conn and job
}

// detach returns once the workload has started.
func (s *session) detach(spec confine.Spec, closeNetwork func()) (resumer, error) {
	if s.manifest.Interactive {
		return nil, refuse("a detached run cannot be interactive")
	}
	p, err := s.start(spec, s.orFail(confine.Start))
	if err != nil {
		return nil, err
	}
	d := &detached{first: s, done: make(chan struct{})}
	go func() {
		exit, err := s.drain(p, nil)
		d.exit, d.err = s.conclude(exit, err, closeNetwork)
		close(d.done)
		s.tellFinished(d.exit)
	}()
	var expiry wire.Expiry
	if err := s.conn.Receive(&expiry); err != nil {
		return nil, err
	}
	s.expire(expiry, func() (wanted bool) {
		p.Stop(wire.Expired)
		<-d.done
		return d.waiting.Load() > 0 || s.stdout.size+s.stderr.size > 0
	})
	return d, s.conn.Send(&wire.Started{})
}

// resume gives the owner all output from its start, and then the account. A new
// connection ends the one before, which may be dead without anyone knowing.
func (d *detached) resume(next *session) error {
	d.waiting.Add(1)
	defer d.waiting.Add(-1)
	ctx, stop := context.WithCancelCause(context.Background())
	defer stop(nil)
	// A client that still reads has a moment to hear why.
	defer context.AfterFunc(ctx, func() {
		time.Sleep(time.Second)
		_ = hangUp{next.secure.NetConn()}.Close()
	})()
	d.mu.Lock()
	if d.latest != nil {
		d.latest(errors.New("a later wait for this run has taken over"))
	}
	d.latest = stop
	d.mu.Unlock()

	d.serving.Lock()
	defer d.serving.Unlock()
	s := d.first
	s.conn, s.job = next.conn, next.job
	if err := s.conn.Send(&wire.Started{}); err != nil {
		return err
	}
	s.conn.Pulse()
	go func() {
		// The streams are kept, so the run goes on whether or not the owner reads them.
		for next.conn.Receive(new(wire.CloseStream)) == nil {
		}
		stop(nil)
	}()
	if !s.sealed() && !s.approved() {
		if err := s.sendStreams(ctx); err != nil {
			return cmp.Or(context.Cause(ctx), err)
		}
	}
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-d.done:
	}
	if d.err != nil {
		return d.err
	}
	return s.account(d.exit)
}
