package platforms

import (
	"cmp"
	"crypto/x509"
	"fmt"
	"slices"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/policies/internal/mapping"
)

// A Section is what a policy requires of one platform.
type Section struct {
	entry
	requirements requirements
	fields       []field
	measurements measurements
	// allowed holds the words under "allow".
	allowed []string
}

// A field is one key of a section, one check, or both. Whatever it has no use for is left unset.
type field struct {
	mapping.Key
	// check names the checks that judge and judgeKernel add.
	check string
	judge func(namedRecorder, attest.Claims)
	// judgeKernel needs no evidence. stock says that the guest would boot Debian's kernel.
	judgeKernel func(r namedRecorder, stock bool)
	// waiver is the word of "allow" that lifts the check.
	waiver waiver
	// draft returns lines of YAML, each after a newline, for claims that were seen or predicted.
	draft func(Draft, attest.Claims) string
	// warn adds the ways in which the value is weaker than its author may think.
	warn func(*warnings)
	// baseline sets the value for a reviewer who has no policy.
	baseline func()
	// configure passes the value to the verifier.
	configure func(*attest.Verifier)
}

// A namedRecorder gives each check its field's name.
type namedRecorder struct {
	Recorder
	name string
}

func (r namedRecorder) Add(c attest.Check, reason string) {
	c.Name = r.name
	r.Recorder.Add(c, reason)
}

func (e entry) section() *Section {
	s := &Section{entry: e}
	s.requirements = e.requirements(s)
	s.fields = s.requirements.fields()
	s.fields = append(s.fields, s.allowField(), s.rulesField())
	return s
}

func (s *Section) keys() (all mapping.Keys) {
	for _, f := range s.fields {
		if f.Name != "" {
			all = append(all, f.Key)
		}
	}
	return all
}

// CheckPlatform names the check that evidence is of a platform that the policy lists.
const CheckPlatform = "platform"

// Judge makes the section's checks of c.
func (s *Section) Judge(r Recorder, c attest.Claims) {
	if !s.has(c) {
		r.Add(attest.Check{Name: CheckPlatform, Expected: "claims for " + s.name, Actual: "none"}, "claims are of another platform")
		return
	}
	for _, f := range s.fields {
		if f.judge != nil {
			f.judge(namedRecorder{r, f.check}, c)
		}
	}
}

// JudgeKernel makes the checks that depend on the guest's kernel, and need no evidence.
func (s *Section) JudgeKernel(r Recorder, stock bool) {
	for _, f := range s.fields {
		if f.judgeKernel != nil {
			f.judgeKernel(namedRecorder{r, f.check}, stock)
		}
	}
}

// Preview records each check that needs evidence, by judging blank claims. Only the checks'
// names and expectations mean anything, and they may repeat. The verifier's come first.
func (s *Section) Preview(r Recorder) {
	for _, c := range s.verifierChecks {
		r.Add(attest.Check{Name: c.name}, "")
	}
	for _, c := range s.requirements.samples() {
		for _, f := range s.fields {
			if f.judge != nil && f.judgeKernel == nil {
				f.judge(namedRecorder{r, f.check}, c)
			}
		}
		s.judgeBinding(r, c, nil)
	}
}

// Configure gives v the roots and settings that the section names. Simulated evidence
// brings its own collateral, so its section has no say over what is fetched for hardware.
func (s *Section) Configure(v *attest.Verifier) {
	for _, f := range s.fields {
		if f.configure != nil && !s.platform.Simulated() {
			f.configure(v)
		}
	}
}

// AnyMeasurement reports whether the section accepts any software as the guest.
func (s *Section) AnyMeasurement() bool { return s.measurements.anything }

type warnings []string

func (w *warnings) add(when bool, format string, args ...any) {
	if when {
		*w = append(*w, fmt.Sprintf(format, args...))
	}
}

// Warnings lists the ways in which the section is weaker than its author may think.
// besideHardware says that the policy also lists a confidential platform.
func (s *Section) Warnings(besideHardware bool) []string {
	var w warnings
	exposed := !s.platform.Confidential()
	w.add(exposed && besideHardware, "hides nothing from the host, who may choose it over the hardware listed here; give it a policy of its own")
	w.add(exposed && !besideHardware, "hides nothing from the host")
	w.add(s.AnyMeasurement(), `"measurements: any" accepts any software as the guest, so no condition on the manifest is enforced`)
	for _, word := range s.allowed {
		i := slices.IndexFunc(s.fields, func(f field) bool { return f.waiver.word == word })
		w.add(true, "allowing %s %s", word, s.fields[i].waiver.risk)
	}
	for _, f := range s.fields {
		if f.warn != nil {
			f.warn(&w)
		}
	}
	return w
}

// A Draft holds what is known towards a new section. The fields are those of policies.Draft.
type Draft struct {
	Measurement             measure.Measurement
	Seen                    *attest.Claims
	SlimKernel, StockKernel bool
	Root                    *x509.Certificate
}

// Render returns the YAML of the section for a platform that All lists, as a value for mapping.Entry.
func (d Draft) Render(platform attest.Platform) (text string) {
	s := find(platform).section()
	c := cmp.Or(d.Seen, new(s.requirements.predict(d.Measurement)))
	for _, f := range s.fields {
		if f.draft != nil {
			text += f.draft(d, *c)
		}
	}
	return text
}
