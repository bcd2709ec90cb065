package bundle

import (
	"fmt"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/bundle/internal/debian"
	"github.com/cloister/cloister/launcher/bundle/internal/rootfs"
	"github.com/cloister/cloister/launcher/bundle/internal/slim"
)

// cmdline returns the kernel's command line. It is measured, so the platform
// that it names is one that the host cannot change.
func cmdline(platform string) string {
	line := "console=null quiet panic=-1 reboot=t cloister.platform=" + platform
	if !attest.Platform(platform).Confidential() {
		// Such a guest is often emulated. The kernel then spends a tenth of its boot
		// on self-tests of ciphers and on security modules that get no policy, and
		// on a busy host its test of the timer can fail.
		line += " cryptomgr.notests lsm=lockdown,landlock,yama audit=0 noreplace-smp no_timer_check"
		// ChaCha20 is then three times as fast as AES-GCM, and twice as fast again
		// without AVX2. This variable reaches only the agent, whose ciphers it steers.
		line += " GODEBUG=cpu.pclmulqdq=off,cpu.avx2=off"
	}
	return line
}

// A recipe says what goes into a bundle. Any change to it gives the bundle a new
// place in the cache, and lock files of the old recipe are refused.
type recipe struct {
	// Revision must go up with any change of code that changes a bundle's bytes,
	// the conversion in package image included.
	Revision int
	Suites   []string

	FirmwarePackage, FirmwareFile string
	// PlatformFirmware has the one build accepted for each platform that is not simulated.
	PlatformFirmware  map[string]ovmf
	KernelMetapackage string
	// Modules has the groups that the agent loads by name. Within one they are
	// loaded in this order, each after what it depends on.
	Modules map[string][]string
	// SlimKernel, if set, identifies the build that replaces Debian's kernel.
	SlimKernel string

	ImagePackages []string
	// Without lists dependencies that only maintainer scripts use.
	Without []string
	Config  wire.ImageConfig
}

var trixie = recipe{
	Revision: 2,
	Suites:   []string{"trixie", "trixie-security"},

	FirmwarePackage:   "seabios",
	FirmwareFile:      "usr/share/seabios/bios.bin",
	PlatformFirmware:  map[string]ovmf{"snp": amdSEV, "tdx": stableOVMF, "tpm": stableOVMF},
	KernelMetapackage: "linux-image-cloud-amd64",
	// Drivers ask for hashes and ciphers by algorithm, so no module declares
	// those. They are left out while the kernel has them built in.
	Modules: map[string][]string{
		"root":  {"crc32c_generic", "sha256_generic", "virtio_blk", "dm-verity", "erofs", "overlay"},
		"nbd":   {"nbd"},
		"mmio":  {"virtio_mmio"},
		"vsock": {"vmw_vsock_virtio_transport"},
		"snp":   {"crypto_null", "ghash-generic", "gcm", "sev-guest"},
		"tdx":   {"tdx-guest"},
	},

	ImagePackages: []string{
		"base-files", "bash", "busybox", "ca-certificates", "coreutils", "dash", "diffutils", "findutils", "grep",
		"gzip", "libc-bin", "mawk", "ncurses-base", "python3", "python3-pip", "python3-venv", "sed", "tar",
	},
	Without: []string{"debconf", "debianutils", "dpkg"},
	Config: wire.ImageConfig{
		Env: []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:" + rootfs.Home + "/.local/bin", "LANG=C.UTF-8"},
		Cmd: []string{"sh"},
		UID: rootfs.UID,
		GID: rootfs.UID,
	},
}

func (r recipe) id() string { return shortHash(fmt.Appendf(nil, "%#v", r)) }

// shortHash names things in the cache. No check rests on it.
func shortHash(data []byte) string { return debian.Sum(data).SHA256[:24] }

// choose picks the packages that r calls for.
func (r recipe) choose(x *debian.Index) (s selection, err error) {
	if s.Firmware, err = x.Lookup(r.FirmwarePackage); err != nil {
		return s, err
	}
	if r.SlimKernel != "" {
		s.Kernel, s.Toolchain, err = slim.Choose(x)
	} else {
		s.Kernel, err = x.Target(r.KernelMetapackage)
	}
	if err != nil {
		return s, err
	}
	s.Image, err = x.Resolve(r.ImagePackages, r.Without)
	return s, err
}
