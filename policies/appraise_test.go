package policies

import (
	"errors"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/attest/sim"
	"github.com/cloister/cloister/policies/internal/platforms"
)

func turin(c *attest.Claims, current, committed, launch uint8) {
	at := func(snp uint8) attest.TCB { return attest.TCB{FMC: 1, Bootloader: 1, TEE: 1, SNP: snp, Microcode: 71} }
	c.Product, c.SNP.ChipID = "Turin", append(repeat(0xc2, 8), repeat(0, 56)...)
	c.SNP.ReportedTCB, c.SNP.CurrentTCB, c.SNP.CommittedTCB, c.SNP.LaunchTCB = at(current), at(current), at(committed), at(launch)
}

func secondTD(c *attest.Claims) {
	c.Measurement, c.RTMRs = repeat(0xb1, 48), []attest.Hex{repeat(0x20, 48), repeat(0x21, 48), repeat(0x22, 48), repeat(0x23, 48)}
}

func TestClaims(t *testing.T) {
	type claims = attest.Claims
	p := machinesOnly(t)
	for platform, cases := range map[attest.Platform][]struct {
		name           string
		change         func(*claims)
		checks, reason string
	}{
		attest.SNP: {
			{"as listed", func(*claims) {}, "", ""},
			{"second measurement", func(c *claims) { c.Measurement = repeat(0xa2, 48) }, "", ""},
			{"other measurement", func(c *claims) { c.Measurement[47]++ }, "measurement", "refused: measurement is not in the policy"},
			{"no measurement", func(c *claims) { c.Measurement = nil }, "measurement", "measurement"},
			{"debug", func(c *claims) { c.Debug = true }, "debug", "allows debugging"},
			{"migration agent", func(c *claims) { c.SNP.MigrationAgent = true }, "migration", "allows migration"},
			{"other product", func(c *claims) { c.Product = "Milan" }, "product", "processor is not in the policy"},
			{"unknown product", func(c *claims) { c.Product = "" }, "product", "could not judge"},
			{"other chip", func(c *claims) { c.SNP.ChipID[63]++ }, "chip", "chip is not in the policy"},
			{"chip that starts like a short id", func(c *claims) { c.SNP.ChipID = repeat(0xc2, 64) }, "chip", "chip"},
			{"masked chip", func(c *claims) { c.SNP.ChipID = repeat(0, 64) }, "chip", "chip"},
			{"VMPL 1", func(c *claims) { c.SNP.VMPL = 1 }, "vmpl", "VMPL"},
			{"newer firmware", func(c *claims) { c.SNP.ReportedTCB.SNP++ }, "", ""},
			{"old reported", func(c *claims) { c.SNP.ReportedTCB.Bootloader-- }, "tcb", "older than"},
			{"old current", func(c *claims) { c.SNP.CurrentTCB.TEE-- }, "tcb", "older than"},
			{"old committed", func(c *claims) { c.SNP.CommittedTCB.SNP-- }, "tcb", "older than"},
			{"old launch", func(c *claims) { c.SNP.LaunchTCB.Microcode-- }, "tcb", "older than"},
			{"one part newer, one older", func(c *claims) { c.SNP.ReportedTCB.Microcode, c.SNP.ReportedTCB.SNP = 255, 22 }, "tcb", "older than"},
			{"each at its own floor", func(c *claims) { turin(c, 4, 3, 2) }, "", ""},
			{"below the committed floor", func(c *claims) { turin(c, 4, 2, 2) }, "tcb", "older than"},
			{"below the launch floor", func(c *claims) { turin(c, 4, 3, 1) }, "tcb", "older than"},
			{"old FMC", func(c *claims) { turin(c, 4, 3, 2); c.SNP.ReportedTCB.FMC = 0 }, "tcb", "older than"},
			{"rule", func(c *claims) { c.SNP.ECCEnabled = false }, "rule", "memory has error correction"},
			{"claims of another kind", func(c *claims) { c.SNP = nil }, "platform", "another platform"},
		},
		attest.TDX: {
			{"as listed", func(*claims) {}, "", ""},
			{"second measurement", secondTD, "", ""},
			{"mrtd", func(c *claims) { c.Measurement[0]++ }, "measurement", "measurement"},
			{"rtmr0", func(c *claims) { c.RTMRs[0][0]++ }, "measurement", "measurement"},
			{"rtmr1", func(c *claims) { c.RTMRs[1][0]++ }, "measurement", "measurement"},
			{"rtmr2", func(c *claims) { c.RTMRs[2][0]++ }, "measurement", "measurement"},
			{"rtmr3 unpinned", func(c *claims) { c.RTMRs[3][0]++ }, "", ""},
			{"rtmr3 pinned", func(c *claims) { secondTD(c); c.RTMRs[3][0]++ }, "measurement", "measurement"},
			{"halves of two measurements", func(c *claims) { c.RTMRs[2] = repeat(0x22, 48) }, "measurement", "measurement"},
			{"no registers", func(c *claims) { c.RTMRs = nil }, "measurement", "measurement"},
			{"debug", func(c *claims) { c.Debug = true }, "debug", "debugging"},
			{"migratable", func(c *claims) { c.TDX.Migratable = true }, "migration", "migration"},
			{"faults from the host", func(c *claims) { c.TDX.SEPTVEDisable = false }, "sept_ve", "inject faults"},
			{"service TD", func(c *claims) { c.TDX.MRServiceTD = repeat(1, 48) }, "service_td", "service TD"},
			{"other product", func(c *claims) { c.Product = "Sapphire Rapids" }, "product", "processor"},
			{"unknown product", func(c *claims) { c.Product = "" }, "product", "refused: processor"},
			{"other chip", func(c *claims) { c.TDX.PPID[0]++ }, "chip", "chip"},
			{"listed status and advisory", func(c *claims) { c.TCBStatus, c.Advisories = attest.SWHardeningNeeded, []string{"INTEL-SA-00615"} }, "", ""},
			{"new advisory", func(c *claims) { c.Advisories = []string{"INTEL-SA-00615", "INTEL-SA-01000"} }, "advisories", "does not accept INTEL-SA-01000"},
			{"out of date", func(c *claims) { c.TCBStatus = attest.OutOfDate }, "tcb", "status is OutOfDate"},
			{"no status", func(c *claims) { c.TCBStatus = "" }, "tcb", "could not judge"},
			{"old collateral", func(c *claims) { c.TDX.TCBEvaluationDataNumber = 17 }, "evaluation_number", "collateral is older"},
		},
		attest.TPM: {
			{"as listed", func(*claims) {}, "", ""},
			{"unpinned PCR", func(c *claims) { c.TPM.PCRs[4][0]++ }, "", ""},
			{"pinned PCR", func(c *claims) { c.TPM.PCRs[7][0]++ }, "measurement", "refused: measurement"},
			{"pinned PCR outside the quote", func(c *claims) { c.TPM.Selection = []int{0, 4} }, "measurement", "refused: measurement"},
			{"no values", func(c *claims) { c.TPM.PCRs = nil }, "measurement", "could not judge"},
			{"SHA-1 bank", func(c *claims) { c.TPM.Bank = "sha1" }, "hash", "SHA-1"},
			{"SHA-1 signature", func(c *claims) { c.TPM.SignatureHash = "sha1" }, "hash", "SHA-1"},
		},
	} {
		for _, c := range cases {
			t.Run(string(platform)+"/"+c.name, func(t *testing.T) {
				r := authentic(platform)
				c.change(&r.Claims)
				wantVerdict(t, p.Appraise(r, Expect{Time: today}), c.checks, c.reason)
			})
		}
	}
}

