package policies

import (
	"strings"
	"testing"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/measure"
)

// oneJob returns a policy that allows exactly one job, with each pair of edits, old then new, applied.
func oneJob(t *testing.T, edits ...string) *Policy {
	t.Helper()
	text := `version: 1
platforms: {sim-snp: {measurements: $MEASUREMENT, products: any}}
manifest:
  image: $HEX
  command: [python3, job.py]
  env: {MODE: strict}
  inputs:
    - {code: job.py, digest: $HEX}
    - {sealed: p.csv, key: k, broker: $HEX, digest: $HEX}
  secrets: {salt: $HEX}
  limits: {cpus: 1, memory: 1G, disk: 1G, pids: 9}
`
	for i := 0; i < len(edits); i += 2 {
		if edits[i] == "" {
			text += edits[i+1] + "\n"
		} else if !strings.Contains(text, edits[i]) {
			t.Fatalf("the policy has no %q", edits[i])
		} else {
			text = strings.Replace(text, edits[i], edits[i+1], 1)
		}
	}
	return mustParse(t, strings.NewReplacer("$HEX", digest32(0xe1).String(), "$OTHER", digest32(0xe2).String(), "$MEASUREMENT", strings.Repeat("a1", 48)).Replace(text))
}

func TestVariesInput(t *testing.T) {
	for want, cases := range map[bool][][]string{
		false: {
			{},
			{"", "  labels: any\n  owner: [$HEX, $OTHER]\n  recipients: [age1a, age1b]"},
			{"", "  egress: [\"a.test:443\"]\n  writable: /opt\n  workdir: /sandbox"},
		},
		true: {
			{"image: $HEX", "image: [$HEX, $OTHER]"},
			{"[python3, job.py]", "any"},
			{"[python3, job.py]", "[[a], [b]]"},
			{"strict", "[strict, unset]"},
			{"strict", "any"},
			{"{MODE: strict}", "any"},
			{"job.py, digest: $HEX", "job.py, digest: [$HEX, $OTHER]"},
			{"job.py, digest: $HEX", "job.py, digest: $HEX, optional: true"},
			{"code: job.py, digest: $HEX", "data: cohort.txt"},
			{"broker: $HEX, digest: $HEX", "broker: $HEX"},
			{"sealed: p.csv", `sealed: "*.csv"`},
			{"salt: $HEX", "salt: local"},
			{"salt: $HEX", "salt: [$HEX, unset]"},
			{"pids: 9", "pids: {min: 9, max: 10}"},
			{"pids: 9", "pids: 9, timeout: any"},
			{"{cpus: 1, memory: 1G, disk: 1G, pids: 9}", "any"},
			{"", "  workdir: [/a, /b]"},
			{"", "  skip_entrypoint: any"},
			{"", "  interactive: true"},
			{"", "  writable: any"},
			{"", `  packages: {pip: {index: "https://i.test/", allow: [pandas]}}`},
		},
	} {
		for _, edits := range cases {
			if got := oneJob(t, edits...).VariesInput(); got != want {
				t.Errorf("%q: got %v", edits, got)
			}
		}
	}
	if machinesOnly(t).VariesInput() {
		t.Error("a policy with no conditions is said to vary an input")
	}
}

func TestADraftVariesOnlyItsData(t *testing.T) {
	for _, data := range [][]string{nil, {"patients.csv"}} {
		text, err := Draft{Platform: attest.SimSNP, Measurement: measure.Measurement{Digest: repeat(1, 48)}, Job: reviewedJob(), Data: data}.Render()
		if err != nil {
			t.Fatal(err)
		}
		if got := mustParse(t, string(text)).VariesInput(); got != (data != nil) {
			t.Errorf("with the data %q: got %v", data, got)
		}
	}
}

func TestTheCapForEachSealedFile(t *testing.T) {
	for text, want := range map[string]uint64{"max: 3": 0, "max_per_file: any": 0, "max: 3, max_per_file: 7": 7} {
		if got := oneJob(t, "", "release: {"+text+"}").MaxReleasesPerFile(); got != want {
			t.Errorf("%s: got %d, want %d", text, got, want)
		}
	}
}
