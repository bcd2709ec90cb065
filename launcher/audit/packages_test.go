package audit

import (
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
)

// By the time of the audit, either cut-off is old enough.
func TestPackagesDoNotAgeAfterTheRun(t *testing.T) {
	for days, refused := range map[int]bool{7: false, 1: true} {
		r := newRun(t, attest.SimSNP)
		m, err := manifest.Parse(r.Receipt.Manifest)
		check(err)
		m.Network.Packages.Pip = manifest.Index{URL: "https://index.test/", Before: r.FromOwner.Time.AddDate(0, 0, -days).Unix()}
		r.Receipt.Manifest, r.Brokers, r.At = must(m.Encode()), nil, r.FromOwner.Time.Add(10*24*time.Hour)
		r.policy(`manifest: {image: any, command: any, limits: any, packages: {pip: {index: "https://index.test/", allow: any, min_age: 7d}}}`)
		if got := failures(r.verify(t)); strings.Contains(got, "manifest_packages: pip has a minimum age") != refused {
			t.Errorf("packages of %d days give %q", days, got)
		}
	}
}
