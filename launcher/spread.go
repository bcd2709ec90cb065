package launcher

import (
	"context"
	"errors"
	"fmt"

	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/host"
)

// A job whose runner is lost goes to another, unless its workload may have started.
// That rests on nothing that a host says. An agent starts a workload only on a frame
// that comes through the owner's TLS, and commit comes before any such frame.

// maxAttempts bounds the VMs of one job, each of which may cost a release.
const maxAttempts = 3

// An attempt is one go at a job, from its description on.
type attempt struct {
	vm        host.Movable // nil if there is none yet, or it is on this machine
	committed bool
}

// spread calls try with a copy of c, and again for as long as that is safe and of use.
// Standard input is first read after commit, and inputs are files, read anew each time.
func (c *Client) spread(ctx context.Context, job Job, r *Result, try func(*Client) error) error {
	for n := 1; ; n++ {
		own := new(*c)
		own.attempt = new(attempt)
		err := try(own)
		_, refused := errors.AsType[*RefusedError](err)
		switch a := own.attempt; {
		case err == nil || refused || ctx.Err() != nil || a.vm == nil || !a.vm.Lost():
			return err
		case a.committed:
			return fmt.Errorf("%w\nthe workload may have started, so it was not given to another runner", err)
		case n == maxAttempts:
			return fmt.Errorf("%w\nthat was the job's last of %d VMs, and none started the workload", err, maxAttempts)
		case c.Warn != nil:
			c.Warn(fmt.Sprintf("the workload has not started, so the job goes to another runner: %v", err))
		}
		*r = *newResult(job)
	}
}

// startSpread is spread for a sandbox, which stays on its runner once the caller has it.
func (c *Client) startSpread(ctx context.Context, job Job, r *Result) (s *Sandbox, err error) {
	err = c.spread(ctx, job, r, func(c *Client) (err error) {
		if s, err = c.startLasting(ctx, job, r); err != nil {
			return err
		}
		if err = s.vg.commit(ctx); err != nil {
			s.Close()
		}
		return err
	})
	return s, err
}

// land turns p from all its runners to the one that has vm, whose roots may be its own.
func (p *plan) land(ctx context.Context, vm host.VM) error {
	movable, ok := vm.(host.Movable)
	if !ok {
		return nil
	}
	if p.attempt != nil {
		p.attempt.vm = movable
	}
	if p.Runner == movable.Runner() {
		return nil
	}
	p.Client = new(*p.Client)
	p.Runner = movable.Runner()
	return p.settlePolicy(ctx)
}

// commit is the point of no return.
func (vg *verifiedGuest) commit(ctx context.Context) error {
	a := vg.attempt
	if a == nil || a.vm == nil || a.committed {
		return nil
	}
	err := a.vm.Stay(ctx)
	if a.committed = err == nil; errors.Is(err, host.ErrNotFound) {
		return errGuestGone
	}
	return err
}

// begin tells the agent that it has all, and may start.
func (vg *verifiedGuest) begin(ctx context.Context) error {
	if vg.mode != wire.Sandbox || vg.manifest.HasCommand() {
		if err := vg.commit(ctx); err != nil {
			return err
		}
	}
	return vg.conn.Send(new(wire.Begin))
}
