// Package ear states a verdict as an EAT Attestation Result: a signed JWT that a
// relying party can act on without knowing any evidence format.
package ear

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"slices"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/policies"
)

const profile = "tag:github.com,2023:veraison/ear"

// A Statement is what a result says.
type Statement struct {
	Verdict policies.Verdict
	// Evidence is the bare report or quote.
	Evidence []byte
	// Nonce is the one that the reviewer required, if any.
	Nonce []byte
	// At is the time for which the evidence was judged.
	At time.Time
	// Build is this program's version.
	Build string
}

type token struct {
	Profile  string `json:"eat_profile"`
	IssuedAt int64  `json:"iat"`
	Verifier struct {
		Build     string `json:"build"`
		Developer string `json:"developer"`
	} `json:"ear.verifier-id"`
	Nonce    string                        `json:"eat_nonce,omitempty"`
	Evidence string                        `json:"ear.raw-evidence"`
	Submods  map[attest.Platform]appraisal `json:"submods"`
}

type appraisal struct {
	Status string         `json:"ear.status"`
	Vector vector         `json:"ear.trustworthiness-vector,omitzero"`
	Policy string         `json:"ear.appraisal-policy-id"`
	Claims *attest.Claims `json:"ear.veraison.annotated-evidence,omitempty"`
}

// A vector holds trustworthiness claims. Zero makes no claim.
type vector struct {
	Configuration int `json:"configuration,omitempty"`
	Executables   int `json:"executables,omitempty"`
	Hardware      int `json:"hardware,omitempty"`
	RuntimeOpaque int `json:"runtime-opaque,omitempty"`
}

// The values that AR4SI, the vocabulary of results, gives to claims.
const (
	approved            = 2
	approvedBoot        = 3
	unsafe              = 32
	unrecognizedRuntime = 33
	contraindicated     = 96
	validationFailed    = 99
)

// Sign returns s as a compact JWT.
func (k *Signer) Sign(s Statement) (string, error) {
	t := token{
		Profile: profile, IssuedAt: s.At.Unix(), Evidence: base64.RawURLEncoding.EncodeToString(s.Evidence),
		Submods: map[attest.Platform]appraisal{s.Verdict.Platform: appraise(s.Verdict)},
	}
	t.Verifier.Build, t.Verifier.Developer = "cloister "+s.Build, "Cloister"
	// EAT has no room for a shorter or a longer nonce.
	if len(s.Nonce) >= 8 && len(s.Nonce) <= 64 {
		t.Nonce = base64.RawURLEncoding.EncodeToString(s.Nonce)
	}
	payload, err := json.Marshal(t)
	if err != nil {
		return "", err
	}
	signed, err := k.jose.Sign(payload)
	if err != nil {
		return "", err
	}
	return signed.CompactSerialize()
}

func appraise(v policies.Verdict) appraisal {
	a := appraisal{Status: "contraindicated", Policy: "policy:cloister/" + v.Policy}
	if v.Genuine {
		a.Claims, a.Vector = &v.Claims, trust(v)
	} else if failed(v, attest.CheckSignature, attest.CheckChain) {
		a.Vector.Hardware = validationFailed
	}
	refusal, refused := errors.AsType[*policies.Refusal](v.Err())
	switch t := a.Vector; {
	case refused && !refusal.Undecided():
	case refused, !v.Genuine:
		// Neither undecided nor simulated evidence gets a status or a claim that
		// a relying party might tolerate.
		a.Status, a.Vector = "none", vector{}
	case max(t.Configuration, t.Executables, t.Hardware, t.RuntimeOpaque) >= contraindicated:
	case max(t.Configuration, t.Executables, t.Hardware) >= unsafe:
		a.Status = "warning"
	default:
		a.Status = "affirming"
	}
	return a
}

// trust rates genuine evidence.
func trust(v policies.Verdict) vector {
	t := vector{Hardware: approved, Executables: unrecognizedRuntime}
	if passed(v, "measurement") {
		t.Executables = approvedBoot
	}
	switch status := v.Claims.TCBStatus; {
	case failed(v, "tcb", "advisories", attest.CheckTCBLevel):
		t.Hardware = contraindicated
	case status != "" && status != attest.UpToDate:
		t.Hardware = unsafe
	}
	if failed(v, attest.CheckDebug, "migration", "vmpl", "sept_ve", "service_td") {
		t.Configuration = contraindicated
	} else if v.Accepted {
		t.Configuration = approved
	}
	if v.Claims.Debug {
		t.RuntimeOpaque = contraindicated
	} else if v.Platform.Hardware().Confidential() && v.Accepted {
		t.RuntimeOpaque = approved
	}
	return t
}

func passed(v policies.Verdict, name string) bool {
	return slices.ContainsFunc(v.Checks, func(c attest.Check) bool { return c.OK && c.Name == name })
}

func failed(v policies.Verdict, names ...string) bool {
	return slices.ContainsFunc(v.Checks, func(c attest.Check) bool { return !c.OK && !c.Undecided && slices.Contains(names, c.Name) })
}
