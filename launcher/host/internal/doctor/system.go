package doctor

import (
	"context"
	"encoding/binary"
	"io/fs"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/cloister/cloister/launcher/host/internal/cpuid"
	"github.com/cloister/cloister/launcher/host/internal/jail"
	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// A System is everything that a diagnosis rests on.
type System struct {
	OS, Arch string
	Root     bool
	// Pod is set under Kubernetes, whose containers have no file to show what they are.
	Pod   bool
	Files fs.FS
	CPUID func(leaf uint32) (eax, ebx, ecx, edx uint32)
	// MayOpen reports whether a file could be read and written. It opens nothing.
	MayOpen func(path string) error
	// VMTypes returns KVM_CAP_VM_TYPES.
	VMTypes func() (int, error)
	// Layers tells how a VMM would be confined.
	Layers func() jail.Layers
	// Seen is the accelerator that has booted a guest here, if any has.
	Seen string
}

// ThisMachine returns the real System.
func ThisMachine() System {
	return System{
		OS: runtime.GOOS, Arch: runtime.GOARCH, Root: os.Geteuid() == 0, Pod: os.Getenv("KUBERNETES_SERVICE_HOST") != "",
		Files: os.DirFS("/"), CPUID: cpuid.Leaf, MayOpen: vmm.MayOpen, VMTypes: vmTypes, Layers: jail.Examine,
	}
}

func (s System) read(path string) string {
	data, _ := fs.ReadFile(s.Files, path[1:])
	return strings.TrimSpace(string(data))
}

func (s System) exists(path string) bool {
	_, err := fs.Stat(s.Files, path[1:])
	return err == nil
}

// hasFlag reports whether the kernel lists a feature of the processor.
func (s System) hasFlag(flag string) bool {
	_, rest, _ := strings.Cut(s.read("/proc/cpuinfo"), "\nflags")
	line, _, _ := strings.Cut(rest, "\n")
	return slices.Contains(strings.Fields(line), flag)
}

func (s System) inContainer() bool {
	return s.Pod || s.exists("/.dockerenv") || s.exists("/run/.containerenv")
}

const (
	amd   = "AuthenticAMD"
	intel = "GenuineIntel"
)

func (s System) vendor() string {
	_, b, c, d := s.CPUID(0)
	le := binary.LittleEndian
	return string(le.AppendUint32(le.AppendUint32(le.AppendUint32(nil, b), d), c))
}

func (s System) model() (family, model uint32) {
	a, _, _, _ := s.CPUID(1)
	return a>>8&0xf + a>>20&0xff, a>>4&0xf | a>>12&0xf0
}

// extended is CPUID for a leaf that the processor may not have.
func (s System) extended(leaf uint32) (eax, ebx, ecx, edx uint32) {
	if last, _, _, _ := s.CPUID(0x80000000); leaf > last {
		return 0, 0, 0, 0
	}
	return s.CPUID(leaf)
}

// clouds maps a mark in DMI to a provider. Azure's is its chassis asset tag.
var clouds = [][2]string{
	{"amazon", "Amazon EC2"},
	{"google", "Google Compute Engine"},
	{"7783-7084-3265-9085-8269-3286-77", "Microsoft Azure"},
	{"oraclecloud", "Oracle Cloud"},
	{"alibaba", "Alibaba Cloud"},
	{"digitalocean", "DigitalOcean"},
	{"hetzner", "Hetzner Cloud"},
	{"openstack", "OpenStack"},
}

// Virtual reports whether s is a VM, and whose. A provider's bare-metal machines
// have the same DMI as its VMs, so CPUID decides.
func (s System) Virtual() (virtual bool, cloud string) {
	if _, _, c, _ := s.CPUID(1); c>>31 == 0 {
		return false, ""
	}
	var dmi string
	for _, name := range []string{"sys_vendor", "product_name", "bios_version", "chassis_asset_tag"} {
		dmi += strings.ToLower(s.read("/sys/class/dmi/id/"+name)) + "\n"
	}
	for _, known := range clouds {
		if strings.Contains(dmi, known[0]) {
			return true, known[1]
		}
	}
	return true, ""
}

// versionOf runs a program to learn its version.
func versionOf(path string) (vmm.Version, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	cmd := exec.CommandContext(ctx, path, "--version")
	cmd.WaitDelay = time.Second
	out, err := cmd.Output()
	return vmm.ParseVersion(string(out)), err
}
