package policies

import (
	"cmp"
	"slices"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/internal/conditions"
	"github.com/cloister/cloister/policies/internal/platforms"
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
	// may follow it in a field of fixed size. It is required with Job. Without
	// it nothing shows that the evidence is fresh, and the verdict notes that.
	ReportData []byte
	// HostData, if not nil, is the value that must have been bound to the guest
	// at launch, where a manifest's digest goes. It is not needed with Job.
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
	checkExpiry     = "policy_expiry"
	checkReportData = "report_data"
)

// checkNames lists every check that a verdict can hold.
func checkNames() []string {
	machine, verifier := platforms.CheckNames()
	return slices.Concat([]string{platforms.CheckPlatform, checkExpiry}, machine, []string{checkReportData, platforms.CheckManifest}, conditions.CheckNames(), verifier)
}

// An appraisal gathers checks.
type appraisal struct {
	Verdict
	at, started time.Time // Expect.Time and Expect.Started
}

func (a *appraisal) Note(text string) { a.Notes = append(a.Notes, text) }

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
	a.judgeReportData(want)
	if want.HostData != nil {
		platforms.JudgeBinding(a, a.Platform, a.Claims, want.HostData)
	}
	switch {
	case want.Job != nil:
		a.judgeJob(p.conditions, *want.Job)
	case p.conditions != nil:
		a.Add(attest.Check{
			Name: platforms.CheckManifest, Undecided: true, Expected: "a manifest that meets the policy's conditions", Actual: "evidence alone",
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
	section := p.platforms[r.Platform]
	p.judgePlatform(a, want.Platform)
	a.judgeAuthenticity(r, section != nil && section.AllowsMissingCRL())
	p.judgeExpiry(a)
	if section != nil {
		section.Judge(a, r.Claims)
	}
	if p.id == baselineID {
		a.Note("no measurement was checked: without a policy, nothing says which software this guest should run")
	} else if section != nil && section.AnyMeasurement() {
		a.Note(`no measurement was checked: the policy has "measurements: any"`)
	}
	if caveat := platforms.Caveat(r.Platform); caveat != "" {
		a.Note(caveat)
	}
	return a
}

func (p *Policy) judgeExpiry(a *appraisal) {
	if p.expires.IsZero() {
		return
	}
	now := cmp.Or(a.at, time.Now())
	a.Add(attest.Check{
		Name: checkExpiry, OK: now.Before(p.expires),
		Expected: "before " + p.expires.Format(time.RFC3339), Actual: now.UTC().Format(time.RFC3339),
		Hint: `review the policy, then move its "expires" date`,
	}, "the policy has expired")
}

func (p *Policy) judgePlatform(a *appraisal, only attest.Platform) {
	allowed := p.Platforms()
	c := attest.Check{
		Name: platforms.CheckPlatform, Expected: platforms.Join(allowed, " or "), Actual: string(a.Platform),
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
	a.Add(c, reason)
}

// judgeAuthenticity copies the verifier's checks into the verdict.
func (a *appraisal) judgeAuthenticity(r *attest.Result, waiveCRL bool) {
	before, passed := len(a.reasons), map[string]bool{}
	for _, c := range r.Checks {
		if c.Name == attest.CheckCRLPresent && c.Undecided {
			c.Hint = `supply the list or let it be fetched; to go on without it, use a policy with "allow: [missing_crl]"`
			if waiveCRL {
				c.OK, c.Expected, c.Actual = true, "waived by the policy", "absent, and waived: "+c.Actual
				a.Note("revocation was not fully checked: a revocation list is absent, and the policy allows that")
			}
		}
		passed[c.Name] = c.OK
		a.Add(c, platforms.Reason(c))
	}
	// A result that no verifier filled in has no failed check either.
	authentic := passed[attest.CheckSignature] && passed[attest.CheckChain] && r.Genuine != a.Simulated
	if len(a.reasons) == before && !authentic {
		a.Add(attest.Check{Name: attest.CheckSignature, Expected: "verified evidence", Actual: "not verified"}, "evidence was not verified")
	}
}

func (a *appraisal) judgeReportData(want Expect) {
	if want.ReportData == nil && want.Job == nil {
		a.Note("no nonce was checked: the evidence may be old, or copied from another guest")
		return
	}
	check := attest.Check{
		Name: checkReportData, Expected: attest.Hex(want.ReportData).String(), Actual: a.Claims.ReportData.String(),
		OK:   platforms.HoldsNonce(a.Platform, a.Claims, want.ReportData),
		Hint: "the evidence answers another request: it is stale, replayed or relayed",
	}
	if len(want.ReportData) == 0 {
		check.Expected, check.Hint = "a nonce, but none was given", ""
	}
	a.Add(check, "report data is not what was asked for")
}

func (a *appraisal) judgeJob(cs *conditions.Conditions, job Job) {
	if job.Manifest == nil {
		job.Manifest = new(manifest.Manifest)
	}
	encoded, err := job.Manifest.Encode()
	if err != nil {
		a.Add(attest.Check{Name: platforms.CheckManifest, Expected: "a valid manifest", Actual: err.Error()}, "manifest is not valid")
		return
	}
	digest := manifest.Digest(encoded)
	platforms.JudgeBinding(a, a.Platform, a.Claims, digest[:])
	a.judgeConditions(cs, job)
}

func (a *appraisal) judgeConditions(cs *conditions.Conditions, job Job) {
	if cs != nil {
		at := cmp.Or(a.at, time.Now())
		if !a.started.IsZero() && a.started.Before(at) {
			at = a.started
		}
		cs.Judge(job.Manifest, job.Disclosure, at, a.Add)
	}
}
