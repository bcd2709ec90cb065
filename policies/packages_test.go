package policies

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
)

func gatedJob() *Job {
	j := reviewedJob()
	j.Manifest.Network.Packages = manifest.Packages{
		Pip: manifest.Index{URL: "https://index.test/simple/", Lock: []manifest.Pin{{Name: "zed", Digests: []string{fileDigest(1)}}}},
		NPM: manifest.Index{
			URL: "https://npm.test/", Hosts: []string{"files.test:8443"}, Allow: []string{"@co/*", "any"}, Deny: []string{"@co/old*"},
			Trust: []string{"lodahs"}, Before: time.Now().Add(-7 * 24 * time.Hour).Unix(),
		},
	}
	return j
}

func TestPackagesAreClosed(t *testing.T) {
	r := authentic(attest.SNP)
	draft := func(j *Job) string {
		return render(t, Draft{Template: "production", Platform: attest.SNP, Seen: &r.Claims, Job: j})
	}
	wantVerdict(t, mustParse(t, draft(reviewedJob())).Appraise(r, launch(t, r, gatedJob())), "manifest_packages", "pip is not in the policy")

	text := draft(gatedJob())
	p := mustParse(t, text)
	if got := fmt.Sprint(p.Test(t.Context(), ".", nil)); strings.Count(got, "<nil>") != 3 || !strings.Contains(text, "min_age: 7d") {
		t.Errorf("the tests give %s in:\n%s", got, text)
	}
	if got := fmt.Sprint(p.Warnings(today)); !strings.Contains(got, "names that npm asks for can carry data") || strings.Contains(got, "pip") {
		t.Errorf("the warnings are %s", got)
	}
	type packages = manifest.Packages
	for _, c := range []struct {
		change func(*packages)
		reason string // none if it is accepted
	}{
		{func(*packages) {}, ""},
		{func(p *packages) { *p = packages{} }, ""},
		{func(p *packages) {
			p.NPM.Allow, p.NPM.Deny, p.NPM.Trust, p.NPM.Before = []string{"@co/a*"}, []string{"@co/o*"}, nil, 1
		}, ""},
		{func(p *packages) { p.Pip.URL = "https://index.test/other/" }, `reads "https://index.test/other/"`},
		{func(p *packages) { p.Pip.Hosts = p.NPM.Hosts }, `reads from "files.test:8443"`},
		{func(p *packages) { p.Pip.Lock = nil }, `has the lock "none"`},
		{func(p *packages) { p.Pip.Lock[0].Digests = []string{fileDigest(1), fileDigest(2)} }, "has the lock"},
		{func(p *packages) { p.NPM.Allow = nil }, `allows "*"`},
		{func(p *packages) { p.NPM.Allow = []string{"any*"} }, `allows "any*"`},
		{func(p *packages) { p.NPM.Allow, p.NPM.Lock = nil, p.Pip.Lock }, `allows "zed"`},
		{func(p *packages) { p.NPM.Deny = []string{"@co/old"} }, `does not deny "@co/old*"`},
		{func(p *packages) { p.NPM.Trust = []string{"expres"} }, `trusts "expres"`},
		{func(p *packages) { p.NPM.Before = 0 }, "minimum age below"},
		{func(p *packages) { p.NPM.Before += 3600 }, "minimum age below"},
	} {
		j, checks := gatedJob(), ""
		if c.change(&j.Manifest.Network.Packages); c.reason != "" {
			checks = "manifest_packages"
		}
		want := launch(t, r, j)
		want.Time = time.Now()
		wantVerdict(t, p.Appraise(r, want), checks, c.reason)
	}

	// An audit judges the packages' age as of the run.
	audit := launch(t, r, gatedJob())
	audit.Time = time.Now().Add(-24 * time.Hour)
	wantVerdict(t, p.Appraise(r, audit), "manifest_packages", "minimum age below")

	for edit, want := range map[[2]string]string{
		{"lock: ", "# "}:                          `write "allow: any"`,
		{`allow: ["@co/*", "any"]`, "allow: []"}:  "allow",
		{`"any"]`, "any]"}:                        "want the name of a package",
		{"min_age: 7d", "min_age: 7"}:             "want a time",
		{"https://npm.test/", "http://npm.test/"}: "starts with https://",
	} {
		if _, err := Parse("p", []byte(strings.Replace(text, edit[0], edit[1], 1))); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", edit, err, want)
		}
	}
}
