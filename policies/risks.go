package policies

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/cloister/cloister/attest"
)

// Warnings lists, in plain words, the ways in which p is weaker than its author
// may think. now is for its expiry.
func (p *Policy) Warnings(now time.Time) []string {
	var weak []string
	allowed := p.Platforms()
	hidesData := slices.ContainsFunc(allowed, attest.Platform.Confidential)
	for _, platform := range allowed {
		for _, text := range p.platforms[platform].Warnings(hidesData) {
			weak = append(weak, "platforms."+string(platform)+": "+text)
		}
	}
	switch {
	case p.expires.IsZero() && hidesData:
		weak = append(weak, "expires: is not set, so nothing prompts a review of the minimum firmware")
	case !p.expires.IsZero() && !now.Before(p.expires):
		weak = append(weak, "expires: passed on "+p.expires.Format(time.DateOnly)+", so the policy refuses everything")
	case !p.expires.IsZero() && p.expires.Sub(now) < 30*24*time.Hour:
		weak = append(weak, "expires: the policy will refuse everything from "+p.expires.Format(time.DateOnly))
	}
	if p.conditions == nil {
		return append(weak, anyManifest)
	}
	return append(weak, under("manifest.", p.conditions.Weaknesses())...)
}

// An Exposure is the reason why a broker refuses a policy.
type Exposure struct {
	// Waivers are the words that the policy lacks under "release".
	Waivers []string
	// Causes quote the policy, so leave them out for someone who may not read it.
	Causes []string
}

func (e *Exposure) Error() string {
	var risks []string
	if slices.Contains(e.Waivers, allowAnyCode) {
		risks = append(risks, "any code may read a secret and show it")
	}
	if slices.Contains(e.Waivers, allowLocalSecrets) {
		risks = append(risks, "the job's owner may supply a secret")
	}
	causes := ""
	if len(e.Causes) > 0 {
		causes = " (" + strings.Join(e.Causes, "; ") + ")"
	}
	return fmt.Sprintf(`under this policy %s%s. Narrow the policy, or waive that by adding "allow: [%s]" under "release:"`,
		strings.Join(risks, ", and "), causes, strings.Join(e.Waivers, ", "))
}

// Exposure returns nil if a broker may keep a secret under p. sealing says that the
// secret is a sealing key, whose files the workload reads whatever "delivery" says.
func (p *Policy) Exposure(sealing bool) *Exposure {
	e := new(Exposure)
	need := func(waiver string, causes ...string) {
		if len(causes) > 0 && !slices.Contains(p.release.allowed, waiver) {
			e.Waivers, e.Causes = append(e.Waivers, waiver), append(e.Causes, causes...)
		}
	}
	need(allowAnyCode, p.waysToRead(sealing)...)
	if p.conditions != nil {
		need(allowLocalSecrets, under("manifest.", p.conditions.LocalSecrets())...)
	}
	if len(e.Waivers) == 0 {
		return nil
	}
	return e
}

// waysToRead lists how code of the job's owner can get at a secret and pass it on.
func (p *Policy) waysToRead(sealing bool) []string {
	// Only the measured agent enforces the manifest, so other software escapes every condition.
	for _, platform := range p.Platforms() {
		if p.platforms[platform].AnyMeasurement() {
			return []string{"platforms." + string(platform) + `: "measurements: any" accepts any software as the guest`}
		}
	}
	switch {
	case !sealing && strings.HasPrefix(p.release.delivery, "header:"):
		return nil
	case p.conditions == nil:
		return []string{anyManifest}
	case p.conditions.Confines():
		return nil
	}
	return under("manifest.", p.conditions.CodeChoices())
}

const anyManifest = "manifest: any lets the job's owner run any code and send its data anywhere"

func under(prefix string, texts []string) (all []string) {
	for _, text := range texts {
		all = append(all, prefix+text)
	}
	return all
}
