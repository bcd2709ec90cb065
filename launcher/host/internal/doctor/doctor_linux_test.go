package doctor

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/cloister/cloister/launcher/host/internal/jail"
)

// A fake is a machine that can do everything, until a test takes a piece away.
type fake struct {
	System
	t      *testing.T
	files  fstest.MapFS
	leaves map[uint32][4]uint32
	denied string
	layers jail.Layers
	bin    string
}

const (
	snpSwitch = "/sys/module/kvm_amd/parameters/sev_snp"
	tdxSwitch = "/sys/module/kvm_intel/parameters/tdx"
	qgs       = "/var/run/tdx-qgs/qgs.socket"
)

func newFake(t *testing.T, vendor string) *fake {
	f := &fake{t: t, files: fstest.MapFS{}, bin: t.TempDir(), layers: jail.Layers{Landlock: 6, Cgroup: "/sys/fs/cgroup"}}
	word := func(i int) uint32 { return binary.LittleEndian.Uint32([]byte(vendor[4*i:])) }
	f.leaves = map[uint32][4]uint32{0: {1, word(0), word(2), word(1)}}
	f.System = System{
		OS: "linux", Arch: "amd64", Root: true, Files: f.files, Seen: "kvm",
		VMTypes: func() (int, error) { return 1<<4 | 1<<5, nil },
		Layers:  func() jail.Layers { return f.layers },
		CPUID: func(leaf uint32) (a, b, c, d uint32) {
			r := f.leaves[leaf]
			return r[0], r[1], r[2], r[3]
		},
		MayOpen: func(path string) error {
			if path == f.denied {
				return fs.ErrPermission
			}
			_, err := f.files.Stat(path[1:])
			return err
		},
	}
	f.put("/proc/sys/kernel/osrelease", "6.16.3-amd64")
	for _, path := range []string{"/dev/kvm", "/dev/vhost-vsock", "/sys/class/iommu/0"} {
		f.put(path, "")
	}
	if vendor == amd {
		f.leaves[0x80000000], f.leaves[0x80000001], f.leaves[0x8000001f] = [4]uint32{0x80000023}, [4]uint32{2: 1 << 2}, [4]uint32{0x1b, 51, 509, 100}
		f.flags("svm sev sev_es sev_snp")
		f.put("/dev/sev", "")
		f.put(snpSwitch, "Y")
		f.put("/sys/module/kvm_amd/parameters/nested", "1")
	} else {
		f.leaves[1] = [4]uint32{0x806f8, 0, 1 << 5} // Sapphire Rapids
		f.flags("vmx sgx tdx_host_platform")
		f.put(qgs, "")
		f.put(tdxSwitch, "Y")
		f.put("/sys/module/kvm_intel/parameters/nested", "Y")
	}
	t.Setenv("PATH", f.bin)
	for _, name := range []string{"QEMU", "FIRECRACKER", "JAILER", "QGS"} {
		t.Setenv("CLOISTER_"+name, "")
	}
	t.Setenv("CLOISTER_VSOCK", "on")
	f.program("qemu-system-x86_64", "echo 'QEMU emulator version 10.1.0 (Debian 1:10.1.0)'")
	f.program("firecracker", "echo Firecracker v1.16.1")
	f.program("swtpm", "")
	return f
}

func (f *fake) put(path, text string) { f.files[path[1:]] = &fstest.MapFile{Data: []byte(text + "\n")} }

func (f *fake) remove(prefix string) {
	for path := range f.files {
		if strings.HasPrefix("/"+path, prefix) {
			delete(f.files, path)
		}
	}
}

func (f *fake) flags(flags string) {
	f.put("/proc/cpuinfo", "processor\t: 0\nflags\t\t: fpu "+flags+"\nbugs\t\t: sev_snp vmx")
}

func (f *fake) program(name, script string) {
	if err := os.WriteFile(filepath.Join(f.bin, name), []byte("#!/bin/sh\n"+script+"\n"), 0o755); err != nil {
		f.t.Fatal(err)
	}
}

func (f *fake) uninstall(name string) { _ = os.Remove(filepath.Join(f.bin, name)) }

func (f *fake) set(leaf uint32, register int, value uint32) {
	r := f.leaves[leaf]
	r[register] = value
	f.leaves[leaf] = r
}

func (f *fake) beVirtual() { f.set(1, 2, 1<<31) }

