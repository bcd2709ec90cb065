package mcp

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantError takes "" for none.
func wantError(t *testing.T, what string, err error, want string) {
	t.Helper()
	if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
		t.Errorf("%.200s: got the error %.500v, want %q", what, err, want)
	}
}

// noVMs is a client for tests that start nothing.
func noVMs(t *testing.T) *launcher.Client {
	return &launcher.Client{Dirs: launcher.Dirs{Cache: t.TempDir(), State: t.TempDir()}, Runner: struct{ host.Runner }{}}
}

func rules(t *testing.T, texts ...string) (all []manifest.Egress) {
	for _, text := range texts {
		e, err := manifest.ParseEgress(text)
		check(t, err)
		all = append(all, e)
	}
	return all
}

func TestEgressOnlyNarrows(t *testing.T) {
	const wider = "not within"
	var many []string
	for i := range manifest.MaxWildcardNames + 1 {
		many = append(many, fmt.Sprintf("h%d.a.test", i))
	}
	for _, c := range []struct{ most, wanted, fault string }{
		{"a.test;b.test", "A.test.", ""},
		{"a.test", "b.test", wider},
		{"a.test", "x.a.test", wider},
		{"a.test", "*.a.test", wider},
		{"a.test", "https://a.test:8443", wider},
		{"a.test", "tcp://a.test:443", wider},
		{"a.test", "http://a.test:443", wider},
		{"tcp://a.test:5432", "a.test:5432", "tcp://a.test:5432"},
		{"http://a.test", "tcp://a.test:80", wider},
		{"tcp://a.test:443", "a.test", wider},
		{"tcp://a.test:80", "http://a.test", wider},
		{"http://a.test:443", "a.test", wider},
		{"a.test", "a.test:x", "needs a port"},

		{"a.test", "GET a.test/v1", ""},
		{"GET,POST a.test/v1", "GET a.test/v1/x", ""},
		{"GET a.test;POST a.test", "GET,POST a.test/x", ""},
		{"GET a.test/x;POST a.test/y", "POST a.test/x", wider},
		{"GET a.test", "a.test", wider},
		{"GET a.test", "GET,PUT a.test", wider},
		{"a.test/v1", "a.test", wider},
		{"a.test/v1", "a.test/v10", wider},
		{"a.test/v1/", "a.test/v1", wider},
		{"a.test/v1", "a.test/v1/%2e%2e/x", "plain path"},
		{"http://a.test/v1", "http://a.test", wider},

		{"*.a.test", "x.a.test;GET *.a.test", ""},
		{"*.a.test", "a.test", wider},
		{"*.a.test", "y.x.a.test", wider},
		{"*.a.test", "*.x.a.test", wider},
		{"*.a.test", strings.Join(many[1:], ";"), ""},
		{"*.a.test", strings.Join(many, ";"), "more than 32"},
		{"*.a.test;GET x.a.test", "x.a.test", wider},
		{"*.a.test;GET x.a.test", "*.a.test", `covers x.a.test: add "GET x.a.test"`},
		{"*.a.test;GET x.a.test", "*.a.test;GET x.a.test/y", ""},
		{"*.a.test;GET x.a.test", "GET *.a.test", ""},
		{"tcp://*.a.test:443;x.a.test", "tcp://*.a.test:443", "covers x.a.test"},

		{"tcp://192.0.2.0/24:5432;tcp://192.0.2.7:5432", "tcp://192.0.2.0/24:5432", ""},
		{"tcp://192.0.2.0/24:5432", "tcp://192.0.2.0/23:5432", wider},
		{"tcp://192.0.2.0/24:5432", "tcp://192.0.2.0/24:22", wider},
		{"tcp://0.0.0.0/0:443", "tcp://192.0.2.0/24:443", wider},
		{"tcp://0.0.0.0/0:443", "tcp://192.0.2.7:443", wider},
		{"tcp://0.0.0.0/0:443", "tcp://a.test:443", wider},
	} {
		_, err := narrowEgress(rules(t, strings.Split(c.most, ";")...), strings.Split(c.wanted, ";"))
		wantError(t, c.wanted+" under "+c.most, err, c.fault)
	}
}

// Whatever set of rules is accepted, the guest's own matcher lets through no more than under the ceiling.
func TestNoAcceptedRulesPermitMore(t *testing.T) {
	texts := []string{"*.a.test", "GET *.a.test", "x.a.test", "GET x.a.test", "POST x.a.test/p", "tcp://x.a.test:443", "*.a.test/p"}
	subsets := [][]string{}
	for i, a := range texts {
		for _, b := range texts[i:] {
			subsets = append(subsets, []string{a, b})
		}
	}
	permits := func(all []manifest.Egress, host, method, path string, raw bool) bool {
		return slices.ContainsFunc(manifest.Match(all, host, 443), func(e manifest.Egress) bool { return e.IsHTTP() != raw && e.Permits(method, path) })
	}
	accepted := 0
	for _, most := range subsets {
		ceiling := rules(t, most...)
		for _, wanted := range subsets {
			got, err := narrowEgress(ceiling, wanted)
			if err != nil {
				continue
			}
			accepted++
			for i := range 16 {
				host, method, path, raw := []string{"x.a.test", "y.a.test"}[i&1], []string{"GET", "POST"}[i>>1&1], []string{"/", "/p"}[i>>2&1], i>>3 == 1
				if permits(got, host, method, path, raw) && !permits(ceiling, host, method, path, raw) {
					t.Errorf("%q under %q permits %s %s%s", wanted, most, method, host, path)
				}
			}
		}
	}
	if accepted < len(subsets) {
		t.Errorf("only %d were accepted", accepted)
	}
}

