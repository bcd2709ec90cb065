package policies

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/policies/internal/platforms"
)

func readDoc(t *testing.T, name string) string {
	t.Helper()
	data, err := os.ReadFile("../docs/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func TestTheManualsExamplesWork(t *testing.T) {
	blocks := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllStringSubmatch(readDoc(t, "reference/policies.md"), -1)
	if len(blocks) != 3 {
		t.Fatalf("found %d examples, want a policy, a rule and tests", len(blocks))
	}
	rule := "\n    " + strings.ReplaceAll(strings.TrimSpace(blocks[1][1]), "\n", "\n    ")
	p := mustParse(t, strings.Replace(blocks[0][1], "  snp:\n", "  snp:"+rule+"\n", 1)+blocks[2][1])
	if got := fmt.Sprint(p.Test(t.Context(), ".", nil), p.Warnings(today)); got != "[{the monthly run <nil>} {other code on the path <nil>}] []" {
		t.Errorf("tests and warnings: %s", got)
	}
	r := authentic(attest.SNP)
	r.Claims.SNP.SMTEnabled = true
	wantVerdict(t, p.Appraise(r, Expect{Time: today}), "rule manifest", "multithreading")
}

func TestEveryCheckOfTheVerifierHasPlainWords(t *testing.T) {
	source, err := os.ReadFile("../attest/result.go")
	if err != nil {
		t.Fatal(err)
	}
	names := regexp.MustCompile(`\bCheck\w+ += "(\w+)"`).FindAllStringSubmatch(string(source), -1)
	_, known := platforms.CheckNames()
	if len(names) < len(known) {
		t.Fatalf("found only %d names of checks", len(names))
	}
	for _, m := range names {
		if !slices.Contains(known, m[1]) && m[1] != attest.CheckDebug {
			t.Errorf("no format lists %s among its verifierChecks", m[1])
		}
	}
}

func TestEveryCheckIsDocumented(t *testing.T) {
	text := readDoc(t, "reference/verifying.md")
	_, ofVerifier := platforms.CheckNames()
	for _, name := range knownChecks {
		if !slices.Contains(ofVerifier, name) && !strings.Contains(text, "`"+name+"`") {
			t.Errorf("docs/reference/verifying.md does not describe the check %s", name)
		}
	}
}
