// Package policies decides whether authentic evidence is acceptable.
//
// Package attest says whether evidence is what it claims to be. A [Policy] says
// which platforms, measurements and firmware versions will do, and which jobs
// may run on them; [Policy.Appraise] turns both into a [Verdict]. Whatever a
// policy does not allow is refused. docs/policies.md describes the format.
package policies

import (
	"crypto/sha256"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/attest/sim"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/terms"
)

// A Policy is what a relying party requires. It never changes once made, and is
// safe for concurrent use. The zero value refuses everything.
type Policy struct {
	// id is what Verdict.Policy shows.
	id       string
	origin   origin
	expires  time.Time
	machines map[attest.Platform]*machine
	simRoots []*x509.Certificate
	// terms is nil if any manifest will do.
	terms   *terms.Terms
	cases   []testCase
	release releaseTerms
}

const baselineID = "baseline"

// platforms is in the order in which they are shown.
var platforms = []attest.Platform{attest.SNP, attest.TDX, attest.TPM, attest.SimSNP, attest.SimTDX}

// Load reads the policy in a file.
func Load(path string) (*Policy, error) {
	data, err := readAtMost(path, document.MaxSize+1)
	if err != nil {
		return nil, fmt.Errorf("read policy: %w", err)
	}
	return Parse(path, data)
}

// Parse reads a policy. Its error lists every fault, one a line, each starting
// with name and the line number. It reads no other file.
func Parse(name string, data []byte) (*Policy, error) {
	doc, root, err := document.Read(name, data)
	if err != nil {
		return nil, err
	}
	if !root.IsMap() {
		return nil, fmt.Errorf(`%s: is not a policy, which starts with "version: 1"`, name)
	}
	f := root.Fields("version", "description", "expires", "platforms", "simulator_roots", "manifest", "release", "tests")
	version := f.Need("version", `start the file with "version: 1"`)
	if text, ok := version.Text(); ok && text != "1" {
		// Another version's keys would only give misleading faults.
		return nil, errors.New(version.Describe("this program reads version 1, not " + document.Quote(text) + "; correct the line or upgrade Cloister"))
	}
	if v := f.Get("description"); !v.IsBlank() {
		v.Text() // for people only, but it must be text
	}
	p := &Policy{
		id:       fmt.Sprintf("sha256:%x", sha256.Sum256(data)),
		origin:   origin{Text: slices.Clone(data)},
		expires:  f.Get("expires").Time(),
		machines: readMachines(f.Need("platforms", "name at least one, such as snp or tdx")),
		simRoots: readRoots(f.Get("simulator_roots")),
	}
	if v := f.Need("manifest", `give conditions on the job, or write "manifest: any"`); v.Present() && !v.Is("any") {
		p.terms = terms.Read(v)
	}
	p.release = readRelease(f.Get("release"))
	p.cases = readCases(f.Get("tests"))
	if err := doc.Err(); err != nil {
		return nil, err
	}
	return p, nil
}

// Baseline is the policy of a reviewer who has none. It accepts any measurement
// and any firmware that the vendor still vouches for, but not a guest that its
// host can debug or migrate. It allows simulated evidence only if asked to.
func Baseline(allowSimulated bool) *Policy {
	p := &Policy{id: baselineID, origin: origin{Baseline: &baseline{allowSimulated}}, machines: map[attest.Platform]*machine{}}
	for _, platform := range platforms {
		if allowSimulated || !platform.Simulated() {
			m := newMachine()
			m.anyMeasurement, m.anyProduct = true, true
			m.vmpls = []uint32{0, 1, 2, 3}
			m.allowed = []string{allowServiceTD}
			p.machines[platform] = m
		}
	}
	return p
}

// Pin returns the policy of a simulated run that names none: any job, on one
// platform with one measurement, at the simulator's current firmware. Hardware
// needs a written policy, since only its user can say what firmware will do.
func Pin(platform attest.Platform, m measure.Measurement) (*Policy, error) {
	pinned := newMachine()
	switch platform {
	case attest.SimSNP:
		tcb := sim.SNPTCB()
		pinned.floors = map[string]*floor{sim.SNPProduct: {tcb, tcb, tcb}}
		pinned.products = []string{sim.SNPProduct}
	case attest.SimTDX:
		pinned.products, pinned.minEvaluation = []string{sim.TDXProduct}, sim.TDXEvaluationNumber
	default:
		return nil, fmt.Errorf(`platform %q needs a policy; "cloister policy init" writes one`, platform)
	}
	registers := append([][]byte{m.Digest}, m.RTMRs...)
	names := registerNames(platform)
	if len(registers) != len(names) || slices.ContainsFunc(registers, func(r []byte) bool { return len(r) != measurementSize }) {
		return nil, fmt.Errorf("a measurement for %s is %v, of %d bytes each", platform, names, measurementSize)
	}
	var want measurement
	for i, name := range names {
		want = append(want, register{name, slices.Clone(registers[i])})
	}
	pinned.measurements = []measurement{want}
	return &Policy{id: "pinned", origin: pinOrigin(platform, m, nil), machines: map[attest.Platform]*machine{platform: pinned}}, nil
}

// Verifier returns a new verifier that trusts the roots that p names, and this
// installation's simulator roots (see [sim.Roots]). The caller may then set its
// Source and Now. Appraise must be given only results of such a verifier.
func (p *Policy) Verifier(localSimRoots []*x509.Certificate) *attest.Verifier {
	v := &attest.Verifier{SimRoots: slices.Concat(localSimRoots, p.simRoots)}
	if m := p.machines[attest.TPM]; m != nil {
		v.TPMRoots = slices.Clone(m.roots)
	}
	if m := p.machines[attest.TDX]; m != nil {
		v.TCBUpdate = m.tcbUpdate
	}
	return v
}

// Platforms lists the platforms that p allows.
func (p *Policy) Platforms() []attest.Platform {
	return slices.DeleteFunc(slices.Clone(platforms), func(platform attest.Platform) bool { return p.machines[platform] == nil })
}

// Restricts reports whether p has conditions on the manifest. A nil p has none.
func (p *Policy) Restricts() bool { return p != nil && p.terms != nil }

// PinsInput reports whether p lists the digests that the input of that name may have.
func (p *Policy) PinsInput(name string) bool { return p.Restricts() && p.terms.PinsInput(name) }
