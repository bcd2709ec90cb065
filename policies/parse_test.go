package policies

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/policies/internal/platforms"
)

func TestVersion1(t *testing.T) {
	p, err := Load("testdata/v1.yaml")
	if err != nil {
		t.Fatal(err)
	}
	if got := fmt.Sprint(p.Test(t.Context(), "testdata", nil)); got != "[{the monthly run <nil>} {a shell <nil>}]" {
		t.Errorf("its tests give %s", got)
	}
	if v := p.Verifier(nil); len(v.TPMRoots) != 1 || len(v.SimRoots) != 1 || v.TPMRoots[0].Subject.CommonName != "Test root" {
		t.Errorf("its verifier has roots %v and %v", v.TPMRoots, v.SimRoots)
	}
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	text := fixture(t)
	utf16 := func(order unicode.Endianness, bom unicode.BOMPolicy) string {
		encoded, err := unicode.UTF16(order, bom).NewEncoder().String(strings.ReplaceAll(text, "\n", "\r\n"))
		if err != nil {
			t.Fatal(err)
		}
		return encoded
	}
	a1 := strings.Repeat("a1", 48)
	for name, variant := range map[string]string{
		"BOM":                  "\ufeff" + text,
		"CRLF":                 strings.ReplaceAll(text, "\n", "\r\n"),
		"CR":                   strings.ReplaceAll(text, "\n", "\r"),
		"UTF-16":               utf16(unicode.LittleEndian, unicode.UseBOM),
		"UTF-16 big-endian":    utf16(unicode.BigEndian, unicode.UseBOM),
		"UTF-16 without BOM":   utf16(unicode.LittleEndian, unicode.IgnoreBOM),
		"Latin-1 comment":      "# gepr\xfcft\n" + text,
		"trailing tabs":        strings.ReplaceAll(text, "\n", " \t\n"),
		"tab after a colon":    fixture(t, "vmpl: 0", "vmpl:\t0"),
		"no final newline":     strings.TrimSpace(text),
		"document markers":     "---\n" + text + "...\n---\n",
		"upper-case hex":       regexp.MustCompile(`[0-9a-f]{32,}`).ReplaceAllStringFunc(text, strings.ToUpper),
		"0x":                   regexp.MustCompile(`[0-9a-f]{32,}`).ReplaceAllString(text, "0x$0"),
		"wrapped hex":          fixture(t, a1, a1[:48]+"\n        "+a1[48:]),
		"hex with colons":      fixture(t, a1, "a1"+strings.Repeat(":a1", 47)),
		"year first":           fixture(t, "2031-01-01", "2031/01/01"),
		"blank description":    fixture(t, "Redaction of patient records", ""),
		"leading zero":         fixture(t, "microcode: 84", "microcode: 084"),
		"hex number":           fixture(t, "microcode: 84", "microcode: 0x54"),
		"quoted version":       fixture(t, "version: 1\n", "version: \"1\"\n"),
		"words in either case": fixture(t, "Emerald Rapids", "emerald rapids", "[UpToDate", "[uptodate", "interactive: false", "interactive: No"),
	} {
		t.Run(name, func(t *testing.T) {
			p := mustParse(t, variant)
			// The TDX registers and the owner's key are digits that YAML would read as numbers.
			for _, platform := range []attest.Platform{attest.SNP, attest.TDX} {
				r := authentic(platform)
				wantVerdict(t, p.Appraise(r, launch(t, r, reviewedJob())), "", "")
			}
			r := authentic(attest.SNP)
			r.Claims.SNP.LaunchTCB.Microcode = 83
			wantVerdict(t, p.Appraise(r, launch(t, r, reviewedJob())), "tcb", "older")
		})
	}
}

