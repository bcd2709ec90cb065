package policies

import (
	"cmp"
	"fmt"
	"math"
	"net"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
)

const deliverAsFile = "file"

// The words of "allow" under "release".
const (
	allowAnyCode      = "any_code"
	allowLocalSecrets = "local_secrets"
)

var releaseWaivers = []string{allowAnyCode, allowLocalSecrets}

// release holds what only a broker applies.
type release struct {
	// delivery is empty if the policy names none.
	delivery string
	// max and maxPerFile are 0 if there is no cap.
	max, maxPerFile uint64
	allowed         []string
}

func (r *release) keys() mapping.Keys {
	limit := mapping.OrAny(document.Number(1, math.MaxInt64))
	return mapping.Keys{{
		Name: "delivery", About: "How the workload gets the secret: file, or header:HOST", Schema: document.Matching(`^(file|header:.+)$`),
		Read: func(v document.Value) { r.delivery = readDelivery(v) },
	}, {
		Name: "max", About: "How often each version may be released", Schema: limit,
		Read: func(v document.Value) { r.max = readCap(v) },
	}, {
		Name: "max_per_file", About: "How often a sealing key may open each sealed file", Schema: limit,
		Read: func(v document.Value) { r.maxPerFile = readCap(v) },
	}, {
		Name: "allow", About: "A broker's refusals of this policy to waive", Schema: document.List(document.Words(releaseWaivers...)),
		Read: func(v document.Value) {
			for _, item := range v.List() {
				r.allowed = append(r.allowed, item.Word(releaseWaivers...))
			}
		},
	}}
}

// draftRelease adds the values that write waivers into a template. A template has
// a blank either for all of "release" or for its "allow".
func draftRelease(values map[string]string, waivers []string) error {
	for _, word := range waivers {
		if !slices.Contains(releaseWaivers, word) {
			return fmt.Errorf("there is no waiver %q: choose %s", word, strings.Join(releaseWaivers, " or "))
		}
		values["allow"] = "[" + strings.Join(waivers, ", ") + "]"
		values["release"] = "\nallow: " + values["allow"]
	}
	return nil
}

func readDelivery(v document.Value) string {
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
	if c.Actual != deliverAsFile && p.conditions == nil {
		c.Actual += credentialLeak(m, secret)
	}
	if c.OK = c.Actual == c.Expected; !c.OK {
		c.Hint = `see "delivery" under "release" in the secret's policy`
	}
	return c
}

// credentialLeak describes what in m would let a job's owner read a credential. Conditions
// on the manifest can allow each of these by name.
func credentialLeak(m *manifest.Manifest, secret string) string {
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
