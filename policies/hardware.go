package policies

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/policies/internal/terms"
)

const (
	checkMigration   = "migration"
	checkProduct     = "product"
	checkTCB         = "tcb"
	checkVMPL        = "vmpl"
	checkAlias       = "alias_check"
	checkMitigations = "mitigations"
	checkChip        = "chip"
	checkAdvisories  = "advisories"
	checkEvaluation  = "evaluation_number"
	checkSEPTVE      = "sept_ve"
	checkServiceTD   = "service_td"
	checkHash        = "hash"
)

func (m *machine) judge(a *appraisal, platform attest.Platform, c attest.Claims) {
	if !m.anyMeasurement {
		m.judgeMeasurement(a, c)
	}
	switch platform = hardware(platform); {
	case platform == attest.SNP && c.SNP != nil:
		m.judgeGuest(a, c, c.SNP.MigrationAgent, c.SNP.ChipID)
		m.judgeSNP(a, c)
	case platform == attest.TDX && c.TDX != nil:
		m.judgeGuest(a, c, c.TDX.Migratable, c.TDX.PPID)
		m.judgeTDX(a, c)
		m.judgeACPI(a)
	case platform == attest.TPM && c.TPM != nil:
		m.forbid(a, checkHash, allowSHA1, c.TPM.Bank == "sha1" || c.TPM.SignatureHash == "sha1",
			[2]string{"no SHA-1", "SHA-1"}, "quote rests on SHA-1", "ask for a quote of the SHA-256 bank, signed with SHA-256")
	default:
		a.add(attest.Check{Name: checkPlatform, Expected: "claims for " + string(platform), Actual: "none"}, "claims are of another platform")
	}
	if len(m.rules) > 0 {
		a.addFindings("", terms.JudgeRules(m.rules, claimVariables(platform, c)), `"cloister inspect" shows the claims that the rule reads`)
	}
}

// forbid checks for a hazard that only the word in an "allow" list permits.
// states are the words for its absence and its presence.
func (m *machine) forbid(a *appraisal, name, word string, present bool, states [2]string, reason, hint string) {
	c := attest.Check{Name: name, OK: !present || m.allows(word), Expected: states[0], Actual: states[0], Hint: hint}
	if present {
		c.Actual = states[1]
	}
	if m.allows(word) {
		c.Expected = "any"
		if present {
			a.note("tolerated: " + reason)
		}
	}
	a.add(c, reason)
}

var offOn = [2]string{"off", "on"}

// judgeGuest makes the checks that SEV-SNP and TDX share.
func (m *machine) judgeGuest(a *appraisal, c attest.Claims, migratable bool, chip attest.Hex) {
	m.forbid(a, attest.CheckDebug, allowDebug, c.Debug, offOn, "guest allows debugging",
		"the host can read a debug guest's memory; start it again with debugging off")
	m.forbid(a, checkMigration, allowMigration, migratable, offOn, "guest allows migration",
		"a migration agent can export the guest's memory; start it again without one")
	if !m.anyProduct {
		a.add(attest.Check{
			Name: checkProduct, OK: c.Product != "" && slices.Contains(m.products, c.Product),
			Expected: strings.Join(m.products, " or "), Actual: cmp.Or(c.Product, "unknown"),
			// An old SNP report names its product only through its certificate.
			Undecided: c.Product == "" && c.SNP != nil,
			Hint:      `to accept it, add it under "products" in the policy`,
		}, "processor is not in the policy")
	}
	if len(m.chips) > 0 {
		a.add(attest.Check{
			Name: checkChip, OK: slices.ContainsFunc(m.chips, func(id attest.Hex) bool { return holds(chip, id) }),
			Expected: fmt.Sprintf("one of the %d that the policy lists", len(m.chips)), Actual: chip.String(),
			Hint: `to accept it, add it under "chips" in the policy`,
		}, "chip is not in the policy")
	}
}

