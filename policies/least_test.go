package policies

import (
	"strings"
	"testing"

	"github.com/cloister/cloister/attest"
)

func TestDraftRequiresEveryRecipient(t *testing.T) {
	r := authentic(attest.SNP)
	sealedTo := func(recipients ...string) *Job {
		j := reviewedJob()
		j.Manifest.Recipients = recipients
		return j
	}
	p := mustParse(t, render(t, Draft{Platform: r.Platform, Seen: &r.Claims, Job: sealedTo("age1alpha", "age1beta")}))
	wantVerdict(t, p.Appraise(r, launch(t, r, sealedTo("age1alpha", "age1beta"))), "", "")
	wantVerdict(t, p.Appraise(r, launch(t, r, sealedTo("age1beta"))), "manifest_recipients", `not sealed to "age1alpha"`)
	wantVerdict(t, p.Appraise(r, launch(t, r, sealedTo("age1alpha", "age1beta", "age1gamma"))), "manifest_recipients", "age1gamma")
	wantVerdict(t, p.Appraise(r, launch(t, r, sealedTo())), "manifest_recipients", "requires a recipient")
	// A plain list is still a choice.
	wantVerdict(t, mustParse(t, fixture(t)).Appraise(r, launch(t, r, sealedTo("age1beta"))), "", "")
}

func TestDraftWritesNoPrivateValue(t *testing.T) {
	r, j := authentic(attest.SNP), reviewedJob()
	j.setEnv("API_KEY", "canary")
	d := Draft{Platform: r.Platform, Seen: &r.Claims, Job: j, Private: []string{"API_KEY", "PYTHONPATH"}}
	text := render(t, d)
	p := mustParse(t, text)
	wantVerdict(t, p.Appraise(r, launch(t, r, j)), "", "")
	if strings.Contains(text, "canary") || !strings.Contains(text, "MODE: strict") || len(p.Needs(Job{Manifest: j.Manifest})) != 3 {
		t.Errorf("the private value is written or asked for, or the other is not:\n%s", text)
	}

	j.setEnv("PYTHONPATH", "canary")
	text = render(t, d)
	if _, err := Parse("p.yaml", []byte(text)); err == nil || strings.Contains(text, "canary") || !strings.Contains(text, "PYTHONPATH: FILL-IN") {
		t.Errorf("a variable that loads code is written or left free:\n%s", text)
	}
}

func TestDraftRequiresWhatTheFirmwareShowed(t *testing.T) {
	report := func(aliases bool, vectors ...attest.Bits) *attest.Result {
		r := authentic(attest.SNP)
		if r.Claims.SNP.AliasCheckComplete = aliases; vectors != nil {
			r.Claims.SNP.LaunchMitVector, r.Claims.SNP.CurrentMitVector = &vectors[0], &vectors[1]
		}
		return r
	}
	const launch, current = 0x3, 1<<63 | 0xb
	p := mustParse(t, render(t, Draft{Platform: attest.SNP, Seen: &report(true, launch, current).Claims}))
	for r, want := range map[*attest.Result]string{
		report(true, launch, current):     "",
		report(true, launch|4, current|4): "",
		report(false, launch, current):    "alias_check",
		report(true, 0x6, current):        "mitigations",
		report(true, launch, 0xb):         "mitigations",
		report(true):                      "mitigations",
	} {
		wantVerdict(t, p.Appraise(r, Expect{Time: today}), want, "")
	}

	if text := render(t, Draft{Platform: attest.SNP}); !strings.Contains(text, "alias_check: true") {
		t.Errorf("with no evidence, the alias check is not required:\n%s", text)
	}
	old := mustParse(t, render(t, Draft{Platform: attest.SNP, Seen: &report(false).Claims}))
	wantVerdict(t, old.Appraise(report(false), Expect{Time: today}), "", "")
	if weak := old.Warnings(today); !strings.Contains(weak[0], "alias_check: false") {
		t.Errorf("got the warnings %q", weak)
	}
}

func TestAPolicyAsksForIntelsEarlyDocuments(t *testing.T) {
	const line = "min_evaluation_number: 18"
	for want, p := range map[attest.TCBUpdate]*Policy{
		attest.EarlyUpdate:    mustParse(t, fixture(t)),
		attest.StandardUpdate: mustParse(t, fixture(t, line, line+"\n    tcb_update: standard")),
		"":                    Baseline(false),
	} {
		if got := p.Verifier(nil).TCBUpdate; got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
