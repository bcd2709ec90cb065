package launcher

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/policies"
)

// The hardware fixes a manifest when its VM boots. So a VM that is booted ahead is a
// sandbox, whose manifest has all of the job that stays the same from one to the
// next, and the rest arrives as that sandbox's steps.

// DefaultPoolIdle is how long a pool lasts after its latest use.
const DefaultPoolIdle = 10 * time.Minute

// A PoolUse says how a job got a VM with its pool's manifest.
type PoolUse string

// The uses of a pool.
const (
	// PoolHit means that the VM had been started ahead, and PoolMiss that none had.
	PoolHit  PoolUse = "hit"
	PoolMiss PoolUse = "miss"
)

// An unpooled error says why a job needs a manifest of its own.
type unpooled string

func (u unpooled) Error() string { return string(u) }

// runWarm is run, on a VM of the job's pool if it has one and may use it.
func (c *Client) runWarm(ctx context.Context, job Job, r *Result) error {
	s, err := c.draw(ctx, &job, runShape, r)
	if err != nil {
		return err
	} else if s == nil {
		return c.run(ctx, job, r)
	}
	defer s.Close()
	return s.vg.close(ctx, s.runSteps(ctx, job, r))
}

// startWarm is the same for start.
func (c *Client) startWarm(ctx context.Context, job Job, r *Result) (*Sandbox, error) {
	s, err := c.draw(ctx, &job, sandboxShape, r)
	if s == nil && err == nil {
		return c.start(ctx, job, r)
	}
	return s, err
}

// runShape returns what of a run goes into its pool's manifest.
func runShape(job Job) (Job, error) {
	switch {
	case len(job.Command) == 0:
		return job, unpooled("it runs the image's own command")
	case len(job.Recipients) > 0:
		return job, unpooled("its output is sealed")
	}
	job.Command, job.Env, job.Inputs, job.Stdin, job.Terminal = nil, nil, nil, nil, nil
	return job, nil
}

// sandboxShape leaves the command in, since only a manifest's starts in the background.
func sandboxShape(job Job) (Job, error) {
	switch {
	case job.From != nil:
		return job, unpooled("it starts from a checkpoint")
	case len(job.Env) > 0:
		return job, unpooled("a sandbox's variables are part of its manifest")
	case len(job.Command) > 0 && len(job.Inputs) > 0:
		return job, unpooled("its command would start before its inputs had arrived")
	case job.Stdin != nil || job.Terminal != nil || job.OutDir != "" || job.Overwrite || job.Discard || job.Receipt:
		return job, unpooled("it asks for what a sandbox does not take")
	}
	job.Inputs, job.Receipt = nil, true
	return job, nil
}

// draw returns a sandbox of job's pool that has job's inputs. If there is to be
// none it returns nil, and takes the pool out of job. Nothing has run then.
func (c *Client) draw(ctx context.Context, job *Job, shape func(Job) (Job, error), r *Result) (*Sandbox, error) {
	if pool := job.Pool; pool.Size < 0 || pool.Size > host.MaxPool || pool.Idle < 0 {
		return nil, fmt.Errorf("--pool must be from 0 to %d, and --pool-idle not negative", host.MaxPool)
	} else if pool.Size == 0 {
		return nil, nil
	}
	whole, err := c.draft(*job)
	if err != nil {
		return nil, err
	}
	whole.job.Protected = job.protected() // the pool's shape has no inputs
	s, err := whole.openPooled(ctx, shape, r)
	if why, ok := errors.AsType[unpooled](err); ok {
		whole.Warn("the job gets a VM of its own, and none from a pool: " + string(why))
		job.Pool, *r = host.Pool{}, *newResult(*job)
		return nil, nil
	}
	return s, err
}

