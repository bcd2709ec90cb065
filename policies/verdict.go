package policies

import (
	"fmt"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest"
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
		reason := verifierReason(c)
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

// verifierReasons has, for each of the verifier's checks, the words for its
// failure and then those for its being undecided.
var verifierReasons = map[string][2]string{
	attest.CheckSignature:         {"signature is not valid", "signature cannot be checked without a file that is absent"},
	attest.CheckChain:             {"signing key does not chain to a trusted root", "no certificate chain to a trusted root is at hand"},
	attest.CheckCertValidity:      {"a certificate is expired or not yet valid"},
	attest.CheckCRLPresent:        {"a revocation list is absent", "a revocation list is absent"},
	attest.CheckCRLValid:          {"a revocation list is out of date or not authentic"},
	attest.CheckNotRevoked:        {"a certificate is revoked"},
	attest.CheckEventLog:          {"event log does not match the evidence"},
	attest.CheckReportFormat:      {"report is malformed"},
	attest.CheckCertProduct:       {"certificate is for another processor"},
	attest.CheckCertTCB:           {"certificate is for another firmware version"},
	attest.CheckCertChip:          {"certificate is for another chip"},
	attest.CheckQEReportSignature: {"quoting enclave's signature is not valid"},
	attest.CheckKeyBinding:        {"quoting enclave does not vouch for the signing key"},
	attest.CheckTCBInfo:           {"Intel's TCB info is out of date, not authentic or for another platform", "Intel's TCB info is absent"},
	attest.CheckQEIdentity:        {"Intel's QE identity is out of date or not authentic", "Intel's QE identity is absent"},
	attest.CheckQuotingEnclave:    {"quoting enclave is not one that Intel vouches for"},
	attest.CheckSuppliedCerts:     {"a certificate that came with the evidence is not authentic"},
	attest.CheckTDXModule:         {"TDX module is not one that Intel lists"},
	attest.CheckTCBLevel:          {"firmware is revoked, or below every level that Intel lists"},
	attest.CheckAK:                {"attestation key is not fit to sign quotes"},
	attest.CheckPCRDigest:         {"PCR values do not match the quote", "PCR values are absent"},
}

func verifierReason(c attest.Check) string {
	words := verifierReasons[c.Name]
	switch {
	case c.Undecided && words[1] != "":
		return words[1]
	case c.Undecided:
		return "the check " + c.Name + " could not be made"
	case words[0] != "":
		return words[0]
	}
	return "the check " + c.Name + " failed"
}

// Add records a check that the caller made. reason says in a few words what its failure means.
func (v *Verdict) Add(c attest.Check, reason string) {
	if c.OK {
		c.Hint, c.Undecided = "", false
	} else {
		v.Accepted, v.reasons = false, append(v.reasons, reason)
	}
	v.Checks = append(v.Checks, c)
}
