package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher/host/internal/capacity"
	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// A technology is what a host needs for one kind of confidential guest.
type technology struct {
	name, vendor, processors string
	// module and parameter name KVM's switch for it, and boot is how to set that.
	module, parameter, boot string
	// built says which kernels have it.
	built        string
	vmType       int
	kernel, qemu vmm.Version
	// inProcessor reports whether the processor has it.
	inProcessor func(System) bool
	// belowKVM says what keeps it off in the BIOS or the firmware.
	belowKVM func(System) []Lack
	// besides lists what else a launch needs.
	besides func(System) []Lack
}

var snp = technology{
	name: "SEV-SNP", vendor: amd, processors: "an AMD EPYC 7003 (Milan) or later",
	module: "kvm_amd", parameter: "sev_snp", boot: "kvm_amd.sev_snp=1",
	built:  "built with CONFIG_KVM_AMD_SEV",
	vmType: 4, kernel: vmm.Version{Major: 6, Minor: 11}, qemu: vmm.Version{Major: 9, Minor: 1},
	inProcessor: func(s System) bool {
		features, _, _, _ := s.extended(0x8000001f)
		return features>>4&1 == 1
	},
	belowKVM: System.belowSNP,
	besides:  func(s System) []Lack { return s.device(vmm.SEVDevice, noSecureProcessor) },
}

var technologies = map[attest.Platform]technology{attest.SNP: snp, attest.TDX: tdx}

var tdx = technology{
	name: "TDX", vendor: intel, processors: "an Intel Xeon of the 4th generation (Sapphire Rapids) or later",
	module: "kvm_intel", parameter: "tdx", boot: "kvm_intel.tdx=1 nohibernate",
	built:  "built with CONFIG_INTEL_TDX_HOST and CONFIG_KVM_INTEL_TDX; Debian's lack them, so build one or use another distribution's",
	vmType: 5, kernel: vmm.Version{Major: 6, Minor: 16}, qemu: vmm.Version{Major: 10, Minor: 1},
	// CPUID does not announce TDX to a host. The models are Sapphire, Emerald and
	// Granite Rapids, Sierra and Clearwater Forest; later Xeons are in family 19.
	inProcessor: func(s System) bool {
		family, model := s.model()
		return s.hasFlag("tdx_host_platform") || family == 19 || family == 6 && slices.Contains([]uint32{0x8f, 0xcf, 0xad, 0xae, 0xaf, 0xdd}, model)
	},
	belowKVM: System.belowTDX,
	besides:  System.quoteService,
}

func (t technology) switchFile() string {
	return "/sys/module/" + t.module + "/parameters/" + t.parameter
}

func (t technology) installKernel() string {
	return fmt.Sprintf("install Linux %v or later, %s, and boot it with %q", t.kernel, t.built, t.boot)
}

// confidential believes KVM's switch before all else, so that no table here can
// refuse a machine that works. The rest explains a switch that is off.
func (s System) confidential(t technology) []Lack {
	var lacks []Lack
	if on := s.read(t.switchFile()); on != "Y" && on != "1" {
		// On the wrong machine, other advice would only waste its reader's time.
		if wrong := s.wrongMachine(t); wrong != nil {
			return wrong
		}
		lacks = append(s.whyOff(t), s.device(vmm.KVMDevice, nil)...)
	} else if lacks = s.kvmDevice(); lacks == nil {
		if mask, err := s.VMTypes(); err != nil {
			lacks = one("permissions", "/dev/kvm cannot be used: "+err.Error(), "allow this process's container or service that device")
		} else if mask>>t.vmType&1 == 0 {
			lacks = one("kernel", "KVM offers no "+t.name+" guests, though "+t.switchFile()+" is on", t.installKernel())
		}
	}
	// An absent /dev/sev is found twice.
	for _, lack := range t.besides(s) {
		if !slices.Contains(lacks, lack) {
			lacks = append(lacks, lack)
		}
	}
	return append(lacks, s.qemu(t.qemu, `install a newer one (Debian 13: enable backports, and run "sudo apt-get install -t trixie-backports qemu-system-x86"), or set CLOISTER_QEMU to its path`)...)
}

func (s System) hides(platform attest.Platform) string {
	note := "hides the guest from this host"
	if total, free := (capacity.Kernel{Files: s.Files, CPUID: s.extended}).Keys(platform); total != capacity.Unlimited {
		note += fmt.Sprintf("; each takes a key, and %d of %d are free", max(free, 0), total)
	}
	return note
}

