package policies

import (
	"bytes"
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/internal/terms"
)

// A Job is a manifest and as much of its hidden values as the owner has shown.
// Neither need be trusted. A value that a condition needs and that Disclosure
// does not open refuses the job.
type Job struct {
	Manifest   *manifest.Manifest
	Disclosure manifest.Disclosure
}

// Expect is what one caller requires besides the policy.
type Expect struct {
	// Platform, if set, is the only one of the policy's platforms that will do.
	Platform attest.Platform
	// ReportData is the nonce or key binding that the evidence must carry. Zeros
	// may follow it in an SNP or TDX report. It is required with Job. Without
	// it nothing shows that the evidence is fresh, and the verdict notes that.
	ReportData []byte
	// HostData, if not nil, is what HOST_DATA or MRCONFIGID must hold. Zeros may
	// follow it. A TPM must have it in manifest.PCR. There is no need of it with Job.
	HostData []byte
	// Job is what the guest is to run. The evidence must bind its manifest. A
	// policy with conditions on the manifest accepts nothing without it.
	Job *Job
	// Time decides whether the policy has expired, and how old packages were. Zero means now.
	Time time.Time
	// Started is when a past job's owner says that it began. Its packages must have been
	// old enough then too, so a claim can only make the verdict stricter.
	Started time.Time
}

const (
	checkPlatform   = "platform"
	checkExpiry     = "policy_expiry"
	checkReportData = "report_data"
	checkManifest   = "manifest"
)

// An appraisal gathers checks.
type appraisal struct {
	Verdict
	at, started time.Time // Expect.Time and Expect.Started
}

// add records a check. reason says in a few words what its failure means.
func (a *appraisal) add(c attest.Check, reason string) {
	if c.OK {
		c.Hint, c.Undecided = "", false
	} else {
		a.reasons = append(a.reasons, reason)
	}
	a.Checks = append(a.Checks, c)
}

func (a *appraisal) note(text string) { a.Notes = append(a.Notes, text) }

func (a *appraisal) conclude() Verdict {
	a.Accepted = len(a.Checks) > 0 && len(a.reasons) == 0
	return a.Verdict
}

// Appraise judges r, which must come from a verifier made by [Policy.Verifier].
// It makes every check that it can, so that a refusal shows all that is wrong.
func (p *Policy) Appraise(r *attest.Result, want Expect) Verdict {
	if p == nil {
		p = new(Policy)
	}
	if r == nil {
		r = new(attest.Result)
	}
	a := p.appraiseMachine(r, want)
	a.judgeReportData(r.Claims, want)
	if want.HostData != nil {
		a.judgeBinding(r.Claims, want.HostData)
	}
	switch {
	case want.Job != nil:
		a.judgeJob(p.terms, r.Claims, *want.Job)
	case p.terms != nil:
		a.add(attest.Check{
			Name: checkManifest, Undecided: true, Expected: "a manifest that meets the policy's conditions", Actual: "evidence alone",
			Hint: `evidence holds only a manifest's digest; to judge the machine alone, use a policy with "manifest: any"`,
		}, "the policy has conditions on the manifest, and none was given")
	}
	return a.conclude()
}

// appraiseMachine makes the checks that do not concern one job or one caller.
func (p *Policy) appraiseMachine(r *attest.Result, want Expect) *appraisal {
	a := &appraisal{Verdict: Verdict{
		Genuine: r.Genuine, Simulated: r.Simulated || r.Platform.Simulated(), Platform: r.Platform, Claims: r.Claims, Policy: p.id,
	}}
	a.at, a.started = want.Time, want.Started
	m := p.machines[r.Platform]
	p.judgePlatform(a, want.Platform)
	a.judgeAuthenticity(r, m != nil && m.allows(allowMissingCRL))
	p.judgeExpiry(a)
	if m != nil {
		m.judge(a, r.Platform, r.Claims)
	}
	if p.id == baselineID {
		a.note("no measurement was checked: without a policy, nothing says which software this guest should run")
	} else if m != nil && m.anyMeasurement {
		a.note(`no measurement was checked: the policy has "measurements: any"`)
	}
	if r.Platform == attest.TPM {
		a.note("a TPM shows what was booted; it does not hide data from the host")
	}
	return a
}

func (p *Policy) judgeExpiry(a *appraisal) {
	if p.expires.IsZero() {
		return
	}
	now := cmp.Or(a.at, time.Now())
	a.add(attest.Check{
		Name: checkExpiry, OK: now.Before(p.expires),
		Expected: "before " + p.expires.Format(time.RFC3339), Actual: now.UTC().Format(time.RFC3339),
		Hint: `review the policy, then move its "expires" date`,
	}, "the policy has expired")
}

