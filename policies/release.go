package policies

import (
	"cmp"
	"math"
	"net"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/document"
)

const deliverAsFile = "file"

// releaseTerms are those that only a broker applies.
type releaseTerms struct {
	// delivery is empty if the policy names none.
	delivery string
	// max and maxPerFile are 0 if there is no cap.
	max, maxPerFile uint64
	allowed         []string
}

func readRelease(v document.Value) releaseTerms {
	if !v.Present() {
		return releaseTerms{}
	}
	f := v.Fields("delivery", "max", "max_per_file", "allow")
	r := releaseTerms{delivery: readDelivery(f.Get("delivery")), max: readCap(f.Get("max")), maxPerFile: readCap(f.Get("max_per_file"))}
	for _, item := range f.Get("allow").List() {
		r.allowed = append(r.allowed, item.Word(releaseWaivers...))
	}
	return r
}

func readDelivery(v document.Value) string {
	if !v.Present() {
		return ""
	}
	text, ok := v.Text()
	host, header := strings.CutPrefix(strings.ToLower(text), "header:")
	switch {
	case !ok || text == deliverAsFile:
		return text
	case !header || host == "" || strings.Trim(host, "abcdefghijklmnopqrstuvwxyz0123456789.-_") != "" && net.ParseIP(host) == nil:
		v.Faultf(`want "file", or "header:" and one host with no port, as in header:api.example.com, got %s`, document.Quote(text))
	}
	return "header:" + strings.TrimSuffix(host, ".")
}

func readCap(limit document.Value) uint64 {
	if !limit.Present() || limit.Is("any") {
		return 0
	}
	n := limit.Uint(math.MaxInt64)
	if n == 0 {
		limit.Faultf(`want 1 or more, or "any"`)
	}
	return n
}

// JudgeDelivery checks that m wants a secret under p delivered in the one way that p
// allows: as a file, or as a header that the agent sends to one host.
func (p *Policy) JudgeDelivery(m *manifest.Manifest, secret string) attest.Check {
	c := attest.Check{Name: "release_delivery", Expected: cmp.Or(p.release.delivery, deliverAsFile), Actual: m.Delivery(secret)}
	if c.Actual != deliverAsFile && p.terms == nil {
		c.Actual += liberty(m, secret)
	}
	if c.OK = c.Actual == c.Expected; !c.OK {
		c.Hint = `see "delivery" under "release" in the secret's policy`
	}
	return c
}

// liberty describes what in m would let a job's owner read a credential. Conditions
// on the manifest can allow each of these by name.
func liberty(m *manifest.Manifest, secret string) string {
	if len(m.Network.Roots) > 0 {
		return " under a TLS root of the job's own" // which can answer for that host
	}
	// A service may store another header, in an account that a second credential names.
	for _, c := range m.Network.Credentials {
		if c.Secret == secret && c.Header != "authorization" {
			return " in a header other than Authorization"
		} else if c.Secret != secret && "header:"+c.Host == m.Delivery(secret) {
			return " beside another credential"
		}
	}
	return ""
}

// MaxReleases says how often each version of a secret under p may be released.
// Zero means that there is no cap.
func (p *Policy) MaxReleases() uint64 { return p.release.max }

// MaxReleasesPerFile says how often a sealing key under p may open each sealed file.
// Zero means that there is no cap.
func (p *Policy) MaxReleasesPerFile() uint64 { return p.release.maxPerFile }

// VariesInput reports whether p has conditions on the manifest, and yet leaves the
// job's owner a choice that reaches the workload. How such a job ends can answer the
// owner's questions about the data.
func (p *Policy) VariesInput() bool { return p.terms != nil && p.terms.Varies() }

// PinsCommand reports whether p lists the commands that a job may have.
func (p *Policy) PinsCommand() bool { return p.terms != nil && p.terms.PinsCommand() }

// Needs lists the commitments that p must see opened to judge job, and that job
// does not open yet. Opening an input's name may add its digest to the list.
func (p *Policy) Needs(job Job) []manifest.Commitment {
	if p.terms == nil || job.Manifest == nil {
		return nil
	}
	return p.terms.Needs(job.Manifest, job.Disclosure)
}
