//go:build slow

package test

import (
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
)

// brokenClaims gives, for each check of the model, the claims of which one must
// fail without it.
var brokenClaims = map[string]string{
	"OWNER_GENUINE":      "data_reaches_only_our_guest",
	"OWNER_MEASUREMENT":  "data_reaches_only_our_guest",
	"OWNER_MANIFEST":     "data_reaches_only_our_guest",
	"OWNER_EXPORTER":     "data_reaches_only_our_guest",
	"OWNER_PIN":          "we_return_to_the_same_guest",
	"AGENT_MANIFEST":     "only_approved_code_has_the_secret",
	"AGENT_OWNER":        "our_job_runs_only_for_us",
	"AGENT_ONCE":         "each_run_has_a_logged_release",
	"AGENT_SIGNATURE":    "the_secret_is_the_brokers",
	"BROKER_GENUINE":     "attacker_never_has_the_secret|each_release_has_fresh_evidence",
	"BROKER_MEASUREMENT": "attacker_never_has_the_secret|each_release_has_fresh_evidence",
	"BROKER_MANIFEST":    "attacker_never_has_the_secret|each_release_has_fresh_evidence",
	"BROKER_POLICY":      "attacker_never_has_the_secret|each_release_has_fresh_evidence",
	"BROKER_KEY":         "attacker_never_has_the_secret|each_release_has_fresh_evidence",
	"BROKER_NONCE":       "each_release_has_fresh_evidence",
	"BROKER_SPEND":       "each_release_has_fresh_evidence",
}

// explore has spin visit every state of the model, or stop at a claim that fails.
func explore(t *testing.T, define string) (report string) {
	t.Helper()
	dir := t.TempDir()
	check(t, os.CopyFS(dir, os.DirFS("testdata/model")))
	for _, args := range [][]string{{"spin", "-D" + define, "-a", "exchange.pml"}, {"gcc", "-DSAFETY", "-w", "-o", "pan", "pan.c"}, {"./pan", "-n", "-w20"}} {
		cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
		cmd.Dir = dir
		out, err := cmd.CombinedOutput()
		if report = string(out); err != nil {
			t.Fatalf("%s: %v\n%s", args[0], err, out)
		}
	}
	return report
}

func TestTheModelOfTheExchange(t *testing.T) {
	if testing.Short() {
		t.Skip("compiles a model checker many times")
	}
	t.Parallel()
	report := explore(t, "WITHOUT=NONE")
	if !strings.Contains(report, "errors: 0") || strings.Contains(report, "not completed") || strings.Contains(report, "too small") {
		t.Fatalf("the search is incomplete, or a claim fails:\n%s", report)
	}
	t.Log(regexp.MustCompile(`\d+ states, stored`).FindString(report))

	fails := func(define, claims string) {
		if report := explore(t, define); !regexp.MustCompile("assertion violated (" + claims + ") ").MatchString(report) {
			t.Errorf("with %s, want %s to fail:\n%s", define, claims, report)
		}
	}
	fails("CONTROL", "no_honest_run_finishes")
	model, err := os.ReadFile("testdata/model/exchange.pml")
	check(t, err)
	checks := regexp.MustCompile(`checked\(([A-Z_]+),`).FindAllStringSubmatch(string(model), -1)
	if len(checks) != len(brokenClaims) {
		t.Fatalf("the model has %d checks, and %d are known", len(checks), len(brokenClaims))
	}
	for _, name := range checks {
		fails("WITHOUT="+name[1], brokenClaims[name[1]])
	}
}
