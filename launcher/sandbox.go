package launcher

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/cloister/cloister/guest/wire"
)

// A Sandbox is a verified guest in which files and processes last from one
// command to the next. Its methods may be called at the same time.
type Sandbox struct {
	vg  *verifiedGuest
	mux *yamux.Session
	// paused says that Pause was called, and no Resume seen since.
	paused         atomic.Bool
	closed, warned atomic.Bool
	// expires is zero if the sandbox has no TTL.
	expires atomic.Pointer[time.Time]

	mu     sync.Mutex // guards id
	id     string
	result Result
}

// Start makes a sandbox of job. Its manifest is interactive, since it cannot name
// what will be run. job's Command, if any, starts in the background, and its
// Timeout bounds each command that has none of its own. Start fails if that Command
// cannot be executed, and Result.StartFailure tells of a later failure. Streams, /out and the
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
	s := &Sandbox{vg: vg, mux: mux}
	s.expires.Store(&vg.expires)
	s.noteStartFailure(vg.started.Main, r)
	return s, nil
}

// Keep lets the sandbox outlive this process, for its job's TTL, and returns the id
// that [Client.Open] and [Client.Remove] take. The Client's Runner must be a [host.Keeper].
func (s *Sandbox) Keep(ctx context.Context) (id string, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.id == "" {
		s.id, err = s.vg.keep(ctx, &s.result, func(e *wire.Expiry) error {
			if e.AfterMS > 0 {
				s.expires.Store(new(time.Now().Add(time.Duration(e.AfterMS) * time.Millisecond)))
			}
			return s.ask(ctx, Job{}, wire.Request{Expiry: e}, func(call *verifiedGuest) error {
				err := call.start(ctx)
				s.noteStartFailure(call.started.Main, new(Result))
				return err
			})
		})
	}
	return s.id, err
}

// Close destroys the VM and its files, or only lets go of one that is kept. Commands still
// running through s are killed either way.
func (s *Sandbox) Close() {
	s.closed.Store(true)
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
		err := call.collect(ctx, r)
		s.noteStartFailure(call.started.Main, r)
		return err
	})
	if failure, ok := errors.AsType[*wire.Failure](err); ok && failure.OverLimit {
		return ErrOverLimit
	}
	return err
}

// noteStartFailure passes on, once, that the job's Command has failed.
func (s *Sandbox) noteStartFailure(exit *wire.Exit, r *Result) {
	var main Result
	if exit == nil || main.recordExit(*exit, s.vg.manifest.Limits) != nil {
		return
	}
	how := main.Detail
	if exit.Outcome == wire.Exited {
		how = fmt.Sprintf("it exited with status %d", exit.Code)
	}
	if said := strings.TrimSpace(exit.Detail); exit.Outcome == wire.Exited && said != "" {
		how += fmt.Sprintf(", and the end of its stderr was %.500q", said)
	}
	r.StartFailure = how
	if !s.warned.Swap(true) {
		s.vg.Warn("the command that the sandbox was started with has failed: " + how)
	}
}
