package policies

import (
	"encoding/json"
	"reflect"
	"strings"
	"testing"
	"unicode"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/policies/internal/platforms"
	"github.com/cloister/cloister/test/fuzztest"
)

// readOrExplain returns nil for text that is refused, in lines that name the file and are safe to print.
func readOrExplain(t *testing.T, text string) *Policy {
	p, err := Parse("p.yaml", []byte(text))
	if err == nil {
		return p
	}
	if message := err.Error(); !strings.HasPrefix(message, "p.yaml") || strings.ContainsFunc(message, func(r rune) bool { return r != '\n' && r != '\t' && unicode.IsControl(r) }) {
		t.Fatalf("the fault is given as %q", message)
	}
	return nil
}

// A section of a policy, being short, is changed to more purpose than a whole file.
// Nothing is accepted that the text does not name.
func FuzzMachines(f *testing.F) {
	hex := strings.Repeat("a1", 48)
	for _, seed := range []string{
		"snp:\n  measurements: [" + hex + "]\n  products: {Genoa: {min_tcb: {bootloader: 10, tee: 1, snp: 0x17, microcode: 84}, min_launch_tcb: any}}\n  vmpl: [0, 1]",
		"sim-snp: &a {measurements: any, products: any, allow: [debug, missing_crl], chips: c2:c2:c2:c2:c2:c2:c2:c2}\nsnp: *a",
		"tdx:\n  measurements: any\n  products: [Emerald Rapids]\n  tcb_statuses: [UpToDate, OutOfDate]\n  advisories: [INTEL-SA-1]\n  min_evaluation_number: 18",
		"tdx: {products: any, measurements: {mrtd: " + hex + ", rtmr0: any, rtmr1: " + hex + ", rtmr2: " + hex + "}, allow: stock_kernel}",
		"snp: {measurements: any, products: any, rules: [{says: ecc, cel: \"claims.snp.ecc_enabled || !claims.debug\"}]}",
		"tpm: {measurements: [{pcr0: " + hex + "}], roots: x, allow: sha1}",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, section string) {
		p := readOrExplain(t, "version: 1\nmanifest: any\nplatforms:\n "+strings.ReplaceAll(section, "\n", "\n "))
		if p == nil {
			return
		}
		p.Warnings(today)
		names := func(word string) bool {
			return strings.Contains(strings.ToLower(section), word) || strings.Contains(section, `\`)
		}
		for _, platform := range platforms.All() {
			r := authentic(platform)
			accepts := func() bool { return p.Appraise(r, Expect{Time: today}).Accepted }
			if !accepts() {
				continue
			}
			if !names(string(platform)) {
				t.Fatalf("%s is accepted", platform)
			}
			if r.Claims.Debug = true; platform != attest.TPM && accepts() && !names("debug") {
				t.Fatal("a debug guest is accepted")
			}
			if r.Claims.Debug, r.Checks[0].OK = false, false; accepts() {
				t.Fatal("a bad signature is accepted")
			}
		}
	})
}

// Conditions stay closed, and mean the same however the file is saved or stored.
func FuzzConditions(f *testing.F) {
	const open = "image: any\ncommand: any\nlimits: any\nenv: any\ninputs: any\nsecrets: any\nrecipients: any\n"
	hex := strings.Repeat("f1", 32)
	for _, seed := range []string{
		open + "interactive: yes\nterminal: true\nrestore: true\nworkdir: [unset, /a]\nwritable: [/opt]\nlabels: {a: [b, unset]}\nskip_entrypoint: any",
		open + "egress:\n- a.test:443\n- {to: '*.b.test:80', host_visible: true, methods: [get], path: /v1}\nnetwork: {credentials: {t: {host: a.test, header: k}}, max_upload: any}",
		open + "packages:\n  pip: {index: 'https://a.test/', allow: [a*], deny: b, hosts: c.test, trust: d, min_age: 7d}",
		open + "rules: [{says: few, cel: 'size(manifest.input_names) <= 4 && manifest.env[\"MODE\"].matches(\"^s\")'}]",
		strings.Replace(open, "inputs: any", "inputs:\n- {code: redact.py, digest: "+hex+"}\n- data: '*.csv'\n- {sealed: s, key: k, broker: "+hex+", folder: true, optional: true}", 1),
		strings.Replace(open, "limits: any", "limits: {cpus: 1, memory: {min: 512M, max: 2GiB}, disk: any, pids: {max: 1024}, timeout: {min: 10m}, max_output: unset}", 1),
		strings.Replace(open, "command: any", "command: [[python3, redact.py], []]", 1),
	} {
		f.Add(seed, "")
	}
	f.Add(open, "expires: 2031-01-01T00:00:00+02:00\nrelease: {delivery: 'header:a.test', max: 3}")
	f.Add(open, "tests:\n- {accept: a, job: {command: [sh], env: {A: b}, inputs: [c.csv], limits: {cpus: 2}}}\n- {refuse: b, like: a, job: {egress: ['a.test:443']}, because: manifest_egress}")
	f.Fuzz(func(t *testing.T, conditions, rest string) {
		text := "version: 1\nplatforms: {snp: {measurements: any, products: any}}\nmanifest:\n " + strings.ReplaceAll(conditions, "\n", "\n ") + "\n" + rest
		p := readOrExplain(t, text)
		if p == nil {
			return
		}
		p.Warnings(today)
		r, job := authentic(attest.SNP), reviewedJob()
		want := launch(t, r, job)
		verdict := p.Appraise(r, want)

		stored := new(Policy)
		data, err := json.Marshal(p)
		fuzztest.Must(t, err)
		fuzztest.Must(t, json.Unmarshal(data, stored))
		others := []*Policy{stored}
		if !strings.Contains(text, "\r") {
			others = append(others, mustParse(t, "\ufeff"+strings.ReplaceAll(text, "\n", "\r\n")))
		}
		for _, other := range others {
			if again := other.Appraise(r, want); !reflect.DeepEqual(again.Checks, verdict.Checks) {
				t.Fatalf("got %+v, and then %+v", verdict.Checks, again.Checks)
			}
		}

		job.Manifest.Interactive = true
		if p.Restricts() && p.Appraise(r, launch(t, r, job)).Accepted && !strings.Contains(text, "interactive") && !strings.Contains(text, `\`) {
			t.Fatal("an interactive job is accepted")
		}
	})
}