// Each case spoils one place. The fault must be the only one, on the line that
// holds the marker "#!".
func TestFaults(t *testing.T) {
	a1, e1 := strings.Repeat("a1", 48), strings.Repeat("e1", 32)
	for _, c := range [][3]string{
		{"version: 1\n", "version: 2 #!\nnovelty: true\n", "reads version 1, not \"2\""},
		{"expires: 2031-01-01", "expire: 2031-01-01 #!", `unknown key "expire"; did you mean "expires"?`},
		{"expires: 2031-01-01", "colour: red #!", "the keys here are version, description"},
		{"expires: 2031-01-01", "expires: 01/02/2031 #!", "want a date such as"},
		{"expires: 2031-01-01", "expires: 0001-01-01 #!", "want a date such as"},
		{"expires: 2031-01-01", "expires: #!", "got nothing"},
		{"expires: 2031-01-01", "expires: 2031-01-01\nexpires: 2040-01-01 #!", `"expires" is already given on line 4`},
		{"\nmanifest:", "\n--- #!\nmanifest:", "a second document"},
		{"    measurements:", "    measurement: #!", `did you mean "measurements"?`},
		{"  snp:", "  SNP: #!", `did you mean "snp"?`},
		{a1, a1[1:] + " #!", "is 96 hex digits, and this has 95"},
		{a1, a1[:64] + " #!", "is 96 hex digits, and this has 64"},
		{a1, "g" + a1[1:] + " #!", "is not hex"},
		{a1, "any #!", "is not hex"},
		{a1, "“" + a1 + "” #!", "curly quote"},
		{"    vmpl: 0", "\tvmpl: 0 #!", "indented with a tab"},
		{"    vmpl: 0", "\u00a0\u00a0  vmpl: 0 #!", "no-break spaces"},
		{"    vmpl: 0", "    # harmless #!\u2028    vmpl: 3", "invisible character U+2028"},
		{"vmpl: 0", "vmpl:\u00a00 #!", "no-break spaces"},
		{"version: 1\n", "```yaml #!\nversion: 1\n", "Markdown fence"},
		{"{bootloader: 10, tee: 1, snp: 23, microcode: 84}", "Any #!", "any is in lower case"},
		{"vmpl: 0", "vmpl: 4 #!", "from 0 to 3"},
		{"vmpl: 0", "vmpl: [] #!", "the list is empty"},
		{"vmpl: 0", "<<: {vmpl: 3} #!", "write the keys out"},
		{"      Genoa:", "      Genua: #!", `did you mean "Genoa"?`},
		{"tee: 1, snp: 23, microcode: 84}", "tee: 1, snp: 23} #!", `"microcode" is missing`},
		{"microcode: 84}", "microcode: 256} #!", "from 0 to 255"},
		{"microcode: 84}", "microcode: 84, fmc: 1} #!", `unknown key "fmc"`},
		{strings.Repeat("c2", 8), "0000000000000000 #!", "pin nothing"},
		{"allow: []", "allow: [missing-crl] #!", `did you mean "missing_crl"?`},
		{"allow: []", "allow: [signature] #!", "want one of debug, migration, missing_crl"},
		{"cel: claims.snp.ecc_enabled", "cel: claims.snp.ecc #!", "undeclared reference"},
		{"cel: claims.snp.ecc_enabled", "cel: claims.tdx.perfmon #!", "undeclared reference"},
		{"cel: claims.snp.ecc_enabled", "cel: manifest.interactive #!", "undeclared reference"},
		{"cel: claims.snp.ecc_enabled", "cel: claims.snp.vmpl #!", "must give true or false"},
		{"cel: claims.snp.ecc_enabled", "cel: claims.snp.vmpl == '0' #!", "no matching overload"},
		{"cel: claims.snp.ecc_enabled", "cel: claims.product.matches('(') #!", "invalid matches argument"},
		{"cel: claims.snp.ecc_enabled", "cel: ! claims.debug #!", "in quotes"},
		{"cel: claims.snp.ecc_enabled", "cel: &r ! claims.debug #!", "in quotes"},
		{"cel: claims.snp.ecc_enabled", "cel: !claims.debug #!", "in quotes"},
		{"      - mrtd: ", "      - " + a1 + " #!\n      - mrtd: ", "MRTD alone covers only the firmware"},
		{"      - mrtd: ", "      - {mrtd: " + a1 + ", rtmr0: any, rtmr1: " + a1 + "} #!\n      - mrtd: ", `"rtmr2" is missing`},
		{"rtmr1: " + strings.Repeat("11", 48), "rtmr1: any #!", "is not hex"},
		{"[UpToDate, SWHardeningNeeded]", "[Revoked] #!", "want one of UpToDate"},
		{"[INTEL-SA-00615]", "[any] #!", "want an id such as"},
		{"simulator_roots: *root", "simulator_roots: root.pem #!", "want whole PEM certificates"},
		{"image: " + e1, "image: python:3.13 #!", "only the owner's claim"},
		{"image: " + e1, "image: sha256:" + e1 + " #!", "only the owner's claim"},
		{"- [python3, redact.py]", "- python3 redact.py #!", "one item for each word"},
		{"workdir: [unset, /sandbox]", "workdir: sandbox #!", "absolute path"},
		{"MODE: strict", "MODE: [strict, any] #!", `"any" stands alone`},
		{"MODE: strict", "MODE: str\xefct #!", "is not UTF-8"},
		{`- data: "*.csv"`, `- data: "*" #!`, "could match code"},
		{`- data: "*.csv"`, `- data: "a.*" #!`, "could match code"},
		{`- data: "*.csv"`, `- data: *.csv #!`, `quote text that starts with "*"`},
		{`- data: "*.csv"`, `- data: ../a.csv #!`, "within /sandbox"},
		{`- data: "*.csv"`, `- data: ./redact.py #!`, "listed twice"},
		{`- data: "*.csv"`, `- code: a.py #!`, `"digest" is missing`},
		{`- data: "*.csv"`, `- {data: a.py, digest: ` + e1 + `} #!`, `write "code:" to pin it`},
		{`- data: "*.csv"`, `- {optional: true} #!`, "give either"},
		{"- api.example.com:443", "- api.example.com #!", "want HOST:PORT"},
		{"- api.example.com:443", "- https://api.example.com #!", "want HOST:PORT"},
		{"[age1alpha, age1beta]", "[] #!", "the list is empty"},
		{"[age1alpha, age1beta]", "AGE-SECRET-KEY-1CANARY #!", "want a public age key"},
		{"interactive: false", "interactive: never #!", "want true or false"},
		{"terminal: false", "terminal: true #!", "a terminal is interactive"},
		{"{min: 512M, max: 2G}", "{min: 2G, max: 512M} #!", "min is above max"},
		{"{min: 512M, max: 2G}", "99999999999T #!", "want a whole size"},
		{"{min: 10m}", "600 #!", "want a time such as"},
		{"    like: the monthly run", "    like: the monthly run\n    at: 2030-01-01 #!", `applies only to a test with "evidence"`},
		{"tests:", "tests:\n  - {refuse: x, job: {}} #!", `"because" is missing`},
		{"tests:", "tests:\n  - {accept: x} #!", `give either "job" or "evidence"`},
		{"tests:", "tests:\n  - {job: {}} #!", "start each test with"},
		{"refuse: a shell", "refuse: the monthly run #!", "another test is called"},
		{"like: the monthly run", "like: the weekly run #!", "no earlier test"},
		{"because: manifest_command", "because: manifest_comand #!", `did you mean "manifest_command"?`},
	} {
		text := fixture(t, c[0], c[1])
		before, _, _ := strings.Cut(text, "#!")
		place := fmt.Sprintf("p.yaml:%d: ", strings.Count(before, "\n")+1)
		_, err := Parse("p.yaml", []byte(text))
		if err == nil || !strings.HasPrefix(err.Error(), place) || !strings.Contains(err.Error(), c[2]) ||
			strings.Contains(err.Error(), "\n") || strings.Contains(strings.ToLower(err.Error()), "canary") {
			t.Errorf("%q gives %v, want %s...%s", c[1], err, place, c[2])
		}
	}
}

