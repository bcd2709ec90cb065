package host

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/cloister/cloister/guest/wire"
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
	// SimulatorDir holds the root that signs simulated evidence.
	SimulatorDir string
}

// Check reports why spec cannot be launched here, as far as its platform, fault
// and sizes tell. It is quick, so callers can ask before they prepare any file.
func (l *Local) Check(spec Spec) error {
	if _, ok := simulated[spec.Platform]; !ok {
		return fmt.Errorf("platform %q cannot be launched by this version, which has sim-snp and sim-tdx", spec.Platform)
	}
	if l.Accel != "" && l.Accel != qemu.KVM && l.Accel != qemu.TCG {
		return fmt.Errorf("unknown accelerator %q: use kvm or tcg", l.Accel)
	}
	if err := spec.Fault.check(); err != nil {
		return err
	}
	return qemu.Check(spec.Memory)
}

// Launch implements Runner.
func (l *Local) Launch(ctx context.Context, spec Spec) (VM, error) {
	if err := l.Check(spec); err != nil {
		return nil, err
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
	if !qemu.KVMOpens() {
		return boot(ctx, spec, qemu.TCG, bootLimit)
	}
	memo := newAccelMemo(l.CacheDir)
	if accel := memo.recall(); accel != "" {
		return boot(ctx, spec, accel, bootLimit)
	}
	vm, err := boot(ctx, spec, qemu.KVM, probeLimit)
	if err != nil && ctx.Err() == nil {
		vm, err = boot(ctx, spec, qemu.TCG, bootLimit)
	}
	// If both fail, KVM is not to blame.
	if err == nil {
		memo.remember(vm.accel)
	}
	return vm, err
}

type localVM struct {
	process *qemu.Process
	mux     *yamux.Session
	accel   string
}

func boot(ctx context.Context, spec Spec, accel string, limit time.Duration) (*localVM, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("the guest did not boot under %s within %v", accel, limit))
	defer cancel()
	process, err := qemu.Start(qemu.Config{
		Accel: accel, CPUs: spec.CPUs, Memory: spec.Memory, Cmdline: spec.Cmdline,
		Firmware: spec.Firmware, Kernel: spec.Kernel, Initrd: spec.Initrd, RootDisk: spec.RootDisk,
	})
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, process.Kill)
	mux, err := openLink(process)
	if !stop() {
		err = context.Cause(ctx)
	}
	if err != nil {
		process.Kill()
		return nil, err
	}
	return &localVM{process: process, mux: mux, accel: accel}, nil
}

func openLink(process *qemu.Process) (*yamux.Session, error) {
	var ready wire.Ready
	err := wire.NewConn(process.Link).Receive(&ready)
	if failure, ok := errors.AsType[*wire.Failure](err); ok {
		return nil, fmt.Errorf("the guest's agent could not start: %.500s", failure.Message)
	}
	if err != nil {
		if err := process.Failure(); err != nil {
			return nil, err
		}
		return nil, ErrDiedBooting
	}
	if ready.Version != wire.Version {
		return nil, fmt.Errorf("the guest's agent speaks version %d and this program version %d: install both from one release", ready.Version, wire.Version)
	}
	return wire.Multiplex(process.Link, true)
}

// ErrDiedBooting means that the VMM worked, and the guest stopped before its
// agent spoke. A guest has no console, so the host cannot know why.
var ErrDiedBooting = errors.New("the guest died while booting")

func (v *localVM) Dial() (net.Conn, error) { return v.mux.Open() }

func (v *localVM) Accel() string { return v.accel }

func (v *localVM) Destroy() {
	v.process.Kill()
	_ = v.mux.Close()
}
