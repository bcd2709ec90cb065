package host

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/attest/sim"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/host/firecracker"
	"github.com/cloister/cloister/launcher/host/internal/doctor"
	"github.com/cloister/cloister/launcher/host/internal/vmm"
	"github.com/cloister/cloister/launcher/host/qemu"
)

// A guest boots in a few seconds, but an emulated one shares its cores.
const bootLimit = 3 * time.Minute

var monitors = map[string]vmm.VMM{vmm.QEMU: qemu.VMM{}, vmm.Firecracker: firecracker.VMM{}}

// Local runs each VM in a process of its own, a child of this one.
type Local struct {
	// VMM is "firecracker", or "qemu", which is the default.
	VMM string
	// Accel is "kvm", "tcg", or empty for KVM where it has been seen to work.
	Accel string
	// Cold boots every VM, where a simulated one would be restored from a snapshot.
	Cold bool
	// Gateway says how guests' connections are made.
	Gateway Gateway
	// CacheDir remembers whether KVM works, and holds snapshots and the files of VMs.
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
	if err := spec.Fault.check(); err != nil {
		return err
	}
	monitor, ok := monitors[l.vmm()]
	if !ok {
		return fmt.Errorf("unknown VMM %q: use qemu or firecracker", l.VMM)
	}
	if l.Accel != "" && l.Accel != vmm.KVM && l.Accel != vmm.TCG {
		return fmt.Errorf("unknown accelerator %q: use kvm or tcg", l.Accel)
	}
	if err := monitor.Check(l.config(spec)); err != nil {
		return err
	}
	if err := vmm.CheckRoom(l.CacheDir, spec.Scratch); err != nil {
		return err
	}
	if l.VMM == vmm.Firecracker || l.Accel == vmm.KVM {
		return l.system().Require(doctor.KVM)
	}
	return nil
}

func (l *Local) vmm() string { return cmp.Or(l.VMM, vmm.QEMU) }