func (s System) wrongMachine(t technology) []Lack {
	if virtual, cloud := s.Virtual(); virtual {
		problem := "this machine is itself a VM"
		if cloud != "" {
			problem += " (" + cloud + ")"
		}
		return one("bare-metal", problem+", and launching "+t.name+" guests needs bare metal",
			"use a bare-metal server with "+t.processors+"; a cloud's confidential VM cannot launch guests of its own")
	}
	if s.vendor() != t.vendor || !t.inProcessor(s) {
		return one("cpu", "this processor has no "+t.name, "use a server with "+t.processors)
	}
	return nil
}

func (s System) whyOff(t technology) []Lack {
	release := s.read("/proc/sys/kernel/osrelease")
	if vmm.ParseVersion(release).Before(t.kernel) {
		// An older kernel does not report the BIOS's settings either.
		return one("kernel", fmt.Sprintf("the host's kernel is %s, and %s needs %v or later", release, t.name, t.kernel),
			t.installKernel())
	}
	if !s.exists("/sys/module/" + t.module + "/parameters") {
		return s.whyNoKVM()
	}
	if lacks := t.belowKVM(s); lacks != nil {
		return lacks
	}
	if !s.exists(t.switchFile()) {
		return one("kernel", "this kernel's KVM was built without "+t.name, t.installKernel())
	}
	return one("kernel", t.switchFile()+" is off",
		fmt.Sprintf(`boot with %q; if it stays off, "sudo dmesg | grep -iE 'sev|tdx'" says why`, t.boot))
}

var noSecureProcessor = one("firmware", "there is no /dev/sev, so the secure processor did not start",
	`run "sudo modprobe ccp", and install AMD's SEV firmware 1.51 or later (Debian: amd64-microcode, from non-free-firmware) or update the BIOS, and reboot`)

func (s System) belowSNP() []Lack {
	// SNP guests get the address-space ids below this one.
	if _, _, _, firstPlain := s.extended(0x8000001f); firstPlain <= 1 {
		return one("bios", "no address-space ids are set aside for SEV-SNP guests", `in the BIOS, turn on SMEE and raise "SEV-ES ASID Space Limit" above 1`)
	}
	if groups, _ := fs.ReadDir(s.Files, "sys/class/iommu"); len(groups) == 0 {
		return one("bios", "the IOMMU is off", "turn the IOMMU on in the BIOS, and boot without amd_iommu=off")
	}
	if slices.Contains(strings.Fields(s.read("/proc/cmdline")), "iommu=pt") {
		return one("kernel", "the IOMMU is in passthrough mode, which turns SEV-SNP off", "boot without iommu=pt")
	}
	if !s.hasFlag("sev_snp") {
		return one("bios", "the processor has SEV-SNP, but it is not turned on", "in the BIOS, turn on SMEE, SEV-SNP and SNP memory (RMP table) coverage")
	}
	if errors.Is(s.MayOpen(vmm.SEVDevice), fs.ErrNotExist) && !s.inContainer() {
		return noSecureProcessor
	}
	return nil
}

func (s System) belowTDX() []Lack {
	// Only a kernel that knows of TDX shows the flag.
	if s.exists("/sys/module/kvm_intel/parameters/tdx") && !s.hasFlag("tdx_host_platform") {
		return one("bios", "TDX is not turned on", "in the BIOS, turn on TME-MT, TDX, the SEAM loader and SGX, and give TDX at least one key")
	}
	return nil
}

// Before DCAP 1.26 the service cannot make its socket's folder, or makes it 0700, and its
// socket is not open to its group.
const olderQuoteService = `before DCAP 1.26, also give it "RuntimeDirectory=tdx-qgs" and "UMask=0007" under [Service] with "sudo systemctl edit qgsd", and run "sudo systemctl restart qgsd"`

// quoteService does not connect: a socket that is there may be started on demand.
func (s System) quoteService() (lacks []Lack) {
	if !s.hasFlag("sgx") {
		lacks = one("bios", "SGX is off, and TDX quotes are signed by an SGX enclave", "turn SGX on in the BIOS")
	}
	socket, _ := filepath.Abs(vmm.QuoteSocket())
	switch err := s.MayOpen(socket); {
	case errors.Is(err, fs.ErrNotExist) && s.inContainer():
		return append(lacks, Lack{"quote-service", "this container has no socket of Intel's Quote Generation Service at " + socket,
			"run that service on the host, and mount its folder here; or set CLOISTER_QGS"})
	case errors.Is(err, fs.ErrNotExist):
		return append(lacks, Lack{"quote-service", "Intel's Quote Generation Service has no socket at " + socket,
			"install Intel's tdx-qgs and a PCCS, register the platform, remove any port from /etc/qgs.conf, and restart qgsd; " + olderQuoteService + "; or set CLOISTER_QGS"})
	case err != nil:
		return append(lacks, Lack{"permissions", "this user may not connect to " + socket, `run "sudo usermod -aG qgsd $USER" and log in again; ` + olderQuoteService})
	}
	return lacks
}
