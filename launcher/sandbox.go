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

// A Sandbox is a verified guest in which files and processes last from one
// command to the next. Its methods may be called at the same time.
type Sandbox struct {
	vg  *verifiedGuest
	mux *yamux.Session
	// paused says that Pause was called, and no Resume seen since.
	paused atomic.Bool

	mu     sync.Mutex // guards id
	id     string
	result Result
}

// Start makes a sandbox of job. Its manifest is interactive, since it cannot name
// what will be run. job's Command, if any, starts in the background, and its
// Timeout bounds each command that has none of its own. Streams, /out and the
// receipt belong to [Sandbox.Exec] and [Sandbox.Finish].
//
// ctx bounds only the start. The VM ends with [Sandbox.Close] or this process,
// unless it is kept. The Result tells how far the start got, as Run's does.
func (c *Client) Start(ctx context.Context, job Job) (s *Sandbox, r *Result, err error) {
	if c, job, err = c.resolve(ctx, job); err != nil {
		return s.settle(newResult(job), err)
	}
	if r, err = c.place(ctx, &job); err == nil {
		s, err = c.startSpread(ctx, job, r)
	}
	return s.settle(r, err)
}

func (c *Client) start(ctx context.Context, job Job, r *Result) (*Sandbox, error) {
	if job.Stdin != nil || job.Terminal != nil || job.OutDir != "" || job.Overwrite || job.Discard || job.Receipt {
		return nil, errors.New("a sandbox takes stdin and a terminal with each command, and gives /out and the receipt at its end")
	}
	job.Receipt = true // a guest must know from the start, and Finish may ask
	vg, err := c.open(ctx, job, wire.Sandbox, r)
	if err != nil {
		return nil, err
	}
	return vg.multiplex(ctx, r)
}

// Open returns to a sandbox that was kept. It verifies the guest again, under the
// policy that it was started with, and refuses any but the very same one.
func (c *Client) Open(ctx context.Context, id string) (s *Sandbox, r *Result, err error) {
	r = newResult(Job{})
	vg, err := c.reopen(ctx, id, true, Job{}, r)
	if err == nil {
		s, err = vg.multiplex(ctx, r)
	}
	if err == nil {
		s.id = id
	}
	return s.settle(r, err)
}

func (s *Sandbox) settle(r *Result, err error) (*Sandbox, *Result, error) {
	if r.finish(err); err != nil {
		return nil, r, err
	}
	r.Outcome = Running
	s.result = *r
	return s, r, nil
}

func (vg *verifiedGuest) multiplex(ctx context.Context, r *Result) (*Sandbox, error) {
	r.begin(&r.Phases.Execute)
	if err := vg.start(ctx); err != nil {
		return nil, vg.close(ctx, fmt.Errorf("execute: %w", asRefusal(err, false)))
	}
	// From here on each request keeps its own deadlines.
	vg.link.paused.Store(true)
	_ = vg.link.SetDeadline(time.Time{})
	mux, err := wire.Multiplex(vg.secure, true)
	if err == nil && !vg.unwatch() {
		err = context.Cause(ctx)
	}
	if err != nil {
		return nil, vg.close(ctx, err)
	}
	return &Sandbox{vg: vg, mux: mux}, nil
}

// Keep lets the sandbox outlive this process, for its job's TTL, and returns the id
// that [Client.Open] and [Client.Remove] take. The Client's Runner must be a [host.Keeper].
func (s *Sandbox) Keep(ctx context.Context) (id string, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.id == "" {
		s.id, err = s.vg.keep(ctx, &s.result, func(e *wire.Expiry) error {
			return s.ask(ctx, Job{}, wire.Request{Expiry: e}, func(call *verifiedGuest) error { return call.conn.Receive(new(wire.Started)) })
		})
	}
	return s.id, err
}

// Close destroys the VM and its files, or only lets go of one that is kept. Commands still
// running through s are killed either way.
func (s *Sandbox) Close() {
	s.vg.vm.Destroy()
	_ = s.mux.Close()
}