func TestEachWaiverLiftsOnlyItsOwnCheck(t *testing.T) {
	r := authentic(attest.TDX)
	r.Claims.Debug, r.Claims.TDX.Migratable, r.Claims.TDX.SEPTVEDisable, r.Claims.TDX.MRServiceTD = true, true, false, repeat(1, 48)
	r.Checks[2] = attest.Check{Name: attest.CheckCRLPresent, Undecided: true}
	all := []string{"crl_present", "debug", "migration", "sept_ve", "service_td"}
	for i, word := range []string{"missing_crl", "debug", "migration", "sept_ve", "service_td"} {
		v := machinesOnly(t, "  tdx:\n", "  tdx:\n    allow: ["+word+"]\n").Appraise(r, Expect{Time: today})
		wantVerdict(t, v, strings.Join(slices.Delete(slices.Clone(all), i, i+1), " "), "refused")
		if !strings.Contains(v.Notes[0], "policy allows") && !strings.HasPrefix(v.Notes[0], "tolerated: ") {
			t.Errorf("%s: notes %q do not mention the waiver", word, v.Notes)
		}
	}
}

func TestAdvisoriesOfAnAcceptedStatusMustBeListed(t *testing.T) {
	p, r := machinesOnly(t, "    advisories: [INTEL-SA-00615]\n", ""), authentic(attest.TDX)
	r.Claims.Advisories = []string{"INTEL-SA-00615"}
	wantVerdict(t, p.Appraise(r, Expect{Time: today}), "", "")
	r.Claims.TCBStatus = attest.SWHardeningNeeded
	wantVerdict(t, p.Appraise(r, Expect{Time: today}), "advisories", "INTEL-SA-00615")
}

