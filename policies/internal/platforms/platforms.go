// Package platforms reads, judges and drafts what a policy requires of each platform.
//
// To add one, write its format in a file of its own and list it in table. A format
// is made of fields, and may take those of another: one that pairs a hardware report
// with a vTPM quote joins the two lists.
package platforms

import (
	"crypto/x509"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
)

// table is in the order in which platforms are shown.
var table = []entry{{attest.SNP, snpFormat}, {attest.TDX, tdxFormat}, {attest.TPM, tpmFormat}, {attest.SimSNP, snpFormat}, {attest.SimTDX, tdxFormat}}

type entry struct {
	platform attest.Platform
	*format
}

// A format is a kind of evidence. A platform shares it with its simulation.
type format struct {
	name string
	// parts are the JSON keys of the parts of attest.Claims that this evidence fills.
	parts []string
	// has reports whether c has those parts. No field judges claims that lack them.
	has            func(c attest.Claims) bool
	verifierChecks []verifierCheck
	// judgeBinding checks that the guest was launched for the manifest with that digest.
	judgeBinding func(r Recorder, c attest.Claims, digest []byte)
	// exactNonce says that report data is as long as the nonce, and not padded with zeros.
	exactNonce bool
	// caveat is a note for every verdict.
	caveat string
	// requirements returns the defaults of the keys that a policy may leave out.
	requirements func(*Section) requirements
}

// requirements hold what one policy says of one format.
type requirements interface {
	// fields are in the order of a verdict's checks, and of a draft's keys.
	fields() []field
	// samples returns blank claims that together reach every check, for a preview.
	samples() []attest.Claims
	// predict returns the claims that a guest bundle alone determines, for a draft.
	predict(measure.Measurement) attest.Claims
	// pin requires one measurement, in place of a written policy.
	pin(m measure.Measurement, root *x509.Certificate) error
}

// A Recorder gathers the checks and notes of a verdict. reason says in a few words what c's failure means.
type Recorder interface {
	Add(c attest.Check, reason string)
	Note(text string)
}

// find returns the platform's entry. An unknown platform has no requirements.
func find(platform attest.Platform) entry {
	if i := slices.IndexFunc(table, func(e entry) bool { return e.platform == platform }); i >= 0 {
		return table[i]
	}
	return entry{platform, &format{judgeBinding: judgeHostData}}
}

// All lists the platforms.
func All() (all []attest.Platform) {
	for _, e := range table {
		all = append(all, e.platform)
	}
	return all
}

// Confidential lists the platforms that hide a guest from its host.
func Confidential() []attest.Platform {
	return slices.DeleteFunc(All(), func(p attest.Platform) bool { return !p.Confidential() })
}

// Join writes names with a separator between them.
func Join[T ~string](names []T, separator string) string {
	return strings.Join(texts(names), separator)
}

func texts[T ~string](values []T) []string {
	all := make([]string, len(values))
	for i, v := range values {
		all[i] = string(v)
	}
	return all
}

// Sections hold what a policy says under "platforms".
type Sections map[attest.Platform]*Section

// Key is a policy's "platforms" key.
var Key = mapping.Key{
	Name: "platforms", Advice: "name at least one, such as " + Join(Confidential(), " or "), Schema: keys.Schema().NotEmpty(),
	About: "The machines that may run the job. Only " + Join(Confidential(), " and ") + " hide it from the host",
}

var keys = func() (all mapping.Keys) {
	for _, e := range table {
		all = append(all, mapping.Key{Name: string(e.platform), Schema: document.Named(e.name, e.section().keys().Schema())})
	}
	return all
}()

// Read reads the value of Key.
func Read(v document.Value) Sections {
	sections, f := Sections{}, keys.Read(v)
	for _, e := range table {
		if value := f.Get(string(e.platform)); value.Present() {
			sections[e.platform] = e.section()
			sections[e.platform].keys().Read(value)
		}
	}
	if v.IsEmptyMap() {
		v.Faultf("is empty, which would refuse everything; %s", Key.Advice)
	}
	return sections
}

// Baseline returns the sections of policies.Baseline.
func Baseline(allowSimulated bool) Sections {
	sections := Sections{}
	for _, e := range table {
		if allowSimulated || !e.platform.Simulated() {
			sections[e.platform] = e.section()
			for _, f := range sections[e.platform].fields {
				if f.baseline != nil {
					f.baseline()
				}
			}
		}
	}
	return sections
}

// Pin returns the sections of policies.Pin.
func Pin(platform attest.Platform, m measure.Measurement, root *x509.Certificate) (Sections, error) {
	if !slices.Contains(All(), platform) || platform.Confidential() {
		return nil, fmt.Errorf(`platform %q needs a policy; "cloister policy init" writes one`, platform)
	}
	s := find(platform).section()
	return Sections{platform: s}, s.requirements.pin(m, root)
}

// CheckNames lists the checks that a policy's section can make, and then the verifier's.
func CheckNames() (policy, verifier []string) {
	for _, e := range table {
		for _, f := range e.section().fields {
			if f.check != "" && !slices.Contains(policy, f.check) {
				policy = append(policy, f.check)
			}
		}
	}
	return policy, slices.Sorted(maps.Keys(verifierChecks))
}
