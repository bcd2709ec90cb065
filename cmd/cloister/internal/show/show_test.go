package show

import (
	"encoding/json"
	"strings"
	"testing"
	"unicode"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/policies"
)

func TestHostileTextStaysText(t *testing.T) {
	const hostile = "é\x1b[2J\u009b\u202e\U000e0001\x7f\r\t\naccepted\n"
	claims := attest.Claims{Product: hostile, Advisories: []string{hostile}, SNP: &attest.SNPClaims{CertCSPID: hostile}}
	v := policies.Verdict{Platform: attest.SNP, Claims: claims, Notes: []string{hostile}, Checks: []attest.Check{
		{Name: hostile, OK: true, Actual: hostile}, {Name: hostile, Expected: hostile, Actual: hostile, Hint: hostile},
	}}
	var checklist, table, script strings.Builder
	for _, err := range []error{Verdict(&checklist, v), Claims(&table, claims), printable.JSON(&script, v)} {
		if err != nil {
			t.Fatal(err)
		}
	}
	for _, text := range []string{checklist.String(), table.String(), script.String()} {
		if strings.ContainsFunc(text, func(r rune) bool { return r != '\n' && !unicode.IsGraphic(r) }) ||
			strings.Contains(text, "\naccepted") || !strings.Contains(text, "é") {
			t.Errorf("got %q", text)
		}
	}
	var back policies.Verdict
	if err := json.Unmarshal([]byte(script.String()), &back); err != nil || back.Claims.Product != hostile {
		t.Errorf("JSON gives back %q, %v", back.Claims.Product, err)
	}
}
