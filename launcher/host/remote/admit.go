package remote

import (
	"cmp"
	"fmt"
	"os"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/launcher/host"
)

const (
	mib = 1 << 20
	// diskReserve is left free on any file system.
	diskReserve = 256 * mib
	maxSize     = 1 << 46
)

// A machine says what is free, whoever uses the rest.
type machine struct {
	memory   func() (total, available int64, err error)
	keys     func(attest.Platform) (total, free int64)
	freeDisk func(dir string) (int64, error)
}

// The command line reaches the VMM as one argument, and cannot pass for an option.
var cmdlinePattern = lazyPattern(`^[A-Za-z0-9][A-Za-z0-9 ._,=:/+@-]*$`)

var faultPattern = lazyPattern(`^[a-z-]{0,32}$`)

// check holds a request to what any owner's launcher would send.
func (r *launchRequest) check(private bool) error {
	switch {
	case r.CPUs < 1 || r.CPUs > 255:
		return refuse(codeInvalid, "a VM has from 1 to 255 CPUs")
	case r.Memory < 64*mib || r.Memory > maxSize || r.Memory%mib != 0:
		return refuse(codeInvalid, "a VM's memory is a whole number of MiB, from 64M to 64T")
	case r.Scratch < 0 || r.Scratch > maxSize:
		return refuse(codeInvalid, "a scratch disk has up to 64T")
	case len(r.Cmdline) > 2047 || !cmdlinePattern().MatchString(r.Cmdline):
		return refuse(codeInvalid, `a kernel's command line starts with a letter or a digit, and has up to 2047 of those and " ._,=:/+@-"`)
	case !faultPattern().MatchString(string(r.Fault)):
		return refuse(codeInvalid, "unknown fault")
	case r.Pool < 0 || r.Pool > host.MaxPool || r.Pool > 0 && r.PoolIdle <= 0:
		return refuse(codeInvalid, "a pool has up to %d VMs, and a time to last", host.MaxPool)
	case r.MaxUpload < 0 || r.MaxDownload < 0:
		return refuse(codeInvalid, "a byte cap is not negative")
	case len(r.Egress) > manifest.MaxEgress:
		return refuse(codeInvalid, "a VM has up to %d egress rules", manifest.MaxEgress)
	}
	for _, rule := range r.Egress {
		if err := rule.Validate(); err != nil {
			return refuse(codeInvalid, "egress: %.200s", err.Error())
		}
	}
	if private {
		return nil
	}
	// The VMM holds the first three in its own memory, beside the guest's.
	names, limits := [...]string{"firmware", "kernel", "initrd", "root disk"}, [...]int64{16 * mib, 128 * mib, 128 * mib, maxSize}
	for i, f := range r.files() {
		if f.Path != "" {
			return refuse(codeInvalid, "the %s must be named by its SHA-256, and not by a path", names[i])
		} else if f.Size < 1 || f.Size > limits[i] {
			return refuse(codeInvalid, "the %s has %d bytes, and may have from 1 to %s", names[i], f.Size, showSize(limits[i]))
		}
	}
	return nil
}

// checkKernel keeps a tenant's bytes from QEMU's loaders of ELF and Multiboot,
// which take whatever lacks Linux's header.
func checkKernel(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	var magic [4]byte
	if _, err := f.ReadAt(magic[:], 0x202); err != nil || string(magic[:]) != "HdrS" {
		return refuse(codeInvalid, "the kernel is not a bzImage")
	}
	return nil
}

type usage struct{ vms, cpus, memory, scratch, keys int64 }

func (u usage) plus(v usage) usage {
	return usage{u.vms + v.vms, u.cpus + v.cpus, u.memory + v.memory, u.scratch + v.scratch, u.keys + v.keys}
}

// used leaves out spares, which give way to jobs.
func (a *account) used() (sum usage) {
	for _, v := range a.vms {
		if !v.spare {
			sum = sum.plus(v.size)
		}
	}
	return sum
}

