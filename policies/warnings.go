package policies

import (
	"fmt"
	"slices"
	"time"

	"github.com/cloister/cloister/attest"
)

// hazards says what each word of an "allow" list gives up.
var hazards = map[string]string{
	allowDebug:      "lets the host read the guest's memory",
	allowMigration:  "lets a migration agent export the guest's memory",
	allowMissingCRL: "accepts a revoked key whenever its revocation list is withheld",
	allowServiceTD:  "trusts a service TD that no measurement covers",
	allowSEPTVE:     "lets the host inject faults into the guest's private memory",
	allowSHA1:       "rests on a hash with known collisions",

	allowStockKernel:   "trusts a kernel that runs the host's ACPI code with the guest's memory in reach",
	allowUncheckedACPI: "lets the host choose that code",
}

// Warnings lists, in plain words, the ways in which p is weaker than its author
// may think. now is for its expiry.
func (p *Policy) Warnings(now time.Time) []string {
	var weak []string
	allowed := p.Platforms()
	hidesData := slices.Contains(allowed, attest.SNP) || slices.Contains(allowed, attest.TDX)
	for _, platform := range allowed {
		for _, text := range p.machines[platform].weaknesses(platform, hidesData) {
			weak = append(weak, "platforms."+string(platform)+": "+text)
		}
	}
	switch {
	case p.expires.IsZero() && hidesData:
		weak = append(weak, "expires: is not set, so nothing prompts a review of the minimum firmware")
	case !p.expires.IsZero() && !now.Before(p.expires):
		weak = append(weak, "expires: passed on "+p.expires.Format(time.DateOnly)+", so the policy refuses everything")
	case !p.expires.IsZero() && p.expires.Sub(now) < 30*24*time.Hour:
		weak = append(weak, "expires: the policy will refuse everything from "+p.expires.Format(time.DateOnly))
	}
	if p.terms == nil {
		return append(weak, anyManifest)
	}
	return append(weak, under("manifest.", p.terms.Weaknesses())...)
}

func (m *machine) weaknesses(platform attest.Platform, besideHardware bool) []string {
	var weak []string
	add := func(when bool, format string, args ...any) {
		if when {
			weak = append(weak, fmt.Sprintf(format, args...))
		}
	}
	unprotected := platform.Simulated() || platform == attest.TPM
	add(unprotected && besideHardware, "hides nothing from the host, who may choose it over the hardware listed here; give it a policy of its own")
	add(unprotected && !besideHardware, "hides nothing from the host")
	add(m.anyMeasurement, `"measurements: any" accepts any software as the guest, so no condition on the manifest is enforced`)
	for _, word := range m.allowed {
		add(true, "allowing %s %s", word, hazards[word])
	}
	switch hardware(platform) {
	case attest.SNP:
		add(m.anyProduct, `"products: any" sets no minimum firmware`)
		for _, product := range m.products {
			f := m.floors[product]
			add(slices.Contains([]attest.TCB{f.reported, f.committed, f.launch}, attest.TCB{}), "%s has no minimum firmware", product)
		}
		add(m.aliasCheck != nil && !*m.aliasCheck, `"alias_check: false" accepts a host whose memory may be aliased, which lets it change the guest's`)
		add(slices.Max(m.vmpls) > 0, "a VMPL above 0 trusts reports from less privileged software in the guest")
	case attest.TDX:
		add(m.leavesRTMR0(), `"rtmr0: any" leaves unchecked the ACPI tables, which are code from the host: only the slim kernel confines it`)
		add(m.tcbUpdate == attest.StandardUpdate, `under "tcb_update: standard", a host reads UpToDate for up to a year after a flaw is disclosed`)
		add(m.minEvaluation == 0, "without min_evaluation_number, the host may offer older collateral that is still in date")
		for _, status := range m.statuses {
			add(status != attest.UpToDate, "the status %s has known vulnerabilities", status)
		}
	case attest.TPM:
		add(slices.ContainsFunc(m.measurements, func(one measurement) bool {
			return one.get("pcr0") == nil || one.get("pcr4") == nil && one.get("pcr7") == nil
		}), "without pcr0, and pcr4 or pcr7, a measurement leaves the boot open, and what boots can set the other PCRs")
	}
	return weak
}