// off turns KVM's switch off, as every fault below KVM does.
func (f *fake) off() {
	for _, path := range []string{snpSwitch, tdxSwitch} {
		if f.exists(path) {
			f.put(path, "N")
		}
	}
}

func TestEachMissingPiece(t *testing.T) {
	for i, test := range []struct {
		vendor, capability string
		spoil              func(*fake)
		// want is the one lack, as its piece and parts of its problem and its cure.
		want Lack
	}{
		{amd, "snp", func(f *fake) { f.OS = "darwin" }, Lack{"os", "only on Linux", "verify"}},
		{intel, "snp", nil, Lack{"cpu", "no SEV-SNP", "EPYC"}},
		{amd, "snp", func(f *fake) { f.off(); f.set(0x8000001f, 0, 0xb) }, Lack{"cpu", "no SEV-SNP", "Milan"}},
		{amd, "snp", func(f *fake) { f.off(); f.set(0x80000000, 0, 0x80000008) }, Lack{"cpu", "no SEV-SNP", "Milan"}},
		{amd, "snp", func(f *fake) { f.off(); f.beVirtual() }, Lack{"bare-metal", "itself a VM, and", "bare-metal server"}},
		{amd, "snp", func(f *fake) { f.off(); f.beVirtual(); f.put("/sys/class/dmi/id/sys_vendor", "Amazon EC2") }, Lack{"bare-metal", "(Amazon EC2)", "confidential VM"}},
		{amd, "snp", func(f *fake) { f.remove(snpSwitch); f.put("/proc/sys/kernel/osrelease", "6.8.0-45") }, Lack{"kernel", "6.8.0-45, and SEV-SNP needs 6.11", "6.11 or later, built with"}},
		{amd, "snp", func(f *fake) { f.remove("/sys/module") }, Lack{"kernel", "kvm_amd is not loaded", "modprobe kvm_amd"}},
		{amd, "snp", func(f *fake) { f.remove("/sys/module"); f.flags("") }, Lack{"bios", "SVM", "BIOS"}},
		{amd, "snp", func(f *fake) { f.off(); f.set(0x8000001f, 3, 1) }, Lack{"bios", "address-space ids", "ASID"}},
		{amd, "snp", func(f *fake) { f.off(); f.remove("/sys/class/iommu") }, Lack{"bios", "IOMMU is off", "IOMMU on"}},
		{amd, "snp", func(f *fake) { f.off(); f.put("/proc/cmdline", "ro iommu=pt") }, Lack{"kernel", "passthrough", "without iommu=pt"}},
		{amd, "snp", func(f *fake) { f.off(); f.flags("svm sev") }, Lack{"bios", "not turned on", "RMP"}},
		{amd, "snp", func(f *fake) { f.off(); f.remove("/dev/sev") }, Lack{"firmware", "no /dev/sev", "1.51"}},
		{amd, "snp", func(f *fake) { f.remove(snpSwitch) }, Lack{"kernel", "built without", "CONFIG_KVM_AMD_SEV"}},
		{amd, "snp", (*fake).off, Lack{"kernel", "sev_snp is off", "kvm_amd.sev_snp=1"}},
		{amd, "snp", func(f *fake) { f.VMTypes = func() (int, error) { return 1 << 5, nil } }, Lack{"kernel", "offers no SEV-SNP", "6.11"}},
		{amd, "snp", func(f *fake) { f.VMTypes = func() (int, error) { return 0, errors.New("not permitted") } }, Lack{"permissions", "not permitted", "device"}},
		{amd, "snp", func(f *fake) { f.denied = "/dev/kvm" }, Lack{"permissions", "/dev/kvm", "usermod"}},
		{amd, "snp", func(f *fake) { f.denied = "/dev/sev" }, Lack{"permissions", "/dev/sev", "udev"}},
		{amd, "snp", func(f *fake) { f.put("/.dockerenv", ""); f.remove("/dev/sev") }, Lack{"permissions", "container", "--device /dev/sev"}},
		{amd, "snp", func(f *fake) { f.program("qemu-system-x86_64", "echo version 9.0.2") }, Lack{"program", "9.0, and 9.1", "backports"}},

		{amd, "tdx", nil, Lack{"cpu", "no TDX", "Xeon"}},
		{intel, "tdx", func(f *fake) { f.off(); f.flags("vmx sgx"); f.set(1, 0, 0x606a6) }, Lack{"cpu", "no TDX", "Sapphire Rapids"}},
		{intel, "tdx", func(f *fake) { f.off(); f.flags("vmx sgx") }, Lack{"bios", "TDX is not turned on", "SEAM"}},
		{intel, "tdx", func(f *fake) { f.remove(tdxSwitch); f.put("/proc/sys/kernel/osrelease", "6.12.9") }, Lack{"kernel", "needs 6.16", "CONFIG_INTEL_TDX_HOST and CONFIG_KVM_INTEL_TDX; Debian's lack them"}},
		{intel, "tdx", func(f *fake) { f.remove(tdxSwitch); f.flags("vmx sgx") }, Lack{"kernel", "built without", "CONFIG_INTEL_TDX_HOST"}},
		{intel, "tdx", (*fake).off, Lack{"kernel", "tdx is off", "nohibernate"}},
		{intel, "tdx", func(f *fake) { f.flags("vmx tdx_host_platform") }, Lack{"bios", "SGX is off", "SGX on"}},
		{intel, "tdx", func(f *fake) { f.remove(qgs) }, Lack{"quote-service", qgs, "tdx-qgs"}},
		{intel, "tdx", func(f *fake) { f.t.Setenv("CLOISTER_QGS", "/run/other") }, Lack{"quote-service", "/run/other", "CLOISTER_QGS"}},
		{intel, "tdx", func(f *fake) { f.remove(qgs) }, Lack{"quote-service", qgs, "RuntimeDirectory=tdx-qgs"}},
		{intel, "tdx", func(f *fake) { f.Pod = true; f.remove(qgs) }, Lack{"quote-service", "this container", "mount"}},
		{intel, "tdx", func(f *fake) { f.denied = qgs }, Lack{"permissions", qgs, `-aG qgsd $USER" and log in again; before DCAP 1.26`}},
		{intel, "tdx", func(f *fake) { f.Pod, f.Root, f.denied = true, false, "/dev/kvm" }, Lack{"permissions", "container's user", "--group-add"}},
		{intel, "tdx", func(f *fake) { f.program("qemu-system-x86_64", "echo version 10.0.3") }, Lack{"program", "10.0, and 10.1", "CLOISTER_QEMU"}},

		{amd, "tpm", func(f *fake) { f.uninstall("swtpm") }, Lack{"program", "swtpm", "apt-get"}},
		{amd, "sim-snp", func(f *fake) { f.uninstall("qemu-system-x86_64") }, Lack{"program", "was not found", "apt-get"}},
		{amd, "sim-tdx", func(f *fake) { f.program("qemu-system-x86_64", "exit 127") }, Lack{"program", "does not run", "again"}},

		{intel, "kvm", func(f *fake) { f.Arch = "arm64" }, Lack{"cpu", "arm64", "x86-64"}},
		{intel, "kvm", func(f *fake) { f.remove("/dev/kvm"); f.set(1, 2, 0) }, Lack{"cpu", "no VT-x", "machine"}},
		{intel, "kvm", func(f *fake) { f.remove("/dev/kvm"); f.beVirtual() }, Lack{"cpu", "without nested", "nested"}},
		{intel, "kvm", func(f *fake) { f.remove("/dev/kvm"); f.flags("") }, Lack{"bios", "VT-x is turned off", "BIOS"}},
		{intel, "kvm", func(f *fake) { f.remove("/dev/kvm") }, Lack{"kernel", "not loaded", "modprobe kvm_intel"}},
		{intel, "kvm", func(f *fake) { f.Seen = "tcg" }, Lack{"kvm", "did not boot", "--accel kvm"}},
		{intel, "vsock", func(f *fake) { f.remove("/dev/vhost") }, Lack{"kernel", "virtio-serial", "modprobe vhost_vsock"}},
		{intel, "vsock", func(f *fake) { f.denied = "/dev/vhost-vsock" }, Lack{"permissions", "vhost-vsock", "usermod"}},
		{intel, "vsock", func(f *fake) { f.t.Setenv("CLOISTER_VSOCK", "") }, Lack{"setting", "not asked for", "CLOISTER_VSOCK=on"}},
		{intel, "firecracker", func(f *fake) { f.Seen = "tcg" }, Lack{"kvm", "needs KVM", "kvm"}},
		{intel, "firecracker", func(f *fake) { f.uninstall("firecracker") }, Lack{"program", "was not found", "releases"}},
		{intel, "firecracker", func(f *fake) { f.program("firecracker", "echo Firecracker v1.9.0") }, Lack{"program", "1.9, and 1.10", "releases"}},
		{intel, "jailer", func(f *fake) { f.Root = false }, Lack{"permissions", "only root", "root"}},
		{intel, "jailer", nil, Lack{"program", "no jailer", "beside"}},
	} {
		t.Run(fmt.Sprint(i, test.capability, " ", test.want.Piece), func(t *testing.T) {
			f := newFake(t, test.vendor)
			if test.spoil != nil {
				if err := f.Require(test.capability); err != nil && test.capability != "jailer" {
					t.Fatalf("before anything was spoiled: %v", err)
				}
				test.spoil(f)
			}
			lacks, note := f.Examine(test.capability)
			if want := test.want; len(lacks) != 1 || note != "" || lacks[0].Piece != want.Piece ||
				!strings.Contains(lacks[0].Problem, want.Problem) || !strings.Contains(lacks[0].Cure, want.Cure) {
				t.Fatalf("got %q, want %q", lacks, want)
			}
			if text := fmt.Sprint(f.Require(test.capability)); !strings.Contains(text, lacks[0].Problem) || !strings.Contains(text, lacks[0].Cure) {
				t.Errorf("a run is given other advice: %s", text)
			}
		})
	}
}

