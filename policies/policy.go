// Package policies decides whether authentic evidence is acceptable.
//
// Package attest says whether evidence is what it claims to be. A [Policy] says
// which platforms, measurements and firmware versions will do, and which jobs
// may run on them. Start with [Load], verify evidence with [Policy.Verifier], and
// pass the result to [Policy.Appraise] for a [Verdict]. Whatever a policy does not
// allow is refused. docs/reference/policies.md describes the format.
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
	"github.com/cloister/cloister/attest/shared/smallfile"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/conditions"
	"github.com/cloister/cloister/policies/internal/mapping"
	"github.com/cloister/cloister/policies/internal/platforms"
)

// A Policy is what a relying party requires. It never changes once made, and is
// safe for concurrent use. The zero value refuses everything.
type Policy struct {
	// id is what Verdict.Policy shows.
	id        string
	origin    origin
	expires   time.Time
	platforms platforms.Sections
	simRoots  []*x509.Certificate
	// conditions is nil if any manifest will do.
	conditions *conditions.Conditions
	release    release
	cases      []testCase
}

const baselineID = "baseline"

var (
	dateSchema                      = document.Matching(`^[0-9]{4}[-/][0-9]{2}[-/][0-9]{2}`)
	conditionsSchema, testJobSchema = conditions.Schemas()
)

var policyKeys = mapping.Keys{
	{Name: "version", Schema: document.VersionSchema, Advice: `start the file with "version: 1"`},
	{Name: "description", Schema: document.TextSchema, About: "Text for people"},
	{Name: "expires", Schema: dateSchema, About: "The date (00:00 UTC) or time from which everything is refused"},
	platforms.Key,
	{Name: "simulator_roots", Schema: platforms.RootsSchema(), About: "The PEM roots of another installation's simulator"},
	{
		Name: "manifest", Schema: mapping.OrAny(conditionsSchema), Advice: `give conditions on the job, or write "manifest: any"`,
		About: "Conditions on the job. Whatever they do not allow must be absent or at its default",
	},
	{Name: "release", Schema: new(release).keys().Schema(), About: "Terms that a key broker applies to a secret under this policy"},
	{Name: "tests", Schema: document.List(testSchema()), About: `Cases for "cloister policy test"`},
}

// Schema returns a JSON Schema of the policy's format, for editors and linters. It
// knows the keys and the forms of their values. Only [Parse] finds every fault.
func Schema() []byte { return policyKeys.Schema().File("A Cloister policy") }

// Load reads the policy in a file.
func Load(path string) (*Policy, error) {
	data, err := smallfile.Read(path, document.MaxSize)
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
	f := policyKeys.Read(root)
	version := f.Get("version")
	if text, ok := version.Text(); ok && text != "1" {
		// Another version's keys would only give misleading faults.
		return nil, errors.New(version.Describe("this program reads version 1, not " + document.Quote(text) + "; correct the line or upgrade Cloister"))
	}
	if v := f.Get("description"); !v.IsBlank() {
		v.Text() // for people only, but it must be text
	}
	p := &Policy{
		id:        fmt.Sprintf("sha256:%x", sha256.Sum256(data)),
		origin:    origin{Text: slices.Clone(data)},
		expires:   f.Get("expires").Time(),
		platforms: platforms.Read(f.Get("platforms")),
		simRoots:  platforms.ReadRoots(f.Get("simulator_roots")),
	}
	if v := f.Get("manifest"); v.Present() && !v.Is("any") {
		p.conditions = conditions.Read(v)
	}
	p.release.keys().Read(f.Get("release"))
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
	return &Policy{id: baselineID, origin: origin{Baseline: &baseline{allowSimulated}}, platforms: platforms.Baseline(allowSimulated)}
}

// Pin returns the policy of a run that names none: any job, on one platform with one
// measurement, at the simulator's current firmware. root is nil unless the platform has no
// vendor to certify its keys. Confidential hardware needs a written policy, since only
// its user can say what firmware will do.
func Pin(platform attest.Platform, m measure.Measurement, root *x509.Certificate) (*Policy, error) {
	sections, err := platforms.Pin(platform, m, root)
	if err != nil {
		return nil, err
	}
	return &Policy{id: "pinned", origin: pinOrigin(platform, m, root), platforms: sections}, nil
}

// Verifier returns a new verifier that trusts the roots that p names, and this
// installation's simulator roots (sim.Roots returns them). The caller may then set its
// Source and Now. Appraise must be given only results of such a verifier.
func (p *Policy) Verifier(localSimRoots []*x509.Certificate) *attest.Verifier {
	v := &attest.Verifier{SimRoots: slices.Concat(localSimRoots, p.simRoots)}
	for _, platform := range p.Platforms() {
		p.platforms[platform].Configure(v)
	}
	return v
}

// Platforms lists the platforms that p allows.
func (p *Policy) Platforms() []attest.Platform {
	return slices.DeleteFunc(platforms.All(), func(platform attest.Platform) bool { return p.platforms[platform] == nil })
}

// CheckStockKernel returns a *Refusal if Debian's kernel needs a waiver on the
// platform, and p does not give it. That kernel runs the host's ACPI code with
// all of the guest's memory in reach. A measurement does not say which kernel it
// is of, so whoever chooses the kernel must call this.
func (p *Policy) CheckStockKernel(platform attest.Platform) error {
	a := &appraisal{Verdict: Verdict{Accepted: true}}
	if section := p.platforms[platform]; section != nil && platform.Confidential() {
		section.JudgeKernel(a, true)
	}
	return a.Err()
}