func (p *plan) openPooled(ctx context.Context, shape func(Job) (Job, error), r *Result) (*Sandbox, error) {
	common, err := shape(p.job)
	if err == nil {
		err = p.checkPooling(ctx)
	}
	if err != nil {
		return nil, err
	}
	if err := p.findInputs(); err != nil {
		return nil, err
	} else if p.job.Receipt && slices.ContainsFunc(p.inputs, func(in *source) bool { return in.keptBack != nil }) {
		return nil, unpooled("only a manifest tells an auditor of the secret that is left out of a folder")
	}
	common.Pool.Idle = cmp.Or(common.Pool.Idle, DefaultPoolIdle)
	vg, err := p.open(ctx, common, wire.Sandbox, r)
	if err != nil {
		return nil, err
	}
	if r.Pool, r.Usage.InputBytes = PoolMiss, p.inputBytes; host.Warm(vg.vm) {
		r.Pool = PoolHit
	}
	s, err := vg.multiplex(ctx, r)
	if err != nil {
		return nil, err
	}
	for _, in := range p.inputs {
		if err := s.put(ctx, in.files, path.Join("/sandbox", in.Name), "", 0); err != nil {
			s.Close()
			return nil, vg.close(ctx, inputError(in.Input, err))
		}
	}
	return s, nil
}

// checkPooling finds what a sandbox's steps cannot do for the job.
func (p *plan) checkPooling(ctx context.Context) error {
	if _, ok := p.Runner.(host.Keeper); !ok {
		return unpooled("its runner keeps no VMs")
	} else if len(p.secrets) > 0 {
		return unpooled("a local secret is part of the manifest")
	} else if len(p.brokers) > 1 {
		// One might spend a capped release before another refused the manifest.
		return unpooled("it has several brokers")
	} else if len(p.brokers) > 0 && len(p.job.Env)+len(p.job.Inputs) > 0 {
		return unpooled("its broker could not judge variables or inputs that came later")
	}
	for _, in := range p.job.Inputs {
		if h, err := in.sealedHeader(); err != nil {
			return err
		} else if h != nil || in.ReadOnly {
			return unpooled("a sealed or read-only input is part of the manifest")
		}
	}
	// The steps must not get past the policy what a manifest could not.
	if len(p.terms()) == 0 {
		return nil
	}
	whole := *p
	whole.Client, whole.manifest = new(*p.Client), new(*p.manifest)
	whole.Warn, whole.held = func(string) {}, nil
	defer whole.held.Release()
	if err := whole.complete(ctx); err != nil {
		return err
	} else if breaksTerms(whole.terms()) {
		return unpooled("the policy does not allow the job")
	}
	return nil
}

func breaksTerms(checks []attest.Check) bool {
	return slices.ContainsFunc(checks, func(c attest.Check) bool { return policies.IsCondition(c) && !c.OK })
}

// terms judges p's manifest by those conditions of its policy that need no evidence.
func (p *plan) terms() []attest.Check {
	verdict := p.job.Policy.Appraise(nil, policies.Expect{Job: p.disclosed()})
	return slices.DeleteFunc(verdict.Checks, func(c attest.Check) bool { return !policies.IsCondition(c) })
}

// runSteps gives r what a run of job would have.
func (s *Sandbox) runSteps(ctx context.Context, job Job, r *Result) error {
	if err := s.vg.commit(ctx); err != nil {
		return fmt.Errorf("execute: %w", err)
	}
	s.result = *r
	s.result.phase = nil
	ran, err := s.Exec(ctx, Command{
		Args: job.Command, Env: job.Env, Stdin: job.Stdin, Stdout: job.Stdout, Stderr: job.Stderr,
		Terminal: job.Terminal, Signals: job.Signals, Started: job.Started, Ended: job.Ended, entrypoint: true,
	})
	r.Usage.StdoutBytes, r.Usage.StderrBytes = ran.Usage.StdoutBytes, ran.Usage.StderrBytes
	if err != nil && !errors.Is(err, ErrIncomplete) {
		return fmt.Errorf("execute: %w", err)
	}

	r.begin(&r.Phases.Account)
	s.vg.command, s.vg.undelivered = ran, err
	end := new(s.result)
	err = s.finish(ctx, Job{OutDir: job.OutDir, Overwrite: job.Overwrite, Discard: job.Discard, Receipt: job.Receipt}, true, end)
	end.Usage.StdoutBytes, end.Usage.StderrBytes = r.Usage.StdoutBytes, r.Usage.StderrBytes
	end.Phases, end.phase, end.since = r.Phases, r.phase, r.since
	*r = *end
	return err
}
