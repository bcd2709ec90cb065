//go:build linux && amd64

package guest

import (
	"cmp"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cloister/cloister/guest/internal/confine"
	"github.com/cloister/cloister/guest/wire"
)

// maxRequests bounds those in progress, over all of the owner's connections.
const maxRequests = 256

// A sandbox is one confinement that serves its owner's requests until it is finished.
type sandbox struct {
	first *session
	spec  confine.Spec
	box   *confine.Box
	end   func() (wire.Exit, error) // ends the box, once

	mu       sync.Mutex // guards the fields below, and first's books and streams
	requests map[net.Conn]bool
	finished bool
	ports    map[uint16]bool

	// still is held to take a checkpoint, and shared to start a command or copy in.
	still       sync.RWMutex
	checkpoints uint64

	ran      atomic.Pointer[wire.Exit] // of a pooled run's command
	expired  atomic.Bool
	running  sync.WaitGroup
	settling sync.Mutex // guards first's conn and job
}

func (s *session) openSandbox(spec confine.Spec, closeNetwork func()) (resumer, error) {
	b := &sandbox{first: s, spec: spec, requests: make(map[net.Conn]bool), ports: make(map[uint16]bool)}
	err := s.openStreams()
	if err == nil {
		b.box, err = confine.Open(spec)
	}
	if err == nil && s.manifest.Restores() {
		err = b.restore()
	}
	if err == nil {
		err = s.conn.Receive(new(wire.Begin))
	}
	if err != nil {
		return nil, err
	}
	changedInputs := s.watchInputs(sandboxDir)
	b.end = sync.OnceValues(func() (wire.Exit, error) {
		b.interrupt()
		exit, err := b.box.Close()
		b.running.Wait()
		ran := cmp.Or(b.ran.Load(), &wire.Exit{Outcome: wire.Finished})
		exit.Outcome, exit.Code, exit.Detail = ran.Outcome, ran.Code, ran.Detail
		if b.expired.Load() {
			exit.Outcome = wire.Expired
		}
		exit.ChangedInputs = changedInputs()
		return s.conclude(exit, err, closeNetwork)
	})
	if s.manifest.HasCommand() {
		if err := b.startMain(); err != nil {
			return nil, err
		}
	}
	go b.tellIdleness()
	// Finishing replaces s.conn, so the first connection is served through a copy.
	go func(first *session) { _ = b.resume(first) }(&session{secure: s.secure, conn: s.conn})
	return b, nil
}

// resume serves one connection until it ends.
func (b *sandbox) resume(s *session) error {
	if err := s.conn.Send(&wire.Started{}); err != nil {
		return err
	}
	mux, err := wire.Multiplex(s.secure, false)
	if err != nil {
		return err
	}
	for {
		stream, err := mux.Accept()
		if err != nil {
			return mux.Close()
		}
		go func() {
			defer func() { _ = stream.Close() }()
			conn := wire.NewConn(stream)
			if err := b.serve(stream, conn); err != nil {
				_ = conn.Send(failure(err))
			}
		}()
	}
}

func (b *sandbox) serve(stream net.Conn, conn *wire.Conn) error {
	var r wire.Request
	if err := conn.Receive(&r); err != nil {
		return err
	}
	b.first.clock.raise(r.Time)
	if r.Finish {
		return b.finish(conn, r)
	} else if r.Expiry != nil {
		b.first.expire(*r.Expiry, func() (wanted bool) {
			b.expired.Store(true)
			_, _ = b.end() // finish tells of an error
			return false
		})
		return conn.Send(&wire.Started{})
	}
	if len(b.first.manifest.Recipients) > 0 && (r.Get != nil || r.Forward != 0 || r.Exec != nil && r.Exec.Terminal) {
		return refuse("this sandbox's output is sealed, so it has no terminal, no copying out and no forwarded port")
	}
	leave, err := b.enter(stream)
	if err != nil {
		return err
	}
	defer leave()
	switch {
	case r.Checkpoint != nil:
		return b.checkpoint(conn, *r.Checkpoint)
	case r.Exec != nil:
		err = b.exec(conn, *r.Exec)
	case r.Put != nil:
		err = b.put(conn, string(r.Put), string(r.Name))
	case r.Get != nil:
		err = b.get(conn, string(r.Get))
	case r.Forward != 0:
		err = b.forward(stream, conn, r.Forward)
	default:
		return errors.New("this agent does not know that request")
	}
	return b.first.discreet(err)
}

// enter admits a request that the account will have to wait for.
func (b *sandbox) enter(stream net.Conn) (leave func(), err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.expired.Load() {
		return nil, errors.New("the sandbox has expired: only its results can still be fetched")
	} else if b.finished {
		return nil, errors.New("the sandbox is finished: only its results can still be fetched")
	}
	if len(b.requests) >= maxRequests {
		return nil, errors.New("the sandbox has 256 commands, copies and connections in progress, which is its limit")
	}
	b.requests[stream] = true
	b.running.Add(1)
	return func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		delete(b.requests, stream)
		b.running.Done()
	}, nil
}

// interrupt leaves requests a moment to tell their callers that they were ended.
func (b *sandbox) interrupt() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.finished = true
	for stream := range b.requests {
		_ = stream.SetDeadline(time.Now().Add(2 * time.Second))
	}
}

func (b *sandbox) finish(conn *wire.Conn, r wire.Request) error {
	b.mu.Lock()
	usable := !b.finished
	b.mu.Unlock()
	// Files may change under this check. What then does not fit is left out, as with Force.
	if usable && r.WantOutput && !r.Force && !b.first.hidesOutcome() {
		if over, _, _ := b.first.measureOut(); over {
			return conn.Send(&wire.Failure{Message: "/out is over its limit", OverLimit: true})
		}
	}
	exit, err := b.end()
	if err != nil {
		return err
	}
	b.settling.Lock()
	defer b.settling.Unlock()
	b.first.conn, b.first.job.WantOutput = conn, r.WantOutput
	if err := conn.Send(&wire.Started{}); err != nil {
		return err
	}
	return b.first.account(exit)
}
