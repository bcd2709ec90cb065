// Package launcher runs untrusted code in an attested VM.
//
// [Run] is the whole job. Its steps are the files of this package: describe.go,
// launch.go, attest.go (with verification), release.go, execute.go, account.go.
package launcher

import (
	"context"
	"fmt"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/collateral"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/host"
)

// A Client runs jobs. The zero value is ready for use, also concurrently.
type Client struct {
	// Dirs is where files are kept. The zero value means DefaultDirs.
	Dirs Dirs
	// Agent is the path of the cloister-guest program. If empty it is $CLOISTER_GUEST,
	// or else the one installed with this program, or one built from the same source.
	Agent string
	// VMM is "firecracker", or "qemu", which is the default. A Runner ignores it.
	VMM string
	// Kernel is bundle.Stock or bundle.Slim. If empty it is $CLOISTER_KERNEL, or
	// else Slim on SEV-SNP and TDX and Stock elsewhere.
	Kernel string
	// Collateral supplies the certificates and lists of AMD and Intel. Nil asks
	// their services, or $CLOISTER_KDS_URL and $CLOISTER_PCS_URL, through the cache.
	Collateral attest.Source
	// HandOverRefresh is the collateral.Options.HandOver for a nil Collateral.
	HandOverRefresh func(collateral.Refresh) error
	// Accel is "kvm", "tcg", or empty for KVM where it works. A Runner ignores it.
	Accel string
	// Cold boots every VM, where a simulated one would be restored from a snapshot.
	// A Runner ignores it.
	Cold bool
	// Gateway says how this machine reaches what a job may connect to. A Runner ignores it.
	Gateway host.Gateway
	// Runner starts VMs, and need not be trusted. Nil means a VMM on this machine.
	Runner host.Runner
	// RunnerName is stored with each VM that is kept, for finding its Runner again.
	RunnerName string
	// Unclaimed is where output is saved, in a new folder, when its job has no OutDir.
	// If it is empty or cannot be written, that is "unclaimed" in Dirs.State.
	Unclaimed string
	// SecretFiles name the files that secrets, tokens and variables were read from. None is
	// sent inside a folder, under any name, as an input, a copy or a part of an image.
	SecretFiles []string
	// Progress, if set, hears what is taking time. A total of 0 is unknown.
	Progress func(what string, done, total int64)
	// Warn, if set, hears of what was left out or worked around. Its messages
	// may quote the workload's file names.
	Warn func(message string)

	attempt *attempt // set by spread, on its own copy
}

// Run runs job with a zero Client.
func Run(ctx context.Context, job Job) (*Result, error) { return new(Client).Run(ctx, job) }

// Run executes job in a fresh VM, which is gone when Run returns. On first use it
// builds the guest bundle.
//
// A workload that fails, times out or cannot be found is a Result, not an error.
// A failed check is a *RefusedError, and output that could not all be delivered is
// ErrIncomplete. The Result is never nil: after an error it tells how far the run got.
func (c *Client) Run(ctx context.Context, job Job) (*Result, error) {
	r, err := c.place(ctx, &job)
	if err == nil {
		err = c.checkDestination(job, "")
	}
	if err == nil {
		err = c.spread(ctx, job, r, func(c *Client) error { return c.runWarm(ctx, job, r) })
	}
	r.finish(err)
	return r, err
}

// run is the seven steps. spread has chosen the runner, and runWarm has found no pooled VM.
func (c *Client) run(ctx context.Context, job Job, r *Result) (err error) {
	plan, err := c.describe(ctx, job, "", r)
	if err != nil {
		return err
	}
	vm, err := plan.launch(ctx, r)
	if err != nil {
		return err
	}
	defer func() { err = vm.close(ctx, err) }()

	peer, err := vm.attest(ctx, r)
	if err != nil {
		return err
	}
	// This is the only source of a verifiedGuest, and only that has the last three steps.
	guest, err := peer.verify(ctx, r)
	if err != nil {
		return err
	}
	if err := guest.release(ctx, r); err != nil {
		return err
	}
	exit, err := guest.execute(ctx, r)
	if err != nil {
		return err
	}
	return guest.account(ctx, exit, r)
}

// open takes steps 1 to 5 for a guest that outlasts the call. The caller must close it.
func (c *Client) open(ctx context.Context, job Job, mode wire.Mode, r *Result) (*verifiedGuest, error) {
	plan, err := c.describe(ctx, job, mode, r)
	if err != nil {
		return nil, err
	}
	vm, err := plan.launch(ctx, r)
	if err != nil {
		return nil, err
	}
	guest, err := vm.enter(ctx, r)
	if err == nil {
		err = guest.release(ctx, r)
	}
	if err != nil {
		return nil, vm.close(ctx, err)
	}
	return guest, nil
}

// enter takes steps 3 and 4, as each return to a kept VM does.
func (vm heldVM) enter(ctx context.Context, r *Result) (*verifiedGuest, error) {
	peer, err := vm.attest(ctx, r)
	if err != nil {
		return nil, err
	}
	return peer.verify(ctx, r)
}

// collect takes steps 6 and 7 for a workload that was started earlier.
func (vg *verifiedGuest) collect(ctx context.Context, r *Result) error {
	exit, err := vg.execute(ctx, r)
	if err != nil {
		return err
	}
	return vg.account(ctx, exit, r)
}

// during names the step in which *err came about.
func during(step string, err *error) {
	if *err != nil {
		*err = fmt.Errorf("%s: %w", step, *err)
	}
}
