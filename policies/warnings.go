package policies

import (
	"slices"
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
