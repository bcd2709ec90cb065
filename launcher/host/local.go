package host

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/host/internal/doctor"
	"github.com/cloister/cloister/launcher/host/internal/vmm"
	"github.com/cloister/cloister/launcher/host/qemu"
)

const (
	// A guest boots in a few seconds, but an emulated one shares its cores.
	bootLimit = 3 * time.Minute
	// Working KVM needs about a second.
	probeLimit = 5 * time.Second
)

// Local runs each VM as one QEMU process, a child of this one.
type Local struct {
	// Accel is "kvm", "tcg", or empty for KVM where it has been seen to work.
	Accel string
	// CacheDir remembers whether KVM works.
	CacheDir string
	// SimulatorDir holds the roots of simulated evidence and of TPMs.
	SimulatorDir string
}

// Check reports why spec cannot be launched here, as far as its platform, fault
// and sizes tell. It is quick, so callers can ask before they prepare any file.
func (l *Local) Check(spec Spec) error {
	if err := doctor.Require(spec.Platform); err != nil {
		return err
	}
	if err := l.checkPlatform(spec); err != nil {
		return err
	}
	if l.Accel != "" && l.Accel != vmm.KVM && l.Accel != vmm.TCG {
		return fmt.Errorf("unknown accelerator %q: use kvm or tcg", l.Accel)
	}
	if err := spec.Fault.check(); err != nil {
		return err
	}
	return qemu.VMM{}.Check(spec.config(l.Accel))
}

func (s Spec) config(accel string) vmm.Config {
	return vmm.Config{
		Platform: s.Platform, Manifest: s.Manifest, Accel: accel, CPUs: s.CPUs, Memory: s.Memory,
		Firmware: s.Firmware, Kernel: s.Kernel, Initrd: s.Initrd, RootDisk: s.RootDisk, Cmdline: s.Cmdline, TPMMakerDir: s.tpmMakerDir,
	}
}

// Launch implements Runner.
func (l *Local) Launch(ctx context.Context, spec Spec) (VM, error) {
	if err := l.Check(spec); err != nil {
		return nil, err
	}
	if !spec.Platform.Simulated() {
		return l.launchMeasured(ctx, spec)
	}
	simulator := startSimulator(l.SimulatorDir, spec)
	vm, err := l.bootFastest(ctx, spec)
	if err != nil {
		return nil, err
	}
	if err := simulator.ready(); err != nil {
		vm.Destroy()
		return nil, err
	}
	go simulator.serve(vm.mux)
	return vm, nil
}

// bootFastest finds out by a real boot whether KVM works, since on some hosts
// /dev/kvm opens and then hangs every guest.
func (l *Local) bootFastest(ctx context.Context, spec Spec) (*localVM, error) {
	if l.Accel != "" {
		return boot(ctx, spec, l.Accel, bootLimit)
	}
	if vmm.MayOpen("/dev/kvm") != nil {
		return boot(ctx, spec, vmm.TCG, bootLimit)
	}
	memo := newAccelMemo(l.CacheDir)
	if accel := memo.recall(); accel != "" {
		return boot(ctx, spec, accel, bootLimit)
	}
	vm, err := boot(ctx, spec, vmm.KVM, probeLimit)
	if err != nil && ctx.Err() == nil {
		vm, err = boot(ctx, spec, vmm.TCG, bootLimit)
	}
	// If both fail, KVM is not to blame.
	if err == nil {
		memo.remember(vm.accel)
	}
	return vm, err
}

type localVM struct {
	machine vmm.Machine
	mux     *yamux.Session
	accel   string
}

func boot(ctx context.Context, spec Spec, accel string, limit time.Duration) (*localVM, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("the guest did not boot under %s within %v", accel, limit))
	defer cancel()
	machine, err := qemu.VMM{}.Start(ctx, spec.config(accel))
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, machine.Kill)
	mux, err := openLink(machine)
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		machine.Kill()
		return nil, err
	}
	return &localVM{machine: machine, mux: mux, accel: accel}, nil
}

func openLink(machine vmm.Machine) (*yamux.Session, error) {
	var ready wire.Ready
	link, err := machine.Link()
	if err == nil {
		err = wire.NewConn(link).Receive(&ready)
	}
	if failure, ok := errors.AsType[*wire.Failure](err); ok {
		return nil, fmt.Errorf("the guest's agent could not start: %.500s", failure.Message)
	}
	if err != nil {
		if err := machine.Failure(); err != nil {
			return nil, err
		}
		return nil, ErrDiedBooting
	}
	if ready.Version != wire.Version {
		return nil, fmt.Errorf("the guest's agent speaks version %d and this program version %d: install both from one release", ready.Version, wire.Version)
	}
	return wire.Multiplex(link, true)
}

// ErrDiedBooting means that the VMM worked, and the guest stopped before its
// agent spoke. A guest has no console, so the host cannot know why.
var ErrDiedBooting = errors.New("the guest died while booting")

func (v *localVM) Dial() (net.Conn, error) { return v.mux.Open() }

func (v *localVM) Accel() string { return v.accel }

func (v *localVM) Destroy() {
	v.machine.Kill()
	_ = v.mux.Close()
}