func TestMismatchShowsTheRegisterThatDiffers(t *testing.T) {
	r := authentic(attest.TDX)
	r.Claims.RTMRs[1] = repeat(0xee, 48)
	refusal, _ := errors.AsType[*Refusal](machinesOnly(t).Appraise(r, Expect{Time: today}).Err())
	if c := refusal.Checks[0]; c.Expected != "rtmr1="+strings.Repeat("11", 48) || c.Actual != "rtmr1="+strings.Repeat("ee", 48) {
		t.Errorf("got %+v", c)
	}
}

func TestAuthenticity(t *testing.T) {
	strict, waiving := machinesOnly(t), machinesOnly(t, "allow: []", "allow: [missing_crl]")
	for _, c := range []struct {
		name           string
		policy         *Policy
		change         func(*attest.Result)
		checks, reason string
	}{
		{"bad signature", strict, func(r *attest.Result) { r.Checks[0].OK = false }, "signature", "refused: signature is not valid"},
		{"a check of a later verifier", strict, func(r *attest.Result) { r.Checks[1].OK, r.Checks[1].Name = false, "ak" }, "ak", "attestation key"},
		{"no checks", strict, func(r *attest.Result) { r.Checks = nil }, "signature", "not verified"},
		{"not genuine", strict, func(r *attest.Result) { r.Genuine = false }, "signature", "not verified"},
		{"simulated under a hardware name", strict, func(r *attest.Result) { r.Genuine, r.Simulated = false, true }, "platform", "refused (simulated)"},
		{"no CRL", strict, func(r *attest.Result) { r.Checks[2].OK, r.Checks[2].Undecided = false, true }, "crl_present", "could not judge: a revocation list is absent"},
		{"no CRL, waived", waiving, func(r *attest.Result) { r.Checks[2].OK, r.Checks[2].Undecided = false, true }, "", ""},
		{"revoked despite the waiver", waiving, func(r *attest.Result) { r.Checks[2] = attest.Check{Name: attest.CheckNotRevoked} }, "not_revoked", "revoked"},
		{"stale CRL despite the waiver", waiving, func(r *attest.Result) { r.Checks[2] = attest.Check{Name: attest.CheckCRLValid} }, "crl_valid", "out of date"},
		{"absent and wrong", strict, func(r *attest.Result) {
			r.Checks[2].OK, r.Checks[2].Undecided, r.Claims.Debug = false, true, true
		}, "crl_present debug", "refused: guest allows debugging"},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := authentic(attest.SNP)
			c.change(r)
			wantVerdict(t, c.policy.Appraise(r, Expect{Time: today}), c.checks, c.reason)
		})
	}
}

