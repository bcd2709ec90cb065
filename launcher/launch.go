package launcher

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/launcher/image"
)

// slowBoot is when to look for damage. A broken kernel may halt in silence.
const slowBoot = 10 * time.Second

func (p *plan) checkLaunch() error {
	if p.job.Platform == "" {
		return ErrNoPlatform
	}
	if p.Runner != nil {
		return nil
	}
	local := p.local()
	p.Runner = local
	limits := p.manifest.Limits
	return local.Check(host.Spec{Platform: p.job.Platform, Fault: p.job.Fault, CPUs: limits.CPUs, Memory: limits.Memory, Scratch: limits.Scratch()})
}

func (c *Client) local() *host.Local {
	return &host.Local{VMM: c.VMM, Accel: c.Accel, Cold: c.Cold, Gateway: c.Gateway, CacheDir: filepath.Join(c.Dirs.Cache, "accel"), SimulatorDir: c.Dirs.Simulator()}
}

// A heldVM is one that its host says is running. Nothing has been checked of it.
type heldVM struct {
	*plan
	vm      host.VM
	unwatch func() bool // keeps the end of a context from ending vm
}

// hold ends vm with ctx, and so ends whichever step is waiting for it.
func (p *plan) hold(ctx context.Context, vm host.VM) heldVM {
	return heldVM{p, vm, context.AfterFunc(ctx, vm.Destroy)}
}

// close destroys the VM, or lets go of one that is kept, and explains err.
func (h heldVM) close(ctx context.Context, err error) error {
	h.unwatch()
	err = withOutput(ctx, h.vm, err)
	h.vm.Destroy()
	defer h.held.Release()
	if h.mode != wire.Resume {
		return h.diagnose(ctx, err)
	}
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// withOutput adds what the VMM has printed to the error of a guest that is still there.
// Only the VMM knows why it could not fetch a quote, for example.
func withOutput(ctx context.Context, vm host.VM, err error) error {
	failure, failed := errors.AsType[*wire.Failure](err)
	if (failed && !failure.Refused || errors.Is(err, errGuestSilent)) && !errors.Is(err, errVMMSaid) {
		if said := host.Output(ctx, vm); said != "" {
			return fmt.Errorf("%w\n%w: %s", err, errVMMSaid, said)
		}
	}
	return err
}

var errVMMSaid = errors.New("the VMM said")

// launch is the second step. The caller must close the VM.
func (p *plan) launch(ctx context.Context, r *Result) (heldVM, error) {
	r.begin(&r.Phases.Launch)
	vm, err := p.boot(ctx)
	if err != nil {
		p.held.Release()
		return heldVM{}, fmt.Errorf("launch: %w", err)
	}
	r.VMM, r.Accel, r.Restored = vm.VMM(), vm.Accel(), host.Restored(vm)
	return p.hold(ctx, vm), nil
}

// boot tells the host the digest, the sizes and the files to boot, and no more.
func (p *plan) boot(ctx context.Context) (host.VM, error) {
	p.Progress("starting the VM", 0, 0)
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watch := time.AfterFunc(slowBoot, func() {
		if err := p.bundle.Check(); err != nil {
			cancel(fmt.Errorf("the guest does not boot: %w", err))
		}
	})
	defer watch.Stop()

	limits := p.manifest.Limits
	boot := p.bundle.Boot(string(p.job.Platform), limits.CPUs)
	vm, err := p.Runner.Launch(ctx, host.Spec{
		Platform: p.job.Platform, Manifest: p.digest, Fault: p.job.Fault, CPUs: limits.CPUs, Memory: limits.Memory,
		Firmware: boot.Firmware, Kernel: boot.Kernel, Initrd: boot.Initrd, Cmdline: boot.Cmdline, RootDisk: p.disk.Path,
		Cold: p.Cold, Pool: p.job.Pool, Scratch: limits.Scratch(), Egress: p.manifest.Destinations(),
		MaxUpload: p.manifest.Network.MaxUpload, MaxDownload: p.manifest.Network.MaxDownload,
	})
	if err == nil || ctx.Err() != nil {
		return vm, err
	}
	if damage := p.bundle.Check(); damage != nil {
		return nil, fmt.Errorf("%w\n%w", err, damage)
	}
	if !errors.Is(err, host.ErrDiedBooting) {
		return nil, err
	}
	advice := "or --accel tcg"
	if p.job.Platform.Confidential() {
		advice = "and see the host's kernel log"
	}
	return nil, fmt.Errorf("%w\nits files are sound: try more --memory, %s; on the host, \"cloister doctor --boot %s\" shows a guest's console", err, advice, p.job.Platform)
}

// diagnose looks for the cause of err on this side, once the VM is gone.
func (p *plan) diagnose(ctx context.Context, err error) error {
	if err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if _, refused := errors.AsType[*RefusedError](err); refused {
		if damage := p.bundle.Check(); damage != nil {
			return fmt.Errorf("%w\n%w", err, damage)
		}
	}
	if !errors.Is(err, errGuestGone) {
		return err
	}
	// dm-verity stops the guest at a bad block, before anything could report it.
	corrupt, ok := errors.AsType[*image.CorruptError](p.disk.Check(ctx))
	if !ok {
		return fmt.Errorf("%w\nif its VMM was killed, the host may be out of memory, or of room in a tmpfs that holds the cache", err)
	}
	cure := `"cloister setup" makes the default image again`
	if p.disk != p.bundle.Image {
		cure = fmt.Sprintf(`after "cloister image rm %s" the next run converts the image again`, p.disk.RootHash)
	}
	return &RefusedError{
		Err:    fmt.Errorf("refused: the root disk's %s is not the manifest's, so the guest stopped", corrupt.Part),
		Checks: []attest.Check{{Name: "root_disk", Expected: corrupt.Expected, Actual: corrupt.Actual, Hint: cure}},
	}
}
