package attest

import (
	"crypto"
	"fmt"
	"slices"
	"strings"
)

// Platform names a kind of evidence.
type Platform string

// The platforms. The simulated ones use the hardware formats under a test root.
const (
	SNP    Platform = "snp"
	TDX    Platform = "tdx"
	TPM    Platform = "tpm"
	SimSNP Platform = "sim-snp"
	SimTDX Platform = "sim-tdx"
)

// DefaultSimulation is the platform of a run that asks for simulation and names none.
const DefaultSimulation = SimSNP

// A platformEntry is all that this package knows of a platform.
type platformEntry struct {
	name  Platform
	title string
	// formats are those of its evidence's parts. A root vouches for the first, and the first for the others.
	formats []*format
	// vouchedKey is set if there are several parts. It returns the key that the first
	// part binds and that must sign the others, or nil if it binds none.
	vouchedKey func(first part, with *companions) crypto.PublicKey

	confidential    bool
	policyNamesRoot bool
	// simulates is set if software signs the evidence, in the formats of that platform.
	simulates Platform
}

var platforms = []platformEntry{
	{name: SNP, title: "AMD SEV-SNP report", formats: []*format{snpFormat}, confidential: true},
	{name: TDX, title: "Intel TDX quote", formats: []*format{tdxFormat}, confidential: true},
	{name: TPM, title: "TPM 2.0 quote", formats: []*format{tpmFormat}, policyNamesRoot: true},
	{name: SimSNP, title: "SIMULATED SEV-SNP report", formats: []*format{snpFormat}, simulates: SNP},
	{name: SimTDX, title: "SIMULATED TDX quote", formats: []*format{tdxFormat}, simulates: TDX},
}

// findPlatform returns the zero entry if none matches.
func findPlatform(match func(platformEntry) bool) platformEntry {
	if i := slices.IndexFunc(platforms, match); i >= 0 {
		return platforms[i]
	}
	return platformEntry{}
}

func (p Platform) entry() platformEntry {
	return findPlatform(func(e platformEntry) bool { return e.name == p })
}

// A PlatformList is some platforms, in the order of Platforms.
type PlatformList []Platform

// Platforms lists them all.
func Platforms() (all PlatformList) {
	for _, e := range platforms {
		all = append(all, e.name)
	}
	return all
}

// Confidential returns those of l that hide a guest's memory from its host.
func (l PlatformList) Confidential() PlatformList {
	return slices.DeleteFunc(slices.Clone(l), func(p Platform) bool { return !p.Confidential() })
}

// Plain returns the others.
func (l PlatformList) Plain() PlatformList {
	return slices.DeleteFunc(slices.Clone(l), Platform.Confidential)
}

// Names returns l as strings.
func (l PlatformList) Names() (names []string) {
	for _, p := range l {
		names = append(names, string(p))
	}
	return names
}

// String reads "a, b or c".
func (l PlatformList) String() string {
	names := l.Names()
	if last := len(names) - 1; last > 0 {
		return strings.Join(names[:last], ", ") + " or " + names[last]
	}
	return strings.Join(names, "")
}

// Check returns an error that lists the platforms, unless p is one.
func (p Platform) Check() error {
	if all := Platforms(); !slices.Contains(all, p) {
		return fmt.Errorf("there is no platform %q: choose %s", p, all)
	}
	return nil
}

// Title names p's evidence for a person.
func (p Platform) Title() string { return p.entry().title }

// Simulated reports whether p's evidence is signed by software, not hardware.
func (p Platform) Simulated() bool { return p.entry().simulates != "" }

// Confidential reports whether p hides a guest's memory from its host.
func (p Platform) Confidential() bool { return p.entry().confidential }

// PolicyNamesRoot reports whether p has no vendor's root or service, as a TPM has none. A policy
// must then name the root, and the evidence carries all else that its checks need.
func (p Platform) PolicyNamesRoot() bool { return p.entry().policyNamesRoot }

// Hardware returns the platform that p simulates, or else p.
func (p Platform) Hardware() Platform {
	if p.Simulated() {
		return p.entry().simulates
	}
	return p
}

// Simulation returns the platform that simulates p, or else p.
func (p Platform) Simulation() Platform {
	if e := findPlatform(func(e platformEntry) bool { return e.simulates == p }); p != "" && e.name != "" {
		return e.name
	}
	return p
}