func TestZeroValuesRefuse(t *testing.T) {
	wantVerdict(t, new(Policy).Appraise(authentic(attest.SNP), Expect{}), "platform", "platform is not in the policy")
	wantVerdict(t, (*Policy)(nil).Appraise(authentic(attest.SNP), Expect{}), "platform", "platform is not in the policy")
	wantVerdict(t, Baseline(true).Appraise(nil, Expect{}), "platform signature", "not verified")
	if err := (Verdict{}).Err(); err == nil || err.Error() != "refused" {
		t.Errorf("the zero verdict gives %v", err)
	}
}

func TestExpectations(t *testing.T) {
	p := machinesOnly(t)
	short := authentic(attest.SNP)
	short.Claims.ReportData, short.Claims.HostData = append(repeat(7, 32), repeat(0, 32)...), repeat(9, 32)
	for _, c := range []struct {
		name           string
		result         *attest.Result
		want           Expect
		checks, reason string
	}{
		{"padded nonce", short, Expect{ReportData: repeat(7, 32)}, "", ""},
		{"part of the nonce", short, Expect{ReportData: repeat(7, 31)}, "report_data", "not what was asked for"},
		{"other nonce", short, Expect{ReportData: repeat(8, 32)}, "report_data", "not what was asked for"},
		{"overlong nonce", short, Expect{ReportData: append(slices.Clone(short.Claims.ReportData), 0)}, "report_data", "report data"},
		{"empty nonce", short, Expect{ReportData: []byte{}}, "report_data", "report data"},
		{"TPM nonce", authentic(attest.TPM), Expect{ReportData: []byte{7, 0}}, "", ""},
		{"TPM nonce is not padded", authentic(attest.TPM), Expect{ReportData: []byte{7}}, "report_data", "report data"},
		{"host data", short, Expect{HostData: repeat(9, 32)}, "", ""},
		{"other host data", short, Expect{HostData: repeat(8, 32)}, "manifest", "another manifest"},
		{"empty host data", authentic(attest.SNP), Expect{HostData: []byte{}}, "manifest", "another manifest"},
		{"platform", short, Expect{Platform: attest.SNP}, "", ""},
		{"other platform", short, Expect{Platform: attest.TDX}, "platform", "not the one asked for"},
		{"simulated twin", authentic(attest.SimSNP), Expect{Platform: attest.SimSNP}, "platform", "refused (simulated): platform is not in the policy"},
		{"last moment", short, Expect{Time: time.Date(2030, 12, 31, 23, 59, 59, 0, time.UTC)}, "", ""},
		{"expired", short, Expect{Time: time.Date(2031, 1, 1, 0, 0, 0, 0, time.UTC)}, "policy_expiry", "has expired"},
	} {
		t.Run(c.name, func(t *testing.T) {
			if c.want.Time.IsZero() {
				c.want.Time = today
			}
			wantVerdict(t, p.Appraise(c.result, c.want), c.checks, c.reason)
		})
	}
	wantVerdict(t, machinesOnly(t, "2031-01-01", "2020-01-01").Appraise(short, Expect{}), "policy_expiry", "has expired")
}