func TestMissingExpectationsAreAllReported(t *testing.T) {
	for text, want := range map[string][]string{
		"description: x\n":                                                                       {`"version" is missing`, `"platforms" is missing`, `"manifest" is missing`},
		"version: 1\nplatforms: {}\nmanifest: {}\n":                                              {"platforms: is empty", `"image" is missing`, `"command" is missing`, `"limits" is missing`},
		"version: 1\nplatforms:\n  snp:\nmanifest:\n":                                            {"3: platforms.snp: want", "4: manifest: want"},
		"version: 1\nplatforms: {tpm: {}}\nmanifest: any":                                        {`"measurements" is missing`, `"roots" is missing`},
		"version: 1\nplatforms: {tdx: {}}\nmanifest: any":                                        {`"measurements" is missing`, `"products" is missing`},
		"version: 1\nplatforms: {snp: {measurements: [], products: {Milan: {}}}}\nmanifest: any": {"the list is empty", `"min_tcb" is missing`},
		"version: 1\nplatforms: {tpm: {measurements: [{}]}}\nmanifest: any":                      {"at least one PCR", `"roots" is missing`},
	} {
		_, err := Parse("p.yaml", []byte(text))
		lines := strings.Split(fmt.Sprint(err), "\n")
		for i := range want {
			if len(lines) != len(want) || !strings.Contains(lines[i], want[i]) {
				t.Errorf("%q gives\n%v\nwant %q", text, err, want)
				break
			}
		}
	}
}

func TestNotAPolicy(t *testing.T) {
	bomb := "a0: &a0 [x, x, x, x, x, x, x, x, x]\n"
	for i := range 12 {
		bomb += fmt.Sprintf("a%d: &a%[1]d [%s]\n", i+1, strings.Repeat(fmt.Sprintf("*a%d, ", i), 9))
	}
	for _, c := range [][2]string{
		{"", "is empty"},
		{"# nothing\n", "is empty"},
		{"just words", "is not a policy"},
		{"\x02\x00\x00\x00\x00\x00\x00\x00", "invisible character"},
		{bomb, "aliases expand too far"},
		{"a: &a [*a]", "aliases expand too far"},
		{"a: &a " + strings.Repeat("x", 500_000) + "\nb: [" + strings.Repeat("*a, ", 100) + "]", "aliases expand too far"},
		{"a: " + strings.Repeat("[", 100) + strings.Repeat("]", 100), "nested too deeply"},
		{strings.Repeat("#", 1<<20+1), "larger than 1M"},
	} {
		if _, err := Parse("p.yaml", []byte(c[0])); err == nil || !strings.Contains(err.Error(), c[1]) {
			t.Errorf("%.40q gives %v, want %q", c[0], err, c[1])
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(fixture(f))
	f.Add(withConditions(f, openConditions))
	f.Add("version: 1\nplatforms: {snp: {measurements: any, products: any}}\nmanifest: any")
	f.Fuzz(func(t *testing.T, text string) {
		p, err := Parse("p.yaml", []byte(text))
		if err != nil {
			return
		}
		p.Warnings(today)
		for _, platform := range platforms.All() {
			r := authentic(platform)
			r.Checks[0].OK = false
			if p.Appraise(r, launch(t, r, reviewedJob())).Accepted {
				t.Fatal("a policy accepts a bad signature")
			}
		}
	})
}