func testCeiling(t *testing.T) grant {
	dir := t.TempDir()
	check(t, os.WriteFile(filepath.Join(dir, "data"), nil, 0o600))
	g, err := newCeiling(t.Context(), noVMs(t), launcher.Job{
		Platform: attest.SimSNP, Limits: launcher.Limits{CPUs: 2, Timeout: time.Minute},
		Inputs:  []launcher.Input{{Path: filepath.Join(dir, "data"), ReadOnly: true}, {Path: dir, Name: "work"}},
		Secrets: []launcher.Secret{{Name: "salt", Value: []byte("pepper")}, {Name: "key", Value: []byte("hunter2")}, {Name: "index", Value: []byte("x")}},
		Network: launcher.Network{
			Allow: rules(t, "api.test", "docs.test"), Packages: launcher.Packages{Pip: &launcher.PackageIndex{URL: "https://index.test/simple"}},
			Credentials: []manifest.Credential{{Secret: "key", Host: "API.test"}, {Secret: "index", Host: "index.test"}},
		},
	}, map[string]string{"node": dir})
	check(t, err)
	return g
}

func narrowed(t *testing.T, g grant, arguments string) (grant, error) {
	var w wish
	check(t, json.Unmarshal([]byte(arguments), &w))
	return g.narrow(w)
}

func TestAWishOnlyNarrows(t *testing.T) {
	ceiling := testCeiling(t)
	before := string(encode(ceiling.terms()))
	for arguments, want := range map[string]string{
		`{}`:                             `"secrets":["salt","key","index"],"credentials":["key=API.test","index=index.test"],"cpus":2,"memory_mb":1024,"disk_mb":512,"pids":1024,"timeout_seconds":60`,
		`{"image":"node"}`:               `"image":"node"`,
		`{"allow":["docs.test"]}`:        `"secrets":["salt","index"],"credentials":["index=index.test"]`,
		`{"allow":[],"packages":false}`:  `"allow":[],"packages":false,"secrets":["salt"],"cpus"`,
		`{"secrets":["key"]}`:            `"secrets":["key"],"credentials":["key=API.test"]`,
		`{"secrets":[]}`:                 `"secrets":[],"cpus"`,
		`{"memory_mb":512,"cpus":1}`:     `"cpus":1,"memory_mb":512,"disk_mb":256`,
		`{"pids":9,"timeout_seconds":1}`: `"pids":9,"timeout_seconds":1}`,
	} {
		g, err := narrowed(t, ceiling, arguments)
		if got := string(encode(g.terms())); err != nil || !strings.Contains(got, want) {
			t.Errorf("%s gives %s, %v; want %s", arguments, got, err, want)
		}
		if _, _, err := noVMs(t).Check(t.Context(), g.job); err != nil {
			t.Errorf("%s gives a job at fault: %v", arguments, err)
		}
	}
	for arguments, want := range map[string]string{
		`{"image":"` + ceiling.images["node"] + `"}`: "the choices are default, node",
		`{"image":""}`:                          "the choices are default, node",
		`{"secrets":["other"]}`:                 "the choices are salt, key, index",
		`{"secrets":["salt=@/etc/hostname"]}`:   "the choices are",
		`{"secrets":["key"],"allow":[]}`:        "only ever sent to API.test",
		`{"cpus":3}`:                            `"cpus" is 3, and must be from 1 to 2`,
		`{"memory_mb":1025}`:                    "from 1 to 1024",
		`{"memory_mb":17592186044417}`:          "from 1 to 1024",
		`{"disk_mb":513}`:                       "from 1 to 512",
		`{"pids":-1}`:                           "from 1 to 1024",
		`{"timeout_seconds":0}`:                 "from 1 to 60",
		`{"timeout_seconds":18446744073709552}`: "from 1 to 60",
	} {
		_, err := narrowed(t, ceiling, arguments)
		wantError(t, arguments, err, want)
	}
	if after := string(encode(ceiling.terms())); after != before || strings.Contains(after, os.TempDir()) || strings.Contains(after, "hunter2") {
		t.Errorf("the ceiling was %s, and is shown as %s", before, after)
	}
}

func TestWhatWasGivenUpStaysSo(t *testing.T) {
	first, err := narrowed(t, testCeiling(t), `{"allow":[],"packages":false,"secrets":[],"memory_mb":512,"timeout_seconds":5}`)
	check(t, err)
	for _, arguments := range []string{
		`{"allow":["api.test"]}`, `{"packages":true}`, `{"secrets":["salt"]}`, `{"memory_mb":513}`, `{"disk_mb":257}`, `{"timeout_seconds":6}`, `{"image":"node"}`,
	} {
		_, err := narrowed(t, first, arguments)
		wantError(t, arguments, err, "argument "+arguments[1:strings.Index(arguments, ":")])
	}
	if job := first.restoring(launcher.Origin{}); !job.From.FilesOnly || !reflect.DeepEqual(job.Inputs, first.job.Inputs[:1]) {
		t.Errorf("a restore has %+v and the inputs %+v", job.From, job.Inputs)
	}
}
