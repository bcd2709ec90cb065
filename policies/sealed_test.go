package policies_test

import (
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/policies"
)

func sealedPolicy(inputs, tests string) (*policies.Policy, error) {
	text := "version: 1\nplatforms: {sim-snp: {measurements: any, products: any}}\n" +
		"manifest: {image: any, command: any, limits: any, inputs: " + inputs + "}\n" + tests
	return policies.Parse("p", []byte(strings.NewReplacer("ONE", strings.Repeat("11", 32), "TWO", strings.Repeat("22", 32)).Replace(text)))
}

func TestSealedInputs(t *testing.T) {
	const free, pinned = "{sealed: a, key: k, broker: ONE}", "{sealed: a, key: k, broker: ONE, digest: ONE}"
	for _, c := range []struct{ verdict, condition, input string }{
		{"accept", free, "{name: a, key: k, broker: ONE}"},
		{"refuse", free, "{name: a}"},
		{"refuse", free, "{name: b, key: k, broker: ONE}"},
		{"refuse", free, "{name: a, key: other, broker: ONE}"},
		{"refuse", free, "{name: a, key: k, broker: TWO}"},
		{"refuse", free, "{name: a, key: k, broker: ONE, folder: true}"},
		{"refuse", free, "{name: a, key: k, broker: ONE, executable: true}"},
		{"accept", "{sealed: '*.csv', key: k, broker: ONE, folder: true}", "{name: a.csv, key: k, broker: ONE, folder: true}"},
		{"accept", pinned, "{name: a, key: k, broker: ONE, digest: ONE}"},
		{"refuse", pinned, "{name: a, key: k, broker: ONE, digest: TWO}"},
		{"refuse", "{sealed: a, key: k, broker: ONE, digest: ONE, folder: true}", "{name: a, key: k, broker: ONE, digest: TWO, folder: true}"},
		{"accept", "{code: a, digest: ONE}", "{name: a, digest: ONE}"},
		{"refuse", "{code: a, digest: ONE}", "{name: a, digest: ONE, key: k, broker: ONE}"},
		{"refuse", "{data: a}", "{name: a, key: k, broker: ONE}"},
	} {
		test := "tests:\n- " + c.verdict + ": it\n  job: {inputs: [" + c.input + "]}\n"
		if c.verdict == "refuse" {
			test += "  because: manifest_inputs\n"
		}
		p, err := sealedPolicy(c.condition, test)
		if err != nil {
			t.Fatal(err)
		}
		if result := p.Test(t.Context(), "", nil)[0]; result.Err != nil {
			t.Errorf("%s does not %s %s: %+v", c.condition, c.verdict, c.input, result)
		}
	}
}

func TestSealedConditionsAtFault(t *testing.T) {
	for condition, want := range map[string]string{
		"{sealed: a, broker: ONE}":                  "name of the sealing key",
		"{sealed: a, key: '', broker: ONE}":         "name of the sealing key",
		"{sealed: a, key: k}":                       "public key of the broker",
		"{data: a, key: k, broker: ONE}":            `belong with "sealed`,
		"{sealed: a, data: a, key: k, broker: ONE}": "give either",
	} {
		if _, err := sealedPolicy(condition, ""); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", condition, err, want)
		}
	}
}

func TestInputsThatCanBeSwappedAreWarnedOf(t *testing.T) {
	for second, want := range map[string]bool{"k": true, "other": false} {
		p, err := sealedPolicy("[{sealed: a, key: k, broker: ONE}, {sealed: b, key: "+second+", broker: ONE, digest: ONE}]", "")
		if err != nil {
			t.Fatal(err)
		}
		if warnings := strings.Join(p.Warnings(time.Now()), "\n"); strings.Contains(warnings, "can stand in for") != want {
			t.Errorf("with the second under %q: %s", second, warnings)
		}
	}
}
