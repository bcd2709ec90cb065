package platforms

import (
	"slices"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
)

// A waiver is a word under "allow", which permits something that is otherwise refused.
type waiver struct {
	word string
	// risk completes the warning "allowing WORD ...".
	risk string
	// safe and unsafe are what the check shows without the hazard and with it.
	safe, unsafe string
	reason, hint string
}

func (s *Section) allowField() field {
	var words []string
	for _, f := range s.fields {
		if f.waiver.word != "" && !slices.Contains(words, f.waiver.word) {
			words = append(words, f.waiver.word)
		}
	}
	return field{Key: mapping.Key{Name: "allow", About: "Refusals to waive", Schema: document.List(document.Words(words...)), Read: func(v document.Value) {
		for _, item := range v.List() {
			s.allowed = append(s.allowed, item.Word(words...))
		}
	}}}
}

func (s *Section) allows(w waiver) bool { return slices.Contains(s.allowed, w.word) }

// forbid returns a field that refuses claims with a hazard, unless the policy has the waiver.
func (s *Section) forbid(check string, w waiver, present func(attest.Claims) bool) field {
	return field{check: check, waiver: w, judge: func(r namedRecorder, c attest.Claims) { s.judgeHazard(r, w, present(c)) }}
}

func (s *Section) judgeHazard(r Recorder, w waiver, present bool) {
	c := attest.Check{OK: !present || s.allows(w), Expected: w.safe, Actual: w.safe, Hint: w.hint}
	if present {
		c.Actual = w.unsafe
	}
	if s.allows(w) {
		if c.Expected = "any"; present {
			r.Note("tolerated: " + w.reason)
		}
	}
	r.Add(c, w.reason)
}

// missingCRL lifts one of the verifier's checks, so its field has no judge.
var missingCRL = waiver{word: "missing_crl", risk: "accepts a revoked key whenever its revocation list is withheld"}

// AllowsMissingCRL reports whether the section accepts evidence without a revocation list.
func (s *Section) AllowsMissingCRL() bool { return s.allows(missingCRL) }