func TestAllLacksAreNamedAtOnce(t *testing.T) {
	f := newFake(t, intel)
	f.off()
	f.remove(qgs)
	f.uninstall("qemu-system-x86_64")
	f.denied = "/dev/kvm"
	if lacks, _ := f.Examine("tdx"); len(lacks) != 4 {
		t.Errorf("got %q", lacks)
	}
}

func TestTheKeysAreCounted(t *testing.T) {
	f := newFake(t, intel)
	f.put("/sys/fs/cgroup/misc.capacity", "tdx 32")
	f.put("/sys/fs/cgroup/misc.current", "tdx 5")
	if _, note := f.Examine("tdx"); !strings.HasSuffix(note, "27 of 32 are free") {
		t.Errorf("got %q", note)
	}
}

func TestAMachineThatWorksIsNotRefused(t *testing.T) {
	f := newFake(t, intel)
	f.put("/proc/sys/kernel/osrelease", "5.14.0-el9") // with TDX ported back
	f.flags("vmx sgx")
	f.set(1, 0, 0xfffff)
	f.beVirtual()
	f.Seen = "tcg"
	if err := f.Require("tdx"); err != nil {
		t.Error(err)
	}
}

func TestClouds(t *testing.T) {
	for file, test := range map[string][2]string{
		"sys_vendor":        {"Amazon EC2", "Amazon EC2"},
		"product_name":      {"Google Compute Engine", "Google Compute Engine"},
		"chassis_asset_tag": {"7783-7084-3265-9085-8269-3286-77", "Microsoft Azure"},
		"bios_version":      {"1.16.2-debian", ""},
	} {
		f := newFake(t, amd)
		f.put("/sys/class/dmi/id/"+file, test[0])
		if virtual, cloud := f.Virtual(); virtual || cloud != "" {
			t.Errorf("%s on bare metal: got %v, %q", test[0], virtual, cloud)
		}
		f.beVirtual()
		if virtual, cloud := f.Virtual(); !virtual || cloud != test[1] {
			t.Errorf("%s: got %v, %q", test[0], virtual, cloud)
		}
	}
}

func TestLayersOfConfinement(t *testing.T) {
	for want, layers := range map[string]jail.Layers{
		"[]":                             {Landlock: 1, Cgroup: "/sys/fs/cgroup"},
		"[unprivileged]":                 {Root: true, Landlock: 1, Cgroup: "/sys/fs/cgroup"},
		"[landlock cgroup]":              {},
		"[unprivileged landlock cgroup]": {Off: true, Landlock: 1, Cgroup: "/sys/fs/cgroup"},
	} {
		f := newFake(t, amd)
		f.layers = layers
		var missing []string
		for _, name := range []string{unprivileged, landlock, cgroup} {
			if f.Require(name) != nil {
				missing = append(missing, name)
			}
		}
		if fmt.Sprint(missing) != want {
			t.Errorf("with %+v, %v are missing, want %s", layers, missing, want)
		}
	}
}