func (m *machine) judgeSNP(a *appraisal, c attest.Claims) {
	var levels []string
	for _, n := range m.vmpls {
		levels = append(levels, fmt.Sprint(n))
	}
	a.add(attest.Check{
		Name: checkVMPL, OK: slices.Contains(m.vmpls, c.SNP.VMPL), Expected: strings.Join(levels, " or "), Actual: fmt.Sprint(c.SNP.VMPL),
		Hint: "the host, or less privileged software in the guest, chose this report's data",
	}, "report was requested at a privilege level (VMPL) that is not allowed")

	if m.aliasCheck != nil && *m.aliasCheck {
		a.add(attest.Check{
			Name: checkAlias, OK: c.SNP.AliasCheckComplete, Expected: "complete", Actual: map[bool]string{true: "complete", false: "not complete"}[c.SNP.AliasCheckComplete],
			Hint: "a host with aliased memory can change the guest's; it needs the firmware of AMD-SB-3015, and then a reset",
		}, "the host's memory was not checked for aliases")
	}
	m.mitigations[c.Product].judge(a, c.SNP)

	f := m.floors[c.Product]
	if f == nil || *f == (floor{}) {
		if m.anyProduct || f != nil {
			a.note("no minimum firmware version was checked: AMD publishes no status, so only a policy's min_tcb can set one")
		}
		return
	}
	check := attest.Check{
		Name: checkTCB, OK: true, Expected: "at least " + f.reported.String(), Actual: c.SNP.ReportedTCB.String(),
		Hint: "the host must update and commit its firmware, then start the guest again",
	}
	for _, v := range []struct {
		name         string
		actual, want attest.TCB
	}{
		{"reported", c.SNP.ReportedTCB, f.reported},
		{"current", c.SNP.CurrentTCB, f.reported},
		{"committed", c.SNP.CommittedTCB, f.committed},
		{"launch", c.SNP.LaunchTCB, f.launch},
	} {
		if !v.actual.AtLeast(v.want) {
			check.OK, check.Expected, check.Actual = false, "at least "+v.want.String(), v.actual.String()+" ("+v.name+")"
			break
		}
	}
	a.add(check, "firmware (TCB) is older than the policy's minimum")
}

// vectors returns the mitigations that a report shows, which before version 5 are none.
func vectors(c *attest.SNPClaims) mitigations {
	if c.LaunchMitVector == nil || c.CurrentMitVector == nil {
		return mitigations{}
	}
	return mitigations{*c.LaunchMitVector, *c.CurrentMitVector}
}

func (m mitigations) String() string {
	return fmt.Sprintf("%v at launch and %v now", m.launch, m.current)
}

func (m mitigations) judge(a *appraisal, c *attest.SNPClaims) {
	if has := vectors(c); m != (mitigations{}) {
		a.add(attest.Check{
			Name: checkMitigations, OK: m.launch&^has.launch == 0 && m.current&^has.current == 0, Expected: "the bits " + m.String(), Actual: has.String(),
			Hint: "the host must apply AMD's mitigations and have its firmware verify them, then start the guest again",
		}, "the host lacks a mitigation that the policy requires")
	}
}

func (m *machine) judgeTDX(a *appraisal, c attest.Claims) {
	m.forbid(a, checkSEPTVE, allowSEPTVE, !c.TDX.SEPTVEDisable, [2]string{"disabled", "enabled"},
		"host can inject faults into the guest's private memory", "start the guest again with SEPT_VE_DISABLE set")
	m.forbid(a, checkServiceTD, allowServiceTD, !isZero(c.TDX.MRServiceTD), [2]string{"none", "bound"}, "a service TD is bound to the guest",
		"a service TD can read the guest's migration keys; start the guest without one")

	status := attest.Check{
		Name: checkTCB, OK: slices.Contains(m.statuses, c.TCBStatus),
		Expected: strings.Join(texts(m.statuses), " or "), Actual: string(c.TCBStatus),
		Hint: `the host must update its firmware; to accept the risk, list the status under "tcb_statuses" in a policy, with its advisories`,
	}
	if m.tcbUpdate == attest.EarlyUpdate {
		status.Hint += `, or write "tcb_update: standard", under which Intel gives hosts time to patch`
	}
	if c.TCBStatus == "" {
		status.Undecided, status.Actual, status.Hint = true, "unknown", ""
		a.add(status, "firmware (TCB) status is unknown")
		return
	}
	if !slices.Contains(acceptableStatuses, c.TCBStatus) {
		status.Hint = "the host must update its firmware; no policy can accept this status"
	}
	if len(c.Advisories) > 0 {
		status.Actual += " (" + strings.Join(c.Advisories, ", ") + ")"
	}
	a.add(status, "firmware (TCB) status is "+string(c.TCBStatus))

	// Intel attaches advisories to some UpToDate levels. Those count only for a
	// policy that lists advisories.
	if m.advisories != nil || status.OK && c.TCBStatus != attest.UpToDate {
		open := slices.DeleteFunc(slices.Clone(c.Advisories), func(id string) bool { return slices.Contains(m.advisories, id) })
		a.add(attest.Check{
			Name: checkAdvisories, OK: len(open) == 0,
			Expected: cmp.Or(strings.Join(m.advisories, ", "), "none"), Actual: cmp.Or(strings.Join(c.Advisories, ", "), "none"),
			Hint: `read each advisory; to accept the risk, list it under "advisories" in the policy`,
		}, "the policy does not accept "+strings.Join(open, ", "))
	}
	if m.minEvaluation > 0 {
		a.add(attest.Check{
			Name: checkEvaluation, OK: c.TDX.TCBEvaluationDataNumber >= m.minEvaluation,
			Expected: "at least " + strconv.Itoa(m.minEvaluation), Actual: strconv.Itoa(c.TDX.TCBEvaluationDataNumber),
			Hint: `older collateral does not know of newer advisories; "cloister collateral fetch" gets the current one`,
		}, "Intel's collateral is older than the policy's minimum")
	}
}
