package launcher

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/host"
)

// Running is the outcome of a run that is detached.
const Running Outcome = "running"

// Detach is Run up to the start of the workload, which then goes on alone. Its
// stdout and stderr are kept in the guest, and count towards Limits.Disk.
// [Client.Wait] takes the id. c's Runner must be a [host.Keeper].
//
// The Result tells how far the run got, as Run's does.
func (c *Client) Detach(ctx context.Context, job Job) (id string, r *Result, err error) {
	if r, err = c.place(ctx, &job); err == nil {
		err = c.spread(ctx, job, r, func(c *Client) (err error) {
			id, err = c.detach(ctx, job, r)
			return err
		})
	}
	if err == nil {
		r.Outcome = Running
	}
	r.finish(err)
	return id, r, err
}

func (c *Client) detach(ctx context.Context, job Job, r *Result) (id string, err error) {
	if job.Stdin != nil || job.Terminal != nil {
		return "", errors.New("a detached run has no stdin or terminal: pass its input with --in")
	}
	if job.OutDir != "" || job.Receipt || job.Overwrite || job.Discard {
		return "", errors.New("a detached run has no results yet: ask for /out and the receipt when you wait for it")
	}
	if err := c.checkKeeping(job); err != nil {
		return "", err
	}
	job.Pool = host.Pool{}
	job.Receipt = true // a guest must know from the start, and Wait may ask
	vg, err := c.open(ctx, job, wire.Detach, r)
	if err != nil {
		return "", err
	}
	defer func() { err = vg.close(ctx, err) }()

	r.begin(&r.Phases.Execute)
	if err := vg.start(ctx); err != nil {
		return "", fmt.Errorf("execute: %w", asRefusal(err, false))
	}
	if r.begin(nil); job.Started != nil {
		job.Started(*r)
	}
	return vg.keep(ctx, r, func(e *wire.Expiry) error {
		if err := vg.conn.Send(e); err != nil {
			return err
		}
		return vg.conn.Receive(new(wire.Started))
	})
}

// A Collection says where the results of a kept VM are to go. Its fields mean
// what a Job's do.
type Collection struct {
	Stdout, Stderr io.Writer
	OutDir         string
	Overwrite      bool
	Discard        bool
	Receipt        bool
	// Force lets Finish end a sandbox whose /out is over a limit, and take what fits.
	Force bool
	// Started, if set, is called once the guest is verified, before any output.
	Started func(Result)
}

func (to Collection) job() Job {
	return Job{Stdout: to.Stdout, Stderr: to.Stderr, OutDir: to.OutDir, Overwrite: to.Overwrite, Discard: to.Discard, Receipt: to.Receipt, Started: to.Started}
}

// Wait verifies a detached run's guest again, writes all its output from the
// start, and returns as Run would have. It can be repeated, whether it failed or
// not, until the caller has saved what it wants and calls [Client.Remove].
// With no OutDir, /out stays in the guest. Cancelling ctx leaves the workload running.
func (c *Client) Wait(ctx context.Context, id string, to Collection) (*Result, error) {
	r := newResult(Job{})
	to.Discard = true // only from this connection
	err := c.follow(ctx, id, to.job(), r)
	r.finish(err)
	return r, err
}

// reopen returns to a kept VM by steps 3 and 4, under the policy that it was started with.
func (c *Client) reopen(ctx context.Context, id string, asSandbox bool, job Job, r *Result) (*verifiedGuest, error) {
	c, err := c.withDefaults()
	if err != nil {
		return nil, err
	}
	t, err := c.Dirs.tickets().read(id)
	if err != nil {
		return nil, err
	}
	if t.Sandbox && !asSandbox {
		return nil, fmt.Errorf(`%s is a sandbox, which has no end to wait for: "cloister sandbox rm" collects its results`, id)
	} else if !t.Sandbox && asSandbox {
		return nil, fmt.Errorf(`%s is a detached run, which takes no commands: "cloister wait" collects its results, and with --cancel drops them`, id)
	}
	*r = *t.Result
	keeper, err := c.keeper()
	if err != nil {
		return nil, err
	}
	p, err := t.plan(c, job)
	if err != nil {
		return nil, err
	}
	if err := c.checkDestination(p.job, draftOf(t.Guest)); err != nil {
		return nil, err
	}
	// The ticket stays whatever the answer: a runner has no such VM for a wrong token either.
	vm, err := keeper.Find(ctx, t.VM)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", id, blameTTL(t.Expires, err))
	}
	held := p.hold(ctx, vm)
	vg, err := held.enter(ctx, r)
	if err != nil {
		return nil, blameTTL(t.Expires, held.close(ctx, err))
	}
	return vg, nil
}
