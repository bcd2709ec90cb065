package host

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// headStart is how long an untried KVM boots alone. Working KVM needs about a second.
const headStart = 3 * time.Second

// An accelChoice picks QEMU's accelerator by real boots, since on some hosts
// /dev/kvm opens and then hangs every guest.
type accelChoice struct {
	memo      accelMemo
	kvmOpens  bool
	headStart time.Duration
	boot      func(ctx context.Context, accel string, vsock bool) (*localVM, error)
}

// start boots with the accelerator asked for, or else with the best one. Only a
// KVM that has been seen to work is trusted with vsock.
func (a accelChoice) start(ctx context.Context, asked string) (vm *localVM, err error) {
	switch seen := a.memo.recall(); {
	case asked == vmm.TCG, asked == "" && (!a.kvmOpens || seen == vmm.TCG):
		return a.boot(ctx, vmm.TCG, false)
	case seen == vmm.KVM:
		if vm, err = a.boot(ctx, vmm.KVM, true); err == nil || ctx.Err() != nil {
			return vm, err
		}
		a.memo.forget()
		// QEMU gives up by itself if it lacks vsock, or KVM has been taken away.
		if exit, ok := errors.AsType[*exec.ExitError](err); !ok || !exit.Exited() {
			return nil, err
		}
	}
	if asked == vmm.KVM {
		vm, err = a.boot(ctx, vmm.KVM, false)
	} else {
		vm, err = a.probe(ctx)
	}
	// If nothing boots, KVM is not to blame.
	if err == nil {
		a.memo.remember(vm.accel)
	}
	return vm, err
}

// probe lets emulation race a KVM that is slow or has failed. A time limit would
// mistake a busy machine's KVM for a broken one.
func (a accelChoice) probe(ctx context.Context) (*localVM, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var kvm *localVM
	kvmDone := make(chan struct{})
	go func() {
		defer close(kvmDone)
		if kvm, _ = a.boot(ctx, vmm.KVM, false); kvm != nil {
			cancel()
		}
	}()
	select {
	case <-kvmDone:
	case <-time.After(a.headStart):
	}
	tcg, err := a.boot(ctx, vmm.TCG, false)
	cancel()
	<-kvmDone
	if kvm == nil {
		return tcg, err
	}
	if tcg != nil {
		tcg.Destroy()
	}
	return kvm, nil
}

// An accelMemo is the path of a file that holds the accelerator which worked.
// Its name changes with the kernel, the processor and QEMU, so a cache that is
// moved to another machine does not bring a wrong answer with it.
type accelMemo string

func newAccelMemo(dir string) accelMemo {
	return accelMemo(filepath.Join(dir, fmt.Sprintf("%.8x", sha256.Sum256([]byte(hostIdentity())))))
}

// hostIdentity describes what decides whether KVM works: kernel, processor and QEMU.
func hostIdentity() string {
	kernel, _ := os.ReadFile("/proc/version")
	identity := string(kernel)
	if f, err := os.Open("/proc/cpuinfo"); err == nil {
		first, _ := io.ReadAll(io.LimitReader(f, 4096))
		_ = f.Close()
		identity += strings.Join(regexp.MustCompile(`(?m)^(model name|flags).*`).FindAllString(string(first), 2), "")
	}
	path, _ := vmm.FindQEMU()
	if info, err := os.Stat(path); err == nil {
		identity += fmt.Sprint(path, info.Size(), info.ModTime().Unix())
	}
	return identity
}

func (m accelMemo) recall() string {
	data, _ := os.ReadFile(string(m))
	if accel := string(data); accel == vmm.KVM || accel == vmm.TCG {
		return accel
	}
	return ""
}

// remember does its best: failing costs only another probe.
func (m accelMemo) remember(accel string) {
	if os.MkdirAll(filepath.Dir(string(m)), 0o755) == nil {
		_ = atomicfile.WriteFile(string(m), []byte(accel), 0o644)
	}
}

func (m accelMemo) forget() { _ = os.Remove(string(m)) }