func (l *Local) config(s Spec) vmm.Config {
	return vmm.Config{
		Platform: s.Platform, Manifest: s.Manifest, Accel: l.Accel, CPUs: s.CPUs, Memory: s.Memory,
		Firmware: s.Firmware, Kernel: s.Kernel, Initrd: s.Initrd, RootDisk: s.RootDisk, Cmdline: s.Cmdline,
		Scratch: s.Scratch, TempDir: l.CacheDir, TPMMakerDir: l.SimulatorDir, Console: s.Console,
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
	authority := background(func() (*sim.Authority, error) { return sim.Open(l.SimulatorDir) })
	vm, err := l.bootFastest(ctx, spec)
	if err != nil {
		return nil, err
	}
	simulator, err := newSimulator(spec, authority, vm.measure)
	if err != nil {
		vm.Destroy()
		return nil, err
	}
	go l.serveGuest(vm.mux, spec, simulator, vm.link)
	return vm, nil
}

func (l *Local) bootFastest(ctx context.Context, spec Spec) (*localVM, error) {
	start := func(ctx context.Context, accel string, vsock bool) (*localVM, error) {
		c := l.config(spec)
		c.Accel, c.Vsock = accel, vsock
		c.Rehearse = spec.Spare && accel == vmm.TCG && spec.Platform.Simulated()
		if !spec.Platform.Simulated() {
			return boot(ctx, l.vmm(), c)
		}
		if !l.Cold && !spec.Cold && spec.Console == nil {
			if vm, err := l.restore(ctx, c); !errors.Is(err, errNoSnapshot) {
				return vm, err
			}
		}
		measured := startMeasuring(c)
		vm, err := boot(ctx, l.vmm(), c)
		if err == nil {
			vm.measure = measured
		}
		return vm, err
	}
	if l.VMM == vmm.Firecracker {
		return start(ctx, vmm.KVM, false)
	}
	choice := accelChoice{memo: newAccelMemo(l.CacheDir), kvmOpens: thisMachine().MayOpen(vmm.KVMDevice) == nil, headStart: headStart, boot: start}
	return choice.start(ctx, l.Accel)
}

type localVM struct {
	machine    vmm.Machine
	link       *switchedLink
	guard      guardedLink
	mux        *yamux.Session
	maxStreams int
	vmm, accel string
	restored   bool
	began      time.Time
	// hidden is the memory of an encrypted guest, which is not part of its VMM's.
	hidden int64
	// measure tells what a simulated guest booted.
	measure func() (measure.Measurement, error)

	explained sync.Once
	failure   error
}

// boot starts a VM, cold or as a copy, and returns when its agent can be dialled.
func boot(ctx context.Context, monitor string, c vmm.Config) (*localVM, error) {
	v := &localVM{vmm: monitor, accel: c.Accel, restored: c.From != nil, began: time.Now()}
	if c.Platform.Confidential() {
		v.hidden = c.Memory
	}
	machine, link, err := awaitAgent(ctx, monitor, c)
	if err != nil {
		return nil, err
	}
	v.machine, v.link, v.maxStreams = machine, newSwitchedLink(link, machine.Suspend), maxStreams(c.Memory)
	v.guard.Conn = v.link
	if v.mux, err = wire.Multiplex(&v.guard, true); err != nil {
		machine.Kill()
		return nil, err
	}
	return v, nil
}

// A startError is a failure from before the guest ran.
type startError struct{ error }

func (e startError) Unwrap() error { return e.error }

func awaitAgent(ctx context.Context, monitor string, c vmm.Config) (vmm.Machine, net.Conn, error) {
	if ctx.Err() != nil {
		return nil, nil, context.Cause(ctx)
	}
	limit := bootLimit
	if c.Platform.Confidential() {
		// The processor prepares each page. Clients of a runner wait for ten minutes.
		limit += min(time.Duration(c.Memory>>30)*time.Second, 6*time.Minute)
	}
	late := fmt.Errorf("the guest did not boot under %s with %s within %v", monitor, c.Accel, limit)
	ctx, cancel := context.WithTimeoutCause(ctx, limit, late)
	defer cancel()
	machine, err := monitors[monitor].Start(ctx, c)
	if err != nil {
		return nil, nil, startError{err}
	}
	stop := context.AfterFunc(ctx, machine.Kill)
	link, err := openLink(machine, c)
	if !stop() {
		err = context.Cause(ctx)
	}
	if errors.Is(err, late) {
		err = fmt.Errorf("%w\non the host, \"cloister doctor --boot %s\" shows a guest's console", machine.WithOutput(err), c.Platform)
	}
	if err != nil {
		machine.Kill()
		return nil, nil, err
	}
	return machine, link, nil
}

func openLink(machine vmm.Machine, c vmm.Config) (net.Conn, error) {
	var ready wire.Ready
	link, err := machine.Link()
	// A copy said that it was ready before it was saved, and will say so again.
	if err == nil && c.From != nil {
		err = sendStart(link, c)
	}
	if err == nil {
		err = wire.NewConn(link).Receive(&ready)
	}
	if err == nil && c.Platform.Simulated() && c.From == nil && !c.Template {
		if err = sendStart(link, c); err == nil && c.Rehearse {
			err = wire.NewConn(link).Receive(&ready)
		}
	}
	if failure, ok := errors.AsType[*wire.Failure](err); ok {
		return nil, machine.WithOutput(fmt.Errorf("the guest's agent could not start: %.500s", failure.Message))
	}
	if err != nil {
		if err = whyStopped(machine); errors.As(err, new(vmm.GuestStop)) {
			err = fmt.Errorf("%w: %w", ErrDiedBooting, err)
		}
		return nil, err
	}
	if ready.Version != wire.Version {
		return nil, fmt.Errorf("the guest's agent speaks version %d and this program version %d: install both from one release", ready.Version, wire.Version)
	}
	return link, nil
}

func sendStart(link net.Conn, c vmm.Config) error {
	start := wire.Start{Restored: c.From != nil, Rehearse: c.Rehearse, UnixNano: time.Now().UnixNano()}
	_, _ = rand.Read(start.Seed[:])
	return binary.Write(link, binary.BigEndian, start)
}

// ErrDiedBooting means that the VMM worked, and the guest stopped before its agent spoke.
var ErrDiedBooting = errors.New("the guest died while booting")

func (v *localVM) Dial() (net.Conn, error) {
	if state, _, _ := v.link.now(); state == Paused {
		return nil, ErrPaused
	}
	if v.mux.NumStreams() >= v.maxStreams {
		return nil, errors.New("the guest has left too many connections open")
	}
	conn, err := v.mux.Open()
	if err != nil {
		return nil, v.explain(err)
	}
	return explainedConn{conn, v}, nil
}

func (v *localVM) VMM() string { return v.vmm }

func (v *localVM) Accel() string { return v.accel }

func (v *localVM) Restored() bool { return v.restored }

func (v *localVM) Destroy() {
	v.explained.Do(func() {}) // what follows is no failure
	v.machine.Kill()
	_ = v.mux.Close()
}
