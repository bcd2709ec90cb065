package policies

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/conditions"
	"github.com/cloister/cloister/policies/internal/platforms"
)

// A Plan is a job as far as it is known before there is a VM.
type Plan struct {
	Job Job
	// Platform, if empty, is whichever confidential one the machine will have.
	Platform attest.Platform
	// StockKernel says that the guest would boot Debian's kernel.
	StockKernel bool
	// Absent are more inputs, whose files are not at hand.
	Absent []AbsentInput
	// UnknownBroker, if set, stands in Job for a broker whose key is not at hand.
	UnknownBroker manifest.Bytes32
	// Time is as in Expect.
	Time time.Time
}

// An AbsentInput is known only by its path below /sandbox.
type AbsentInput struct {
	Name     string
	ReadOnly bool
}

// A Preview is the part of a verdict that needs no evidence. It can show that a run
// would be refused, and never that it would be accepted.
type Preview struct {
	// Policy is as in Verdict.
	Policy  string         `json:"policy"`
	Checks  []attest.Check `json:"checks"`
	LeftOut []Omission     `json:"left_out"`
}

// An Omission is a check that only a run can make.
type Omission struct {
	Name string `json:"name"`
	// Platform is empty if the check is made on all.
	Platform attest.Platform `json:"platform,omitempty"`
	// Expected is empty for a check of authenticity, which no policy changes.
	Expected string `json:"expected,omitempty"`
}

// Refused reports whether a check failed.
func (v Preview) Refused() bool {
	return slices.ContainsFunc(v.Checks, func(c attest.Check) bool { return !c.OK })
}

// Preview makes those of a run's checks that need no VM and no broker, by the code
// that a run uses, and lists the others.
func (p *Policy) Preview(plan Plan) Preview {
	a := &appraisal{at: plan.Time}
	v := Preview{Policy: p.id}
	for _, platform := range p.previewPlatform(a, plan.Platform) {
		p.platforms[platform].JudgeKernel(a, plan.StockKernel)
		v.LeftOut = append(v.LeftOut, p.omissions(platform)...)
	}
	v.LeftOut = append(v.LeftOut,
		Omission{Name: checkReportData, Expected: "evidence made for the run's own connection"},
		Omission{Name: platforms.CheckManifest, Expected: "a VM launched for this manifest"})
	p.judgeExpiry(a)

	job, assumed := p.assume(a, plan)
	a.judgeConditions(p.conditions, job)
	v.LeftOut = append(v.LeftOut, assumed...)
	var held []string
	for _, s := range job.Manifest.Secrets {
		// The job's own policy is that of its local secrets.
		if s.Value == (manifest.Commitment{}) {
			held = append(held, document.Quote(s.Name))
		} else {
			a.Add(p.JudgeDelivery(job.Manifest, s.Name), "")
		}
	}
	for _, in := range job.Manifest.Inputs {
		if in.Sealed.Key != "" {
			held = append(held, document.Quote(in.Sealed.Key))
		}
	}
	if slices.Sort(held); len(held) > 0 {
		v.LeftOut = append(v.LeftOut, Omission{Name: "release", Expected: "the broker's own policy for " + strings.Join(slices.Compact(held), ", ")})
	}
	v.Checks = a.Checks
	return v
}

// previewPlatform checks that p allows a platform on which the job could run, and returns those that it does.
func (p *Policy) previewPlatform(a *appraisal, named attest.Platform) []attest.Platform {
	possible := slices.DeleteFunc(p.Platforms(), func(platform attest.Platform) bool {
		return platform != named && (named != "" || !platform.Confidential())
	})
	c := attest.Check{
		Name: platforms.CheckPlatform, OK: len(possible) > 0, Expected: platforms.Join(p.Platforms(), " or "),
		Actual: cmp.Or(string(named), platforms.Join(possible, " or "), platforms.Join(platforms.Confidential(), " or ")),
		Hint:   "give the --platform or --simulate that the run will have",
	}
	a.Add(c, "")
	return possible
}

// assume completes a copy of the plan's job with what p wants, and lists what it took on trust.
func (p *Policy) assume(a *appraisal, plan Plan) (job Job, assumed []Omission) {
	job = Job{new(*plan.Job.Manifest), manifest.Disclosure{}}
	maps.Copy(job.Disclosure, plan.Job.Disclosure)
	if p.conditions == nil {
		return job, nil
	}
	m := job.Manifest
	m.Inputs, m.Secrets = slices.Clone(m.Inputs), slices.Clone(m.Secrets)
	for _, absent := range plan.Absent {
		name := document.Quote(absent.Name)
		if in, ok := p.conditions.AssumeInput(absent.Name, absent.ReadOnly, job.Disclosure); ok {
			m.Inputs = append(m.Inputs, in)
			assumed = append(assumed, Omission{Name: conditions.CheckPrefix + "inputs", Expected: name + " of the kind and content that the policy wants"})
		} else {
			a.Add(attest.Check{Name: conditions.CheckPrefix + "inputs", Expected: name + " at hand, since the policy pins it as code", Actual: "absent"}, "")
		}
	}
	for i, s := range m.Secrets {
		if s.Broker == plan.UnknownBroker {
			m.Secrets[i].Broker = p.conditions.AssumeBroker(s.Name, s.Broker)
			assumed = append(assumed, Omission{Name: conditions.CheckPrefix + "secrets", Expected: fmt.Sprintf("%s from the policy's broker: --broker-key says which the job has", document.Quote(s.Name))})
		}
	}
	return job, assumed
}

// omissions lists the checks of a platform that need evidence. It comes from the code
// that a run uses, so no check can be added to a run without being listed.
func (p *Policy) omissions(platform attest.Platform) (all []Omission) {
	a := new(appraisal)
	p.platforms[platform].Preview(a)
	for _, c := range a.Checks {
		// Preview lists the manifest's binding once for all platforms.
		if o := (Omission{c.Name, platform, c.Expected}); c.Name != platforms.CheckManifest && !slices.Contains(all, o) {
			all = append(all, o)
		}
	}
	return all
}