// Finish ends every process of the sandbox, and returns its /out, its usage and a
// receipt that covers every command. Nothing runs in it afterwards, but Finish can
// be repeated until the VM is gone. After ErrOverLimit nothing has been ended.
func (s *Sandbox) Finish(ctx context.Context, to Collection) (*Result, error) {
	r := new(s.result)
	job := to.job()
	job.Recipients, job.Protected = s.vg.manifest.Recipients, s.vg.job.protected()
	err := s.vg.checkDestination(job, draftOf(s.vg.keys))
	if err == nil {
		err = s.finish(ctx, job, to.Force, r)
	}
	r.finish(err)
	return r, err
}

// ErrOverLimit means that a sandbox's /out is larger than may be sent.
var ErrOverLimit = errors.New("/out is larger than --disk or --max-output allows, with holes and hard links at their full size; the sandbox is still running")

func (s *Sandbox) finish(ctx context.Context, job Job, force bool, r *Result) error {
	err := s.ask(ctx, job, wire.Request{Finish: true, WantOutput: job.wantsOutput(), Force: force}, func(call *verifiedGuest) error {
		return call.collect(ctx, r)
	})
	if failure, ok := errors.AsType[*wire.Failure](err); ok && failure.OverLimit {
		return ErrOverLimit
	}
	return err
}

// ask makes one request, and calls exchange with a sandbox whose connection is
// that request's stream.
func (s *Sandbox) ask(ctx context.Context, job Job, request wire.Request, exchange func(*verifiedGuest) error) error {
	call, err := s.call(job, request)
	if err != nil {
		return err
	}
	defer call.vm.Destroy()
	defer context.AfterFunc(ctx, call.vm.Destroy)()
	if err = exchange(call); err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return asRefusal(err, false)
}

func (s *Sandbox) call(job Job, request wire.Request) (*verifiedGuest, error) {
	if err := s.checkPaused(); err != nil {
		return nil, err
	}
	stream, err := s.mux.Open()
	if err != nil {
		return nil, errSandboxGone
	}
	call := s.vg.on(stream, job)
	request.Time = time.Now().UTC()
	if err := call.conn.Send(&request); err != nil {
		call.vm.Destroy()
		return nil, err
	}
	return call, nil
}

var errSandboxGone = errors.New("the sandbox has ended, or the connection to it was closed")

// on returns a copy of vg that does job over one stream.
func (vg *verifiedGuest) on(conn net.Conn, job Job) *verifiedGuest {
	stream := &requestStream{Conn: conn}
	call := new(*vg)
	job.Platform = vg.job.Platform
	call.plan = new(*vg.plan)
	call.job, call.mode, call.inputBytes = job, wire.Resume, 0
	call.link = &patientConn{Conn: stream}
	call.conn = wire.NewConn(call.link)
	call.stdout, call.stderr = sha256.New(), sha256.New()
	call.vm = requestVM{vg.vm, sync.OnceFunc(stream.abandon)}
	return call
}

// A requestStream can be given up at once, which yamux does not offer.
type requestStream struct {
	net.Conn
	reading   sync.Mutex
	abandoned atomic.Bool
}

func (s *requestStream) Read(p []byte) (int, error) {
	s.reading.Lock()
	defer s.reading.Unlock()
	if s.abandoned.Load() {
		return 0, net.ErrClosed
	}
	return s.Conn.Read(p)
}

func (s *requestStream) abandon() {
	s.abandoned.Store(true)
	_ = s.SetReadDeadline(time.Now())
	go func() {
		_ = s.Close()
		s.reading.Lock()
		_ = s.SetReadDeadline(time.Time{})
		s.reading.Unlock()
		// The agent must be able to finish what it was writing.
		_, _ = io.Copy(io.Discard, s.Conn)
	}()
}

// A requestVM turns a step's giving up on its VM into giving up one request.
type requestVM struct {
	host.VM
	end func()
}

func (v requestVM) Destroy() { v.end() }
