package measure

import (
	"cmp"
	"fmt"

	"github.com/cloister/cloister/attest"
)

// Coverage says which fields of a Boot, besides its files and command line, change a platform's measurement.
type Coverage struct {
	// CPUs stands for CPUs, CPUType and GuestFeatures.
	CPUs bool
	// EFI stands for InitrdWordFirst and PatchedForMemory. The firmware then measures
	// the kernel as it loads it. Otherwise the firmware must check the kernel's hashes.
	EFI bool
	// PageOrder stands for TwoPass.
	PageOrder bool
}

var platforms = map[attest.Platform]struct {
	predict func(Boot) (Measurement, error)
	covers  Coverage
}{
	attest.SNP:    {SNP, Coverage{CPUs: true}},
	attest.TDX:    {TDX, Coverage{EFI: true, PageOrder: true}},
	attest.TPM:    {TPM, Coverage{EFI: true}},
	attest.SimSNP: {SimulatedSNP, Coverage{CPUs: true}},
	attest.SimTDX: {SimulatedTDX, Coverage{EFI: true}},
}

// Covers says what a platform measures.
func Covers(platform attest.Platform) Coverage { return platforms[platform].covers }

// For predicts for the platform of that name.
func For(name string, b Boot) (Measurement, error) {
	platform := attest.Platform(name)
	if entry, ok := platforms[platform]; ok {
		return entry.predict(b)
	}
	return Measurement{}, cmp.Or(platform.Check(), fmt.Errorf("no measurement can be predicted for %s", platform))
}
