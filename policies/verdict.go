package policies

import (
	"fmt"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/policies/internal/platforms"
)

// A Verdict is the outcome of an appraisal.
type Verdict struct {
	// Accepted says that every one of Checks is OK. It is the only field to act on.
	Accepted bool `json:"accepted"`
	// Genuine, Simulated, Platform and Claims are those of the attest.Result.
	Genuine   bool            `json:"genuine"`
	Simulated bool            `json:"simulated"`
	Platform  attest.Platform `json:"platform"`
	Claims    attest.Claims   `json:"claims"`
	Checks    []attest.Check  `json:"checks"`
	// Policy is "sha256:" and the digest of the policy's file, or else "baseline"
	// or "pinned".
	Policy string `json:"policy"`
	// Notes say what was not checked, for a person.
	Notes []string `json:"notes,omitempty"`

	// reasons holds a few plain words for each failed check.
	reasons []string
}

// Add records a check, and refuses if it failed. reason says in a few words what its failure means.
func (v *Verdict) Add(c attest.Check, reason string) {
	if c.OK {
		c.Hint, c.Undecided = "", false
	} else {
		v.Accepted, v.reasons = false, append(v.reasons, reason)
	}
	v.Checks = append(v.Checks, c)
}

// Err returns nil if v accepts, and otherwise a *Refusal.
func (v Verdict) Err() error {
	if v.Accepted {
		return nil
	}
	failed := slices.DeleteFunc(slices.Clone(v.Checks), func(c attest.Check) bool { return c.OK })
	return &Refusal{Simulated: v.Simulated, Checks: failed, reasons: v.reasons}
}

// A Refusal says why evidence was not accepted. Its text, and that of its
// checks, may quote the evidence or the manifest, which are hostile.
type Refusal struct {
	Simulated bool
	// Checks are those that failed.
	Checks []attest.Check

	reasons []string
}

// Undecided reports whether nothing was found wrong, but something needed for a
// decision was absent, such as a certificate. More collateral may change that.
func (r *Refusal) Undecided() bool {
	return len(r.Checks) > 0 && !slices.ContainsFunc(r.Checks, func(c attest.Check) bool { return !c.Undecided })
}

// Outage returns the failure of a vendor's service that left the evidence undecided, or
// nil. With one, r is no verdict, and the same evidence may be accepted later.
func (r *Refusal) Outage() *attest.Outage {
	if i := slices.IndexFunc(r.Checks, func(c attest.Check) bool { return c.Outage != nil }); i >= 0 && r.Undecided() {
		return r.Checks[i].Outage
	}
	return nil
}

// Error is one line, such as "refused (simulated): measurement is not in the policy".
func (r *Refusal) Error() string {
	text := "refused"
	if r.Undecided() {
		text = "could not judge"
	}
	if r.Simulated {
		text += " (simulated)"
	}
	var reasons []string
	for i, c := range r.Checks {
		reason := platforms.Reason(c)
		if len(r.reasons) == len(r.Checks) {
			reason = r.reasons[i]
		}
		// What is wrong matters more than what is absent.
		if c.Undecided == r.Undecided() && !slices.Contains(reasons, reason) {
			reasons = append(reasons, reason)
		}
	}
	const most = 3
	if len(reasons) == 0 {
		return text
	} else if len(reasons) > most {
		reasons = append(reasons[:most], fmt.Sprintf("and %d more", len(reasons)-most))
	}
	return text + ": " + strings.Join(strings.Fields(strings.Join(reasons, "; ")), " ")
}
