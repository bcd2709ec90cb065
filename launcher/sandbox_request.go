package launcher

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/host"
)

var (
	errSandboxClosed = errors.New("the sandbox has ended, or the connection to it was closed")
	errGivenUp       = errors.New("the sandbox gave up this request, which had stalled while another waited for it")
)

// ask makes one request, and calls exchange with a sandbox whose connection is
// that request's stream.
func (s *Sandbox) ask(ctx context.Context, job Job, request wire.Request, exchange func(*verifiedGuest) error) error {
	call, stream, err := s.call(job, request)
	if err != nil {
		return err
	}
	defer call.vm.Destroy()
	defer context.AfterFunc(ctx, call.vm.Destroy)()
	if err = exchange(call); err == nil {
		stream.answered.Store(true)
	} else if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return asRefusal(err, false)
}

func (s *Sandbox) call(job Job, request wire.Request) (*verifiedGuest, *requestStream, error) {
	if err := s.checkPaused(); err != nil {
		return nil, nil, err
	}
	opened, err := s.mux.OpenStream()
	if err != nil {
		return nil, nil, s.whyGone()
	}
	stream := &requestStream{Stream: opened}
	stream.cancel = sync.OnceValue(func() error { return s.cancel(opened.StreamID()) })
	call := s.vg.on(stream, job)
	call.link.explain = func() error { return s.whyCut(stream, request) }
	request.Time = time.Now().UTC()
	if err := call.conn.Send(&request); err != nil {
		call.vm.Destroy()
		return nil, nil, err
	}
	return call, stream, nil
}

// cancel has the agent drop a request. The error says why the sandbox takes no others.
func (s *Sandbox) cancel(id uint32) error {
	stream, err := s.mux.Open()
	if err != nil {
		return err
	}
	defer func() { _ = stream.Close() }()
	conn := wire.NewConn(&patientConn{Conn: stream})
	if err := conn.Send(&wire.Request{Cancel: id}); err != nil {
		return err
	}
	return conn.Receive(new(wire.Started))
}

// whyCut finds out why a request's stream has ended early, which yamux does not tell.
func (s *Sandbox) whyCut(stream *requestStream, request wire.Request) error {
	if stream.abandoned.Load() {
		return net.ErrClosed
	}
	switch err := stream.cancel(); {
	case s.mux.IsClosed() || s.vg.link.failure.Load() != nil:
		return s.whyGone()
	case err == nil || request.Finish && hasEnded(err):
		return errGivenUp
	default:
		return err
	}
}

// hasEnded reports whether err is the answer of a sandbox that takes no more requests.
func hasEnded(err error) bool {
	failure, ok := errors.AsType[*wire.Failure](err)
	return ok && (failure.Outcome == wire.Expired || failure.Outcome == wire.Finished)
}

// whyGone explains the end of the connection that carries all requests.
func (s *Sandbox) whyGone() error {
	cause := s.vg.link.failure.Load()
	if cause == nil || s.closed.Load() {
		return errSandboxClosed
	}
	return fmt.Errorf("the sandbox has ended, or cannot be reached: %w", blameTTL(*s.expires.Load(), *cause))
}

// on returns a copy of vg that does job over one stream.
func (vg *verifiedGuest) on(stream *requestStream, job Job) *verifiedGuest {
	call := new(*vg)
	job.Platform = vg.job.Platform
	call.plan = new(*vg.plan)
	call.job, call.mode, call.inputBytes = job, wire.Resume, 0
	call.link = &patientConn{Conn: stream, shared: vg.vm}
	call.conn = wire.NewConn(call.link)
	call.stdout, call.stderr = sha256.New(), sha256.New()
	call.vm = requestVM{vg.vm, sync.OnceFunc(stream.abandon)}
	return call
}

// A requestStream can be given up at once, which yamux does not offer.
type requestStream struct {
	*yamux.Stream
	cancel  func() error
	reading sync.Mutex
	// answered says that the agent has nothing more to send.
	answered, abandoned atomic.Bool
}

func (s *requestStream) Read(p []byte) (int, error) {
	s.reading.Lock()
	defer s.reading.Unlock()
	if s.abandoned.Load() {
		return 0, net.ErrClosed
	}
	n, err := s.Stream.Read(p)
	if errors.Is(err, io.EOF) {
		s.answered.Store(true)
	}
	return n, err
}

func (s *requestStream) abandon() {
	s.abandoned.Store(true)
	_ = s.SetReadDeadline(time.Now())
	go func() {
		// A close ends only this direction.
		if _ = s.Close(); !s.answered.Load() {
			_ = s.cancel()
		}
		s.reading.Lock()
		_ = s.SetReadDeadline(time.Time{})
		s.reading.Unlock()
		// The agent must be able to finish what it was writing.
		_, _ = io.Copy(io.Discard, s.Stream)
	}()
}

// A requestVM turns a step's giving up on its VM into giving up one request.
type requestVM struct {
	host.VM
	end func()
}

func (v requestVM) Destroy() { v.end() }
