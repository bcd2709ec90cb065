//go:build linux && amd64

package guest

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"sync"
	"sync/atomic"

	"github.com/cloister/cloister/guest/internal/confine"
	"github.com/cloister/cloister/guest/wire"
)

// A sandbox is one confinement that serves its owner's requests until it is finished.
type sandbox struct {
	first *session
	spec  confine.Spec
	box   *confine.Box
	end   func() (wire.Exit, error) // ends the box, once

	mu       sync.Mutex // guards the fields below, and first's books and streams
	requests map[*request]bool
	// collector is the Finish that has settling.
	collector *request
	finished  atomic.Bool // may be read without mu
	ports     map[uint16]bool

	// still is held to take a checkpoint, and shared to start a command or copy in.
	still       sync.RWMutex
	checkpoints uint64

	// These are of the manifest's command. mainYoung is nil if there is none.
	mainFailed atomic.Pointer[wire.Exit]
	mainYoung  <-chan struct{}

	ran      atomic.Pointer[wire.Exit] // of a pooled run's command
	expired  atomic.Bool
	running  sync.WaitGroup
	settling sync.Mutex // guards first's conn and job
}

func (s *session) openSandbox(spec confine.Spec, closeNetwork func()) (resumer, error) {
	b := &sandbox{first: s, spec: spec, requests: make(map[*request]bool), ports: make(map[uint16]bool)}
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
		defer s.tellFinished(exit)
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
	b.first.multiplexed.Store(true)
	if err := s.conn.Send(b.started()); err != nil {
		return err
	}
	// TLS would wait to say goodbye to a client that is gone.
	mux, err := wire.Multiplex(struct {
		io.ReadWriter
		io.Closer
	}{s.secure, hangUp{s.secure.NetConn()}}, false)
	if err != nil {
		return err
	}
	ctx, gone := context.WithCancel(context.Background())
	defer gone()
	var open sync.Map // of each stream's id to its *request
	for {
		stream, err := mux.AcceptStream()
		if err != nil {
			return mux.Close()
		}
		req := newRequest(ctx, stream)
		open.Store(stream.StreamID(), req)
		go func() {
			defer open.Delete(stream.StreamID())
			defer req.cancel()
			conn := wire.NewConn(req)
			err := conn.Receive(&req.asked)
			if other, ok := open.Load(req.asked.Cancel); ok {
				other.(*request).cancel()
			}
			if err == nil {
				err = b.serve(req, conn)
			}
			if err != nil {
				_ = conn.Send(failure(err))
			}
		}()
	}
}

func (b *sandbox) started() *wire.Started { return &wire.Started{Main: b.mainFailed.Load()} }

func (b *sandbox) serve(req *request, conn *wire.Conn) error {
	r := req.asked
	b.first.clock.raise(r.Time)
	switch {
	case r.Finish:
		return b.finish(req, conn)
	case r.Cancel != 0:
		if err := b.whyEnded(); err != nil {
			return err
		}
		return conn.Send(&wire.Started{})
	case r.Expiry != nil:
		b.first.expire(*r.Expiry, func() (wanted bool) {
			b.expired.Store(true)
			_, _ = b.end() // finish tells of an error
			return false
		})
		if b.mainYoung != nil {
			<-b.mainYoung
		}
		return conn.Send(b.started())
	}
	if len(b.first.manifest.Recipients) > 0 && (r.Get != nil || r.Forward != 0 || r.Exec != nil && r.Exec.Terminal) {
		return refuse("this sandbox's output is sealed, so it has no terminal, no copying out and no forwarded port")
	}
	leave, err := b.enter(req)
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
		// An earlier try may hold room on the disk.
		b.displace(retryPatience, func(other *request) bool {
			return other != req && bytes.Equal(other.asked.Put, r.Put) && bytes.Equal(other.asked.Name, r.Name)
		})
		err = b.put(conn, string(r.Put), string(r.Name))
	case r.Get != nil:
		err = b.get(conn, string(r.Get))
	case r.Forward != 0:
		err = b.forward(req, conn, r.Forward)
	default:
		return errors.New("this agent does not know that request")
	}
	if err != nil {
		err = cmp.Or(b.whyEnded(), b.first.discreet(err))
	}
	return err
}

// whyEnded is nil while the sandbox takes requests.
func (b *sandbox) whyEnded() error {
	switch {
	case b.expired.Load():
		return &wire.Failure{Message: "the sandbox's --ttl has expired: only its results can still be fetched", Outcome: wire.Expired}
	case b.finished.Load():
		return &wire.Failure{Message: "the sandbox is finished: only its results can still be fetched", Outcome: wire.Finished}
	}
	return nil
}

func (b *sandbox) finish(req *request, conn *wire.Conn) error {
	r, usable := req.asked, !b.finished.Load()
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
	defer b.take(&b.settling, retryPatience, func(other *request) bool { return other != req && other.asked.Finish })()
	b.mu.Lock()
	b.collector = req
	b.mu.Unlock()
	b.first.conn, b.first.job.WantOutput = conn, r.WantOutput
	if err := conn.Send(b.started()); err != nil {
		return err
	}
	return b.first.account(exit)
}