func TestBaseline(t *testing.T) {
	for _, platform := range platforms.All() {
		v := Baseline(true).Appraise(authentic(platform), Expect{})
		wantVerdict(t, v, "", "")
		if notes := strings.Join(v.Notes, "\n"); !strings.Contains(notes, "no measurement was checked") || !strings.Contains(notes, "no nonce was checked") {
			t.Errorf("%s: notes are %q", platform, notes)
		}
	}
	p := Baseline(false)
	wantVerdict(t, p.Appraise(authentic(attest.SimTDX), Expect{}), "platform", "refused (simulated): simulated evidence is not allowed")

	r := authentic(attest.SNP)
	r.Claims.SNP.VMPL = 3
	wantVerdict(t, p.Appraise(r, Expect{}), "", "")
	r.Claims.SNP.VMPL, r.Claims.Debug = 0xffffffff, true
	wantVerdict(t, p.Appraise(r, Expect{}), "debug vmpl", "debugging")

	for _, status := range []attest.TCBStatus{
		attest.SWHardeningNeeded, attest.ConfigurationNeeded, attest.ConfigurationAndSWHardeningNeeded,
		attest.OutOfDate, attest.OutOfDateConfigurationNeeded, attest.Revoked, attest.NoMatchingLevel,
	} {
		r = authentic(attest.TDX)
		r.Claims.TCBStatus = status
		wantVerdict(t, p.Appraise(r, Expect{}), "tcb", "status is "+string(status))
	}
}

func TestPin(t *testing.T) {
	snp, tcb := authentic(attest.SimSNP), sim.SNPTCB()
	snp.Claims.Product = sim.SNPProduct
	snp.Claims.SNP = &attest.SNPClaims{ReportedTCB: tcb, CurrentTCB: tcb, CommittedTCB: tcb, LaunchTCB: tcb}
	p, err := Pin(attest.SimSNP, measure.Measurement{Digest: snp.Claims.Measurement}, nil)
	if err != nil {
		t.Fatal(err)
	}
	want := launch(t, snp, reviewedJob())
	wantVerdict(t, p.Appraise(snp, want), "", "")
	wantVerdict(t, p.Appraise(authentic(attest.SNP), Expect{}), "platform", "platform")
	snp.Claims.Measurement[0]++
	if got := p.Appraise(snp, want).Err().Error(); got != "refused (simulated): measurement is not in the policy" {
		t.Errorf("got %q", got)
	}
	snp.Claims.Debug = true
	snp.Claims.SNP.ReportedTCB.SNP--
	wantVerdict(t, p.Appraise(snp, want), "measurement debug tcb", "older than")

	for _, c := range []struct {
		platform attest.Platform
		m        measure.Measurement
		want     string
	}{
		{attest.SNP, measure.Measurement{Digest: repeat(1, 48)}, "needs a policy"},
		{"sgx", measure.Measurement{Digest: repeat(1, 48)}, "needs a policy"},
		{attest.TPM, measure.Measurement{PCRs: map[int][]byte{0: repeat(1, 48)}}, "pinned by its root"},
		{attest.SimSNP, measure.Measurement{}, "48 bytes"},
		{attest.SimTDX, measure.Measurement{Digest: repeat(1, 48)}, "rtmr2"},
		{attest.SimTDX, measure.Measurement{Digest: repeat(1, 48), RTMRs: [][]byte{nil, repeat(1, 48), repeat(1, 48)}}, "48 bytes"},
	} {
		if _, err := Pin(c.platform, c.m, nil); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("Pin(%s, %x) = %v, want %q", c.platform, c.m, err, c.want)
		}
	}
}

func TestConcurrentUse(t *testing.T) {
	p, r := mustParse(t, fixture(t)), authentic(attest.SNP)
	want := launch(t, r, reviewedJob())
	var wg sync.WaitGroup
	for range 8 {
		wg.Go(func() {
			if err := p.Appraise(r, want).Err(); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
}

func BenchmarkAppraise(b *testing.B) {
	r := authentic(attest.SNP)
	want := launch(b, r, reviewedJob())
	// Encoding the manifest is the floor: no appraisal can do without its digest.
	b.Run("floor", func(b *testing.B) {
		for b.Loop() {
			launch(b, r, want.Job)
		}
	})
	withoutRules := regexp.MustCompile(`(?m)^ +rules:\n.*\n.*\n`).ReplaceAllString(fixture(b), "")
	for _, c := range [][2]string{{"conditions", withoutRules}, {"conditions and rules", fixture(b)}} {
		b.Run(c[0], func(b *testing.B) {
			p := mustParse(b, c[1])
			for b.Loop() {
				if err := p.Appraise(r, want).Err(); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}
