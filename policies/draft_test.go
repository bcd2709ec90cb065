package policies

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/measure"
)

func render(t *testing.T, d Draft) string {
	t.Helper()
	d.Expires = today.AddDate(1, 0, 0)
	text, err := d.Render()
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func TestTemplatesAcceptNothingAsShipped(t *testing.T) {
	for _, name := range []string{"production", "regulated", "ci"} {
		if _, err := Load(name + ".yaml"); err == nil || !strings.Contains(err.Error(), `is a template, and accepts nothing until each FILL-IN is replaced`) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestDraftAcceptsItsJobAlone(t *testing.T) {
	for _, template := range []string{"production", "regulated"} {
		for _, platform := range []attest.Platform{attest.SNP, attest.TDX} {
			r := authentic(platform)
			text := render(t, Draft{Template: template, Platform: platform, Seen: &r.Claims, Job: reviewedJob(), Data: []string{"patients.csv"}})
			p := mustParse(t, text)
			if weak := p.Warnings(today); len(weak) > 0 || strings.Contains(text, "9999") {
				t.Errorf("warnings %q, or the digest of data, in:\n%s", weak, text)
			}
			if got := fmt.Sprint(p.Test(t.Context(), ".", nil)); strings.Count(got, "<nil>") != 3 {
				t.Errorf("its tests give %s", got)
			}
			j := reviewedJob()
			j.Manifest.Inputs[1].Content = j.Disclosure.Commit(fileDigest(3))
			wantVerdict(t, p.Appraise(r, launch(t, r, j)), "", "")

			j.Manifest.Inputs[0].Content = j.Disclosure.Commit(fileDigest(3))
			j.Manifest.Recipients, j.Manifest.Interactive = nil, true
			r.Claims.Measurement[0]++
			wantVerdict(t, p.Appraise(r, launch(t, r, j)), "measurement manifest_inputs manifest_recipients manifest_interactive", "redact.py")
		}
	}
}

func TestDraftKeepsTextAsText(t *testing.T) {
	j := reviewedJob()
	m := j.Manifest
	m.SkipEntrypoint, m.Interactive, m.Terminal, m.WorkDir, m.Labels = true, true, true, "/a b", map[string]string{}
	m.Egress = []manifest.Egress{
		{Host: "::1", Port: 1, HostVisible: true}, {Host: "10.0.0.0/8", Port: 5432, HostVisible: true},
		{Host: "*.example.com", Port: 443, HostVisible: true}, {Host: "example.com", Port: 443, Methods: []string{"GET"}, Path: "/v1/"},
	}
	m.Writable = []string{"/var/cache"}
	m.Network = manifest.Network{
		Roots: [][]byte{[]byte("a certificate")}, MaxUpload: 1 << 20, MaxDownload: 12345,
		Credentials: []manifest.Credential{{Secret: "salt", Host: "example.com", Header: "x-api-key"}},
		Packages:    manifest.Packages{Pip: manifest.Index{URL: "https://pypi.org/simple/", Allow: []string{"numpy"}}},
	}
	m.Limits.TimeoutMS, m.Limits.Memory = 1500, 1<<30+1
	for i, text := range []string{
		"", "any", "unset", "FILL-IN", "~", "null", "012", "a: b", "a:", "# x", "x\nmanifest: any", "'\"\\", "*x", "&x", "!x", "<<", "[a, b]", " é ",
		"“x”", "\x1b[2J\u0085\u2028\u202e", "\t", "image: FILL-IN\n", "$1",
	} {
		m.Command = append(m.Command, text)
		j.setEnv(fmt.Sprint("V", i), text)
		if text != "" {
			m.Labels[text] = text
			j.addInput(text, treeDigest(1))
		}
	}
	j.addInput("run", fileDigest(1)).Executable = true
	r := authentic(attest.SNP)
	p := mustParse(t, render(t, Draft{Platform: attest.SNP, Seen: &r.Claims, Job: j, Data: []string{"a: b"}}))
	wantVerdict(t, p.Appraise(r, launch(t, r, j)), "", "")
	for _, result := range p.Test(t.Context(), ".", nil) {
		if result.Err != nil {
			t.Errorf("%s: %v", result.Name, result.Err)
		}
	}
	j.setEnv("V1", "other")
	wantVerdict(t, p.Appraise(r, launch(t, r, j)), "manifest_env", "V1")
}

func TestDraftDoesNotLearnWhatTheBaselineRefuses(t *testing.T) {
	snp, tdx := authentic(attest.SNP), authentic(attest.TDX)
	snp.Claims.Debug, snp.Claims.SNP.VMPL = true, 0xffffffff
	snp.Claims.SNP.CommittedTCB.SNP--
	tdx.Claims.TCBStatus = attest.OutOfDate
	for r, want := range map[*attest.Result]string{snp: "debug vmpl", tdx: "tcb"} {
		p := mustParse(t, render(t, Draft{Platform: r.Platform, Seen: &r.Claims}))
		wantVerdict(t, p.Appraise(r, Expect{Time: today}), want, "refused")
	}
}

func TestDraftMarksWhatItCannotKnow(t *testing.T) {
	register, unsealed := repeat(1, 48), reviewedJob()
	unsealed.Manifest.Recipients = nil
	for want, d := range map[string]Draft{
		"products: FILL-IN":   {Platform: attest.SNP, Measurement: measure.Measurement{Digest: register}},
		"rtmr0: FILL-IN":      {Platform: attest.TDX, Measurement: measure.Measurement{Digest: register, RTMRs: [][]byte{nil, register, register}}},
		"roots: FILL-IN":      {Platform: attest.TPM, Seen: &authentic(attest.TPM).Claims},
		"- FILL-IN":           {Platform: attest.SimSNP},
		"recipients: FILL-IN": {Platform: attest.SimSNP, Measurement: measure.Measurement{Digest: register}, Template: "regulated", Job: unsealed},
		"image: FILL-IN":      {Platform: attest.SimSNP, Measurement: measure.Measurement{Digest: register}, Template: "regulated"},
	} {
		text := render(t, d)
		if _, err := Parse("p.yaml", []byte(text)); !strings.Contains(text, want) || !strings.Contains(fmt.Sprint(err), "is a template") {
			t.Errorf("want %q, and a fault that is not %v, in:\n%s", want, err, text)
		}
	}
}

func TestDraftRefusals(t *testing.T) {
	online, live, withheld := reviewedJob(), reviewedJob(), reviewedJob()
	online.Manifest.Egress = []manifest.Egress{{Host: "example.com", Port: 443}}
	live.Manifest.Interactive = true
	withheld.Disclosure = nil
	for _, c := range []struct {
		draft Draft
		want  string
	}{
		{Draft{Platform: attest.SimSNP, Template: "production"}, "never allows simulated"},
		{Draft{Platform: attest.SNP, Template: "ci"}, "is for simulated evidence"},
		{Draft{Platform: attest.SNP, Template: "prod"}, `no template "prod"`},
		{Draft{Platform: "sgx"}, `no platform "sgx"`},
		{Draft{Platform: attest.SNP, Template: "regulated", Job: online}, "has no egress"},
		{Draft{Platform: attest.SNP, Template: "regulated", Job: live}, "is not interactive"},
		{Draft{Platform: attest.SNP, Job: withheld}, "withheld"},
		{Draft{Platform: attest.SNP, Job: reviewedJob(), Data: []string{"x.csv"}}, "inputs are: redact.py, patients.csv"},
		{Draft{Platform: attest.SNP, Data: []string{"x.csv"}}, "there is no job"},
	} {
		if _, err := c.draft.Render(); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}

func TestWarnings(t *testing.T) {
	usual := mustParse(t, fixture(t)).Warnings(today)
	for i, want := range []string{"SWHardeningNeeded has known", "platforms.tpm: hides nothing from the host, who may choose it", `the folder "scans"`, `the value of "token"`, "host_visible"} {
		if len(usual) != 5 || !strings.Contains(usual[i], want) {
			t.Fatalf("the fixture gives %q, want %q", usual, want)
		}
	}
	for _, c := range [][3]string{
		{"expires: 2031-01-01", "", "expires: is not set"},
		{"2031-01-01", today.Format(time.DateOnly), "refuses everything"},
		{"2031-01-01", "2030-06-20", "will refuse everything"},
		{"platforms:", "platforms:\n  sim-tdx: {measurements: any, products: any, min_evaluation_number: 1}", "accepts any software"},
		{"platforms:", "platforms:\n  sim-snp: {measurements: any, products: any}", "sets no minimum firmware"},
		{"{bootloader: 10, tee: 1, snp: 23, microcode: 84}", "any", "Genoa has no minimum firmware"},
		{"vmpl: 0", "vmpl: [0, 2]", "VMPL above 0"},
		{"allow: []", "allow: debug", "allowing debug lets the host read"},
		{"rtmr0: " + strings.Repeat("10", 48), "rtmr0: any", "ACPI"},
		{"pcr0:", "pcr16:", "leaves the boot open"},
		{"pcr7:", "pcr23:", "leaves the boot open"},
		{"min_evaluation_number: 18", "", "older collateral"},
		{"image: " + strings.Repeat("e1", 32), "image: any", "manifest.image: any"},
		{"BATCH: any", "PYTHONPATH: any", `"PYTHONPATH" lets`},
		{`"*.csv"`, "sitecustomize.py", "looks like code"},
		{`"*.csv"`, `"*.PY"`, "looks like code"},
		{"[age1alpha, age1beta]", "any", "who reads the output"},
		{"[age1alpha, age1beta]", "[age1alpha, unset]", "unsealed"},
		{"interactive: false", "interactive: true", "manifest.interactive"},
	} {
		got := mustParse(t, fixture(t, c[0], c[1])).Warnings(today)
		if !slices.ContainsFunc(got, func(w string) bool { return strings.Contains(w, c[2]) && !slices.Contains(usual, w) }) {
			t.Errorf("%q gives %q, want %q", c[1], got, c[2])
		}
	}
}