func (p *Policy) judgePlatform(a *appraisal, only attest.Platform) {
	allowed := p.Platforms()
	c := attest.Check{
		Name: checkPlatform, Expected: strings.Join(texts(allowed), " or "), Actual: string(a.Platform),
		// A simulated result under a hardware name would be a silent downgrade.
		OK:   slices.Contains(allowed, a.Platform) && a.Simulated == a.Platform.Simulated(),
		Hint: `to accept it, add it under "platforms" in the policy`,
	}
	reason := "platform is not in the policy"
	switch {
	case c.OK && only != "":
		c.OK, c.Expected, c.Hint = only == a.Platform, string(only), "the host started another kind of VM than was asked for"
		reason = "platform is not the one asked for"
	case a.Simulated && p.id == baselineID:
		c.Hint, reason = "simulated evidence proves nothing about hardware; in a test, allow it with --simulate", "simulated evidence is not allowed"
	case a.Simulated:
		c.Hint = "simulated evidence proves nothing about hardware; in a test, use a separate policy that names " + c.Actual
	}
	a.add(c, reason)
}

// judgeAuthenticity takes over the verifier's checks.
func (a *appraisal) judgeAuthenticity(r *attest.Result, waiveCRL bool) {
	before, passed := len(a.reasons), map[string]bool{}
	for _, c := range r.Checks {
		if c.Name == attest.CheckCRLPresent && c.Undecided {
			c.Hint = `supply the list or let it be fetched; to go on without it, use a policy with "allow: [missing_crl]"`
			if waiveCRL {
				c.OK, c.Expected, c.Actual = true, "waived by the policy", "absent, and waived: "+c.Actual
				a.note("revocation was not fully checked: a revocation list is absent, and the policy allows that")
			}
		}
		passed[c.Name] = c.OK
		a.add(c, verifierReason(c))
	}
	// A result that no verifier filled in has no failed check either.
	authentic := passed[attest.CheckSignature] && passed[attest.CheckChain] && r.Genuine != a.Simulated
	if len(a.reasons) == before && !authentic {
		a.add(attest.Check{Name: attest.CheckSignature, Expected: "verified evidence", Actual: "not verified"}, "evidence was not verified")
	}
}

// holds reports whether field is value followed by zeros.
func holds(field, value []byte) bool {
	rest, ok := bytes.CutPrefix(field, value)
	return ok && len(value) > 0 && isZero(rest)
}

func (a *appraisal) judgeReportData(c attest.Claims, want Expect) {
	if want.ReportData == nil && want.Job == nil {
		a.note("no nonce was checked: the evidence may be old, or copied from another guest")
		return
	}
	check := attest.Check{
		Name: checkReportData, Expected: attest.Hex(want.ReportData).String(), Actual: c.ReportData.String(),
		// A TPM's nonce has a length of its own.
		OK:   holds(c.ReportData, want.ReportData) && (c.TPM == nil || len(c.ReportData) == len(want.ReportData)),
		Hint: "the evidence answers another request: it is stale, replayed or relayed",
	}
	if len(want.ReportData) == 0 {
		check.Expected, check.Hint = "a nonce, but none was given", ""
	}
	a.add(check, "report data is not what was asked for")
}

const (
	otherJobReason = "guest was launched for another manifest"
	otherJobHint   = "the host bound something else to this VM at launch"
)

func (a *appraisal) judgeJob(t *terms.Terms, c attest.Claims, job Job) {
	if job.Manifest == nil {
		job.Manifest = new(manifest.Manifest)
	}
	encoded, err := job.Manifest.Encode()
	if err != nil {
		a.add(attest.Check{Name: checkManifest, Expected: "a valid manifest", Actual: err.Error()}, "manifest is not valid")
		return
	}
	digest := manifest.Digest(encoded)
	a.judgeBinding(c, digest[:])
	a.judgeTerms(t, job)
}

// termPrefix starts the name of each check of a condition on the manifest.
const termPrefix = "manifest_"

func (a *appraisal) judgeTerms(t *terms.Terms, job Job) {
	if t != nil {
		at := cmp.Or(a.at, time.Now())
		if !a.started.IsZero() && a.started.Before(at) {
			at = a.started
		}
		a.addFindings(termPrefix, t.Judge(job.Manifest, job.Disclosure, at), `change the job, or ask the policy's author to allow this under "manifest"`)
	}
}

func (a *appraisal) addFindings(prefix string, findings []terms.Finding, hint string) {
	for _, f := range findings {
		a.add(attest.Check{Name: prefix + f.Name, OK: f.OK, Undecided: f.Withheld, Expected: f.Expected, Actual: f.Actual, Hint: hint}, f.Problem)
	}
}
