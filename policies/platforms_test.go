package policies

import (
	"crypto/sha512"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/measure"
)

func TestATPMBindsTheManifest(t *testing.T) {
	extend := func(c *attest.TPMClaims, digest manifest.Bytes32) {
		event := manifest.PCREvent(digest[:])
		sum := sha512.Sum384(slices.Concat(c.PCRs[manifest.PCR], event[:]))
		c.PCRs[manifest.PCR] = sum[:]
	}
	job := reviewedJob()
	encoded, err := job.Manifest.Encode()
	if err != nil {
		t.Fatal(err)
	}
	ours, other := manifest.Digest(encoded), digest32(9)
	for _, c := range []struct {
		extended         []manifest.Bytes32
		resets, restarts uint32
		checks, reason   string
	}{
		{[]manifest.Bytes32{ours}, 1, 0, "", ""},
		{nil, 1, 0, "manifest", "another manifest"},
		{[]manifest.Bytes32{other}, 1, 0, "manifest", "another manifest"},
		{[]manifest.Bytes32{other, ours}, 1, 0, "manifest", "another manifest"},
		{[]manifest.Bytes32{ours}, 2, 0, "tpm_starts", "started more than once"},
		{[]manifest.Bytes32{ours}, 1, 1, "tpm_starts", "started more than once"},
	} {
		r := authentic(attest.TPM)
		tpm := r.Claims.TPM
		tpm.PCRs[manifest.PCR], tpm.ResetCount, tpm.RestartCount = repeat(0, 48), c.resets, c.restarts
		for _, digest := range c.extended {
			extend(tpm, digest)
		}
		wantVerdict(t, machinesOnly(t).Appraise(r, launch(t, r, job)), c.checks, c.reason)
		wantVerdict(t, machinesOnly(t).Appraise(r, Expect{HostData: ours[:], Time: today}), c.checks, c.reason)
	}
}

func TestTheStockKernelNeedsAWaiver(t *testing.T) {
	hex := func(b byte) string { return attest.Hex(repeat(b, 48)).String() }
	tdx := func(rtmr0 string) string {
		return "[{mrtd: " + hex(0xb0) + ", rtmr0: " + rtmr0 + ", rtmr1: " + hex(0x11) + ", rtmr2: " + hex(0x12) + "}]"
	}
	const stock, acpi = "the stock kernel lets the host", "the host chooses the ACPI code"
	for _, c := range []struct {
		platform            attest.Platform
		measurements, allow string
		// atLaunch is for the stock kernel. A verifier cannot tell which kernel ran.
		atLaunch, atVerifier string
	}{
		{attest.SNP, "any", "", stock, ""},
		{attest.SNP, "any", "stock_kernel", "", ""},
		{attest.SimSNP, "any", "", "", ""},
		{attest.TDX, tdx(hex(0x10)), "", stock, ""},
		{attest.TDX, tdx("any"), "unchecked_acpi", stock, ""},
		{attest.TDX, tdx(hex(0x10)), "stock_kernel", "", ""},
		{attest.TDX, tdx("any"), "stock_kernel", acpi, acpi},
		{attest.TDX, "any", "stock_kernel", acpi, acpi},
		{attest.TDX, tdx("any"), "stock_kernel, unchecked_acpi", "", ""},
	} {
		p := mustParse(t, "version: 1\nmanifest: any\nplatforms: {"+string(c.platform)+": {products: any, measurements: "+c.measurements+", allow: ["+c.allow+"]}}")
		refusal, refused := errors.AsType[*Refusal](p.CheckStockKernel(c.platform))
		if refused != (c.atLaunch != "") || refused && !strings.Contains(refusal.Error(), c.atLaunch) {
			t.Errorf("%+v: at launch: %v", c, refusal)
		}
		checks := ""
		if c.atVerifier != "" {
			checks = "kernel"
		}
		wantVerdict(t, p.Appraise(authentic(c.platform), Expect{}), checks, c.atVerifier)
	}
}

func TestADraftHasWhatItsKernelNeeds(t *testing.T) {
	register := repeat(1, 48)
	m := measure.Measurement{Digest: register, RTMRs: [][]byte{nil, register, register}}
	for _, c := range []struct {
		draft         Draft
		want, without string
	}{
		{Draft{Platform: attest.SNP, StockKernel: true}, "\n    allow: [stock_kernel]", "missing_crl"},
		{Draft{Platform: attest.SNP, SlimKernel: true}, "# allow: [missing_crl]", "stock_kernel"},
		{Draft{Platform: attest.SimSNP, StockKernel: true}, "measurements:", "stock_kernel"},
		{Draft{Platform: attest.TDX, StockKernel: true}, "\n    allow: [stock_kernel]", "rtmr0: any"},
		{Draft{Platform: attest.TDX, SlimKernel: true}, "rtmr0: any", "stock_kernel"},
	} {
		c.draft.Measurement, c.draft.Expires = m, today
		text, err := c.draft.Render()
		if err != nil || !strings.Contains(string(text), c.want) || strings.Contains(string(text), c.without) {
			t.Errorf("want %q and no %q, got %v and:\n%s", c.want, c.without, err, text)
		}
		mustParse(t, strings.NewReplacer("number: FILL-IN", "number: 1", "FILL-IN", "any").Replace(string(text)))
	}
}
