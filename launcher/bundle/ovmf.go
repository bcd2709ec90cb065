package bundle

import (
	"encoding/hex"
	"fmt"
	"os"

	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/launcher/bundle/internal/debian"
)

// An ovmf is one build of the firmware. Nothing inside a build says whether it
// enforces the kernel's hashes or how it writes the command line, so each is
// known by its SHA-256, and what is said of it here was seen by booting it.
type ovmf struct {
	firmwareRecord
	// Pages is measure.Digests.FirmwarePages.
	Pages string
	// PCR0 is what the build leaves in the SHA-384 bank of a TPM.
	PCR0 string
}

// A firmwareRecord is what a lock file shows of a build.
type firmwareRecord struct {
	Package         debian.Package `json:"package"`
	Member          string         `json:"member"`
	File            debian.Blob    `json:"file"`
	InitrdWordFirst bool           `json:"initrd_word_first"`
}

const ovmfSize = 4 << 20

var (
	// amdSEV is edk2's AmdSevX64, the only kind that checks the kernel's hashes.
	amdSEV = ovmf{
		firmwareRecord: firmwareRecord{
			Package: debian.Package{
				Name: "ovmf-amdsev", Version: "2026.08+ds-2", Suite: "forky", Path: "pool/main/e/edk2/ovmf-amdsev_2026.08+ds-2_all.deb",
				Blob: debian.Blob{Size: 716868, SHA256: "92c9b6d15e4eeb371938c3f99080c1a8fc057dfd6bc0509d37f8b615e9edebfb"},
			},
			Member:          "usr/share/ovmf/OVMF.amdsev.fd",
			File:            debian.Blob{Size: ovmfSize, SHA256: "3e4fd0b3fe3b2dbe481c3d9e99418a034174f26cbe1f55aa212b0f18c12d2d6f"},
			InitrdWordFirst: true,
		},
		Pages: "9d0dd8be18c86e3fe3bf0038ed75ebf5340bee69fd2632c8ff9409964575960ae1f7e84be387d2e3467bc3508d1e4806",
	}

	// stableOVMF is edk2's OvmfPkgX64, which measures into TDX's registers or a TPM.
	stableOVMF = ovmf{
		firmwareRecord: firmwareRecord{
			Package: debian.Package{
				Name: "ovmf", Version: "2025.02-8+deb13u1", Suite: "trixie", Path: "pool/main/e/edk2/ovmf_2025.02-8+deb13u1_all.deb",
				Blob: debian.Blob{Size: 5779964, SHA256: "78e0d54df11fc77406cb7a0bc9a39e5bca6d1cbe06556b91d9a73491c52decdf"},
			},
			Member: "usr/share/ovmf/OVMF.fd",
			File:   debian.Blob{Size: ovmfSize, SHA256: "14954040cc754ade0c625ac3470ea46d4c14318b5b1396de4ef77090203d76db"},
		},
		Pages: "52de7f3ba560307ec6c22a5cb001524d5e560467b5d618c715cfe3c6f1addcadb91563693fbfa433ae18c2412d739a95",
		PCR0:  "5f6f9472e953d7f49e3ce38e89976e7e5d96fdba53d2b3392870a57f85ace3d2e4574c45b3795fb1810ac689a4f08818",
	}
)

// An unfit build is one that a user could well mistake for the right one.
type unfit struct {
	name, platform, flaw string
	initrdWordFirst      bool
}

// unfitBuilds is by SHA-256.
var unfitBuilds = map[string]unfit{
	"6a3e8f438ad7269f5dfd884647587b88391fb23965bb3aa7902b519438dba129": {
		"OVMF.fd of ovmf-generic 2026.08+ds-2", "snp",
		"has a kernel-hashes section and does not enforce it: a host could boot any kernel under the same measurement", true,
	},
	"a265075b4147a096109e501e76196df1ec8a18659c26f7401492c597ec88f312": {
		"OVMF.inteltdx.ms.fd of ovmf-inteltdx 2026.08+ds-2", "tdx",
		"has Secure Boot on, and refuses Debian's kernel when that is booted directly", true,
	},
}

func (o ovmf) String() string {
	return fmt.Sprintf("%s of Debian's %s %s", o.Member, o.Package.Name, o.Package.Version)
}

func (o ovmf) describe(boot *measure.Boot) {
	if boot.InitrdWordFirst = o.InitrdWordFirst; o.PCR0 != "" {
		boot.PCR0, _ = hex.DecodeString(o.PCR0) // a prediction checks its length
	}
}

func (r recipe) firmwareRecords() map[string]firmwareRecord {
	records := make(map[string]firmwareRecord)
	for platform, o := range r.PlatformFirmware {
		records[platform] = o.firmwareRecord
	}
	return records
}

// sumFirmware hashes a file that a user has named.
func sumFirmware(path string) (debian.Blob, error) {
	const limit = 64 << 20
	info, err := os.Stat(path)
	if err != nil {
		return debian.Blob{}, fmt.Errorf("firmware: %w", err)
	}
	if !info.Mode().IsRegular() || info.Size() > limit {
		return debian.Blob{}, fmt.Errorf("firmware %s: not a regular file of at most %d MiB", path, limit>>20)
	}
	return debian.SumFile(path)
}

// Recognize looks up boot.Firmware by its hash. If Cloister knows the build, it
// sets the fields of boot that depend on it and reports true. It is an error if
// the build is known to be unfit for the platform.
func Recognize(platform string, boot *measure.Boot) (known bool, err error) {
	return trixie.recognize(platform, boot)
}

func (r recipe) recognize(platform string, boot *measure.Boot) (known bool, err error) {
	sum, err := sumFirmware(boot.Firmware)
	if err != nil {
		return false, err
	}
	if u, ok := unfitBuilds[sum.SHA256]; ok {
		if boot.InitrdWordFirst = u.initrdWordFirst; u.platform == platform {
			err = &UnfitError{fmt.Sprintf("firmware %s is %s, which %s", boot.Firmware, u.name, u.flaw)}
		}
		return true, err
	}
	for _, o := range r.PlatformFirmware {
		if o.File == sum {
			o.describe(boot)
			return true, nil
		}
	}
	return false, nil
}

// An UnfitError names a build of the firmware, and what is wrong with it.
type UnfitError struct{ text string }

func (e *UnfitError) Error() string { return e.text }
