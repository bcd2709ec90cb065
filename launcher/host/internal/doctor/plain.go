package doctor

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/cloister/cloister/launcher/host/internal/swtpm"
	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// device says why a device cannot be used. absent explains one that is not there.
func (s System) device(path string, absent []Lack) []Lack {
	switch err := s.MayOpen(path); {
	case err == nil:
		return nil
	case s.inContainer() && (s.Root || errors.Is(err, fs.ErrNotExist)):
		return one("permissions", "this container may not use "+path, "start the container with --device "+path+", or give the pod that device")
	case errors.Is(err, fs.ErrNotExist):
		return absent
	case s.inContainer():
		return one("permissions", "this container's user may not open "+path, `start the container with --group-add "$(stat -c %g `+path+`)"`)
	case path == vmm.SEVDevice:
		return one("permissions", "this user may not open "+path, `put KERNEL=="sev", GROUP="kvm", MODE="0660" in /etc/udev/rules.d/71-sev.rules, `+
			`run "sudo udevadm control --reload; sudo udevadm trigger /dev/sev; sudo usermod -aG kvm $USER" and log in again`)
	}
	return one("permissions", "this user may not open "+path, `run "sudo usermod -aG kvm $USER" and log in again`)
}

func (s System) kvm() []Lack {
	if lacks := s.kvmDevice(); lacks != nil || s.Seen != vmm.TCG {
		return lacks
	}
	return one(KVM, "/dev/kvm opens, but a guest did not boot with it, so guests are emulated",
		`use bare metal or a VM with full nested virtualisation, and stop any other hypervisor; "cloister run --simulate --accel kvm -- true" tries again`)
}

func (s System) kvmDevice() []Lack {
	if s.Arch != "amd64" {
		return one("cpu", "guests are x86-64 and this processor is "+s.Arch+", so they are emulated", "use an x86-64 machine")
	}
	return s.device(vmm.KVMDevice, s.whyNoKVM())
}

func (s System) whyNoKVM() []Lack {
	_, _, features, _ := s.CPUID(1)
	able, flag, name, module := features>>5&1 == 1, "vmx", "VT-x", "kvm_intel"
	if s.vendor() != intel {
		_, _, features, _ = s.extended(0x80000001)
		able, flag, name, module = features>>2&1 == 1, "svm", "SVM (AMD-V)", "kvm_amd"
	}
	switch virtual, _ := s.Virtual(); {
	case !able && virtual:
		return one("cpu", "this machine is a VM without nested virtualisation", "turn nested virtualisation on for it, or use bare metal")
	case !able:
		return one("cpu", "the processor has no "+name, "use a machine that has it")
	case !s.hasFlag(flag): // the kernel hides what the BIOS has locked off
		return one("bios", name+" is turned off", "turn "+name+" on in the BIOS")
	}
	return one("kernel", module+" is not loaded", fmt.Sprintf(`run "sudo modprobe %s"; if that fails, "sudo dmesg | grep -i kvm" says why`, module))
}

// needKVM points at KVM's own entry, for what builds on it.
func (s System) needKVM() []Lack {
	if s.kvm() == nil {
		return nil
	}
	return one(KVM, "it needs KVM", "see kvm")
}

func (s System) vsock() []Lack {
	if vmm.SerialOnly() {
		return one("setting", "it was not asked for, so QEMU's link is virtio-serial", "none is needed; set CLOISTER_VSOCK=on only if no service of this machine listens on vsock")
	}
	absent := one("kernel", "there is no /dev/vhost-vsock, so QEMU's link is virtio-serial", `run "sudo modprobe vhost_vsock"`)
	return append(s.device(vmm.VsockDevice, absent), s.needKVM()...)
}

func notFound(err error) []Lack {
	if setup, ok := errors.AsType[*vmm.SetupError](err); ok {
		return one("program", setup.Problem, setup.Cure)
	}
	return nil
}

// program checks what a search for a program returned.
func program(name, path string, err error, least vmm.Version, upgrade string) []Lack {
	if err != nil {
		return notFound(err)
	}
	version, err := versionOf(path)
	if err != nil {
		return one("program", fmt.Sprintf("%s (%s) does not run: %v", name, path, err), "install it again")
	}
	if version.Before(least) {
		return one("program", fmt.Sprintf("%s is version %v, and %v or later is needed", name, version, least), upgrade)
	}
	return nil
}

func (System) qemu(least vmm.Version, upgrade string) []Lack {
	path, err := vmm.FindQEMU()
	return program("QEMU", path, err, least, upgrade)
}

func (System) swtpm() []Lack {
	_, err := swtpm.Find()
	return notFound(err)
}

func (System) firecracker() []Lack {
	path, _, err := vmm.FindFirecracker()
	return program("Firecracker", path, err, vmm.MinFirecracker, vmm.FirecrackerCure)
}

func (s System) jailer() []Lack {
	switch _, jailer, err := vmm.FindFirecracker(); {
	case err != nil:
		return one("program", "it needs Firecracker", "see firecracker")
	case !s.Root:
		return one("permissions", "only root can use the jailer, so Firecracker runs as this user", "run as root")
	case jailer == "":
		return one("program", "no jailer is in use, so Firecracker has no chroot and no namespaces", "put the jailer of the same release beside Firecracker, and leave CLOISTER_JAILER unset")
	}
	return nil
}
