package policies

import (
	"math"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/internal/document"
)

// deliverAsFile is the only way in which an agent hands a secret to a workload.
const deliverAsFile = "file"

// readRelease reads the terms that only a broker applies, and returns the cap.
func readRelease(v document.Value) uint64 {
	if !v.Present() {
		return 0
	}
	f := v.Fields("delivery", "max")
	f.Get("delivery").Word(deliverAsFile)
	limit := f.Get("max")
	if !limit.Present() || limit.Is("any") {
		return 0
	}
	n := limit.Uint(math.MaxInt64)
	if n == 0 {
		limit.Faultf(`want 1 or more, or "any"`)
	}
	return n
}

// Delivery names the only way in which a secret under p may reach a workload.
func (p *Policy) Delivery() string { return deliverAsFile }

// MaxReleases says how often each version of a secret under p may be released.
// Zero means that there is no cap.
func (p *Policy) MaxReleases() uint64 { return p.maxReleases }

// Needs lists the commitments that p must see opened to judge job, and that job
// does not open yet. Opening an input's name may add its digest to the list.
func (p *Policy) Needs(job Job) []manifest.Commitment {
	if p.terms == nil || job.Manifest == nil {
		return nil
	}
	return p.terms.Needs(job.Manifest, job.Disclosure)
}