func (s *Server) used() (sum usage) {
	for _, a := range s.accounts {
		sum = sum.plus(a.used())
	}
	return sum.plus(s.reclaiming)
}

// admit needs the lock. It tells a tenant its own use, and no figure of another's.
func (s *Server) admit(c caller, want usage) error {
	if s.stopping {
		return errStopping
	} else if s.private() {
		return nil
	}
	type limit struct {
		what            string
		show            func(int64) string
		want, used, max int64
	}
	own, all, q := c.account.used(), s.used(), c.Quota
	quotas := []limit{
		{"VMs", showCount, want.vms, own.vms, int64(q.VMs)}, {"CPUs", showCount, want.cpus, own.cpus, int64(q.CPUs)},
		{"memory", showSize, want.memory, own.memory, q.Memory}, {"scratch disk", showSize, want.scratch, own.scratch, q.Scratch},
	}
	// An operator may promise more than there is, but no one guest could use it.
	total, _, err := s.machine.memory()
	if err != nil {
		return err
	}
	capacity := []limit{
		{"memory", showSize, want.memory, 0, total},
		{"CPUs", showCount, want.cpus, all.cpus, int64(s.options.CPUs)}, {"memory", showSize, want.memory, all.memory, s.options.Memory},
	}
	var busy error // waiting is no cure if any limit is too low for this VM alone
	for _, l := range quotas {
		if l.want > l.max {
			return refuse(codeTooLarge, "the tenant %q has a quota of %s for %s, and the job needs %s", c.Name, l.show(l.max), l.what, l.show(l.want))
		} else if l.want > 0 && l.want > l.max-l.used && busy == nil {
			busy = refuse(codeBusy, "the tenant %q uses %s of its quota of %s for %s, and the job needs %s", c.Name, l.show(l.used), l.show(l.max), l.what, l.show(l.want))
		}
	}
	for _, l := range capacity {
		if l.want > l.max {
			return refuse(codeTooLarge, "the runner has a limit of %s for %s, and the job needs %s", l.show(l.max), l.what, l.show(l.want))
		} else if l.want > l.max-l.used && busy == nil {
			busy = lacks(l.what, l.show(l.want))
		}
	}
	return cmp.Or(busy, s.checkFree(want, all))
}

// checkFree counts all promised scratch space as still to be written.
func (s *Server) checkFree(want, promised usage) error {
	if _, available, err := s.machine.memory(); err != nil {
		return err
	} else if want.memory > available {
		return lacks("memory", showSize(want.memory))
	}
	if want.scratch == 0 {
		return nil
	}
	free, err := s.machine.freeDisk(s.options.ScratchDir)
	if err == nil && want.scratch > free-promised.scratch-diskReserve {
		return lacks("scratch disk", showSize(want.scratch))
	}
	return err
}

// reclaim counts a destroyed VM's memory and key against the runner, though not against its
// tenant, until the kernel has them back. For a large encrypted guest that takes minutes.
func (s *Server) reclaim(v *vm) {
	gone := host.Gone(v.guest)
	select {
	case <-gone:
		return
	case <-time.After(500 * time.Millisecond): // so that the room of most is free when their client goes on
	}
	count := func(sign int64) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.reclaiming = s.reclaiming.plus(usage{memory: sign * v.size.memory, keys: sign * v.size.keys})
	}
	count(+1)
	go func() { <-gone; count(-1) }()
}

func lacks(what, amount string) error {
	return refuse(codeBusy, "the runner lacks free %s for now: the job needs %s", what, amount)
}

func showCount(n int64) string { return fmt.Sprint(n) }

func showSize(n int64) string {
	if n > 0 && n%(1<<30) == 0 {
		return fmt.Sprintf("%dG", n>>30)
	}
	return fmt.Sprintf("%dM", n/mib+min(1, n%mib))
}
