package platforms

import (
	"cmp"
	"crypto/x509"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/attest/sim"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
)

var tdxFormat = &format{
	name: "tdx", parts: []string{"tdx"}, has: func(c attest.Claims) bool { return c.TDX != nil }, judgeBinding: judgeHostData,
	verifierChecks: []verifierCheck{
		reportFormat, signature,
		{attest.CheckKeyBinding, "quoting enclave does not vouch for the signing key", ""},
		{attest.CheckQEReportSignature, "quoting enclave's signature is not valid", ""},
		chain, certValidity,
		{attest.CheckQuotingEnclave, "quoting enclave is not one that Intel vouches for", ""},
		{attest.CheckTCBInfo, "Intel's TCB info is out of date, not authentic or for another platform", "Intel's TCB info is absent"},
		{attest.CheckQEIdentity, "Intel's QE identity is out of date or not authentic", "Intel's QE identity is absent"},
		{attest.CheckTDXModule, "TDX module is not one that Intel lists", ""},
		{attest.CheckTCBLevel, "firmware is revoked, or below every level that Intel lists", ""},
		eventLog, suppliedCerts, crlPresent, crlValid, notRevoked,
	},
	requirements: func(s *Section) requirements {
		return &tdx{tee: tee{Section: s}, statuses: []attest.TCBStatus{attest.UpToDate}}
	},
}

// tdx holds what a policy requires of Intel TDX.
type tdx struct {
	tee
	statuses      []attest.TCBStatus
	update        attest.TCBUpdate
	minEvaluation int
}

func (t *tdx) fields() []field {
	const ppidSize = 16
	return []field{
		t.measurements.field(t.layout()),
		t.debug(),
		t.migration(func(c attest.Claims) bool { return c.TDX.Migratable }),
		{waiver: missingCRL},
		t.productsField(),
		chipsField(func(c attest.Claims) attest.Hex { return c.TDX.PPID }, "a PPID", ppidSize),
		t.forbid("sept_ve", waiver{
			word: "sept_ve", risk: "lets the host inject faults into the guest's private memory", safe: "disabled", unsafe: "enabled",
			reason: "host can inject faults into the guest's private memory", hint: "start the guest again with SEPT_VE_DISABLE set",
		}, func(c attest.Claims) bool { return !c.TDX.SEPTVEDisable }),
		t.serviceTD(),
		t.statusesField(),
		t.advisoriesField(),
		t.updateField(),
		t.evaluationField(),
		t.stockKernel(""),
		t.uncheckedACPI(),
	}
}

func (t *tdx) samples() (all []attest.Claims) {
	for _, status := range t.statuses {
		all = append(all, attest.Claims{TCBStatus: status, TDX: new(attest.TDXClaims)})
	}
	return all
}

func (t *tdx) predict(m measure.Measurement) attest.Claims {
	c := attest.Claims{Measurement: m.Digest, TDX: new(attest.TDXClaims)}
	for _, value := range m.RTMRs {
		c.RTMRs = append(c.RTMRs, value)
	}
	if t.platform.Simulated() {
		c.Product, c.TDX.TCBEvaluationDataNumber = sim.TDXProduct, sim.TDXEvaluationNumber
	}
	return c
}

func (t *tdx) pin(m measure.Measurement, _ *x509.Certificate) error {
	t.products, t.minEvaluation = []string{sim.TDXProduct}, sim.TDXEvaluationNumber
	return t.pinRegisters(m, tdxRegisters...)
}

// tdxRegisters are those that a measurement must cover. MRTD alone would cover only the firmware.
var tdxRegisters = []string{"mrtd", "rtmr0", "rtmr1", "rtmr2"}

func (t *tdx) layout() layout {
	const advice = "MRTD alone covers only the firmware, so all of mrtd, rtmr0, rtmr1 and rtmr2 are needed"
	keys := mapping.Keys{
		{Name: "mrtd", Schema: mapping.Hex, Advice: advice}, {Name: "rtmr0", Schema: mapping.OrAny(mapping.Hex), Advice: advice},
		{Name: "rtmr1", Schema: mapping.Hex, Advice: advice}, {Name: "rtmr2", Schema: mapping.Hex, Advice: advice}, {Name: "rtmr3", Schema: mapping.Hex},
	}
	return layout{
		schema: document.Named("registers", keys.Schema()),
		read: func(v document.Value) (m measurement) {
			if !v.IsMap() {
				if _, ok := v.Text(); ok {
					v.Faultf("a TDX measurement is mrtd, rtmr0, rtmr1 and rtmr2 together, since MRTD alone covers only the firmware")
				}
				return nil
			}
			f := keys.Read(v)
			for _, k := range keys {
				if value := f.Get(k.Name); value.Present() && (k.Name != "rtmr0" || !value.Is("any")) {
					m = append(m, register{k.Name, value.Hex("a TDX register", measurementSize)})
				}
			}
			return m
		},
		of: func(c attest.Claims) measurement {
			if c.TDX == nil {
				return nil
			}
			m := measurement{{"mrtd", c.Measurement}}
			for i, value := range c.RTMRs {
				m = append(m, register{"rtmr" + strconv.Itoa(i), value})
			}
			return m
		},
		draft: func(d Draft, m measurement) string {
			// No file predicts RTMR0, and only the slim kernel makes it safe to leave unchecked.
			const blank = "rtmr0: " + document.Placeholder
			rtmr0 := "# The host's ACPI tables and memory map: take it from a run on a host that you trust.\n    " + blank
			if d.SlimKernel {
				rtmr0 = "# The host's ACPI tables and memory map. The slim kernel confines their code.\n    rtmr0: any"
			}
			return strings.Replace(m.draft(tdxRegisters...), blank, rtmr0, 1)
		},
		warn: func(w *warnings) {
			w.add(t.omitsRTMR0(), `"rtmr0: any" leaves unchecked the ACPI tables, which are code from the host: only the slim kernel confines it`)
		},
	}
}

func (t *tdx) omitsRTMR0() bool {
	return slices.ContainsFunc(t.measurements.allowed, func(m measurement) bool { return m.get("rtmr0") == nil })
}

// uncheckedACPI applies to a policy that admits the stock kernel. It must pin RTMR0,
// which covers the host's ACPI tables, or waive that by name too.
func (t *tdx) uncheckedACPI() field {
	w := waiver{
		word: "unchecked_acpi", risk: "lets the host choose that code", safe: "rtmr0 pinned", unsafe: "rtmr0 unchecked",
		reason: "the host chooses the ACPI code that the stock kernel runs",
		hint:   `pin rtmr0 to the value that a trusted host gives; to accept the risk, add unchecked_acpi to "allow"`,
	}
	judge := func(r namedRecorder, _ bool) {
		if t.allows(t.stockKernelWaiver()) {
			t.judgeHazard(r, w, t.measurements.anything || t.omitsRTMR0())
		}
	}
	return field{check: checkKernel, waiver: w, judgeKernel: judge, judge: func(r namedRecorder, _ attest.Claims) { judge(r, false) }}
}

func (t *tdx) serviceTD() field {
	f := t.forbid("service_td", waiver{
		word: "service_td", risk: "trusts a service TD that no measurement covers", safe: "none", unsafe: "bound",
		reason: "a service TD is bound to the guest", hint: "a service TD can read the guest's migration keys; start the guest without one",
	}, func(c attest.Claims) bool { return !isZero(c.TDX.MRServiceTD) })
	f.baseline = func() { t.allowed = append(t.allowed, f.waiver.word) }
	return f
}

func (t *tdx) productsField() field {
	names := []string{"Sapphire Rapids", "Emerald Rapids", "Granite Rapids", "Sierra Forest"}
	return t.withProducts(false, field{
		Key: mapping.Key{
			About: "The processor generations that are allowed", Schema: document.Some(document.Words(names...)),
			Advice: `name processor generations such as Emerald Rapids, or write "products: any"`,
			Read:   func(v document.Value) { t.products = readWords(v, names) },
		},
		draft: func(_ Draft, c attest.Claims) string { return "\nproducts: " + cmp.Or(c.Product, "any") },
	})
}

// acceptableStatuses leaves out Revoked and NoMatchingLevel, which Intel's rules reject.
var acceptableStatuses = []attest.TCBStatus{
	attest.UpToDate, attest.SWHardeningNeeded, attest.ConfigurationNeeded,
	attest.ConfigurationAndSWHardeningNeeded, attest.OutOfDate, attest.OutOfDateConfigurationNeeded,
}

func (t *tdx) statusesField() field {
	return field{
		Key: mapping.Key{
			Name: "tcb_statuses", About: "Intel's statuses that are accepted (default: UpToDate)", Schema: document.Some(document.Words(texts(acceptableStatuses)...)),
			Read: func(v document.Value) {
				if v.Present() {
					t.statuses = readWords(v, acceptableStatuses)
				}
			},
		},
		check: "tcb",
		judge: func(r namedRecorder, c attest.Claims) {
			check := attest.Check{
				OK: slices.Contains(t.statuses, c.TCBStatus), Expected: Join(t.statuses, " or "), Actual: string(c.TCBStatus),
				Hint: `the host must update its firmware; to accept the risk, list the status under "tcb_statuses" in a policy, with its advisories`,
			}
			switch {
			case c.TCBStatus == "":
				r.Add(attest.Check{Undecided: true, Expected: check.Expected, Actual: "unknown"}, "firmware (TCB) status is unknown")
				return
			case !slices.Contains(acceptableStatuses, c.TCBStatus):
				check.Hint = "the host must update its firmware; no policy can accept this status"
			case t.update == attest.EarlyUpdate:
				check.Hint += `, or write "tcb_update: standard", under which Intel gives hosts time to patch`
			}
			if len(c.Advisories) > 0 {
				check.Actual += " (" + strings.Join(c.Advisories, ", ") + ")"
			}
			r.Add(check, "firmware (TCB) status is "+string(c.TCBStatus))
		},
		draft: func(Draft, attest.Claims) string {
			return "\n# Intel's judgement of the firmware.\ntcb_statuses: [UpToDate]"
		},
		warn: func(w *warnings) {
			for _, status := range t.statuses {
				w.add(status != attest.UpToDate, "the status %s has known vulnerabilities", status)
			}
		},
	}
}

var advisoryID = regexp.MustCompile(`^INTEL-[A-Z]+-\d+$`)

func (t *tdx) advisoriesField() field {
	var listed bool
	var accepted []string
	return field{
		Key: mapping.Key{Name: "advisories", About: "The only advisories that may apply", Schema: document.List(document.Matching(advisoryID.String())), Read: func(v document.Value) {
			listed = v.Present()
			for _, item := range v.List() {
				id, ok := item.Text()
				if id = strings.ToUpper(id); ok && !advisoryID.MatchString(id) {
					item.Faultf("want an id such as INTEL-SA-00960, got %s", document.Quote(id))
				}
				accepted = append(accepted, id)
			}
		}},
		check: "advisories",
		judge: func(r namedRecorder, c attest.Claims) {
			// Intel attaches advisories to some UpToDate levels. Those count only for a policy that lists advisories.
			if c.TCBStatus != "" && (listed || c.TCBStatus != attest.UpToDate && slices.Contains(t.statuses, c.TCBStatus)) {
				open := slices.DeleteFunc(slices.Clone(c.Advisories), func(id string) bool { return slices.Contains(accepted, id) })
				r.Add(attest.Check{
					OK: len(open) == 0, Expected: cmp.Or(strings.Join(accepted, ", "), "none"), Actual: cmp.Or(strings.Join(c.Advisories, ", "), "none"),
					Hint: `read each advisory; to accept the risk, list it under "advisories" in the policy`,
				}, "the policy does not accept "+strings.Join(open, ", "))
			}
		},
	}
}

func (t *tdx) updateField() field {
	editions := []string{string(attest.EarlyUpdate), string(attest.StandardUpdate)}
	return field{
		Key: mapping.Key{
			Name: "tcb_update", About: "The edition of Intel's TCB documents to ask for (default: early)", Schema: document.Words(editions...),
			Read: func(v document.Value) { t.update = cmp.Or(attest.TCBUpdate(v.Word(editions...)), attest.EarlyUpdate) },
		},
		configure: func(v *attest.Verifier) { v.TCBUpdate = t.update },
		draft: func(Draft, attest.Claims) string {
			return "\n# Intel's current documents, which count a flaw from the day of its disclosure.\ntcb_update: early"
		},
		warn: func(w *warnings) {
			w.add(t.update == attest.StandardUpdate, `under "tcb_update: standard", a host reads UpToDate for up to a year after a flaw is disclosed`)
		},
	}
}

func (t *tdx) evaluationField() field {
	return field{
		Key: mapping.Key{
			Name: "min_evaluation_number", About: "The oldest edition of Intel's collateral that counts", Schema: document.Number(0, math.MaxInt32),
			Read: func(v document.Value) { t.minEvaluation = int(v.Uint(math.MaxInt32)) },
		},
		check: "evaluation_number",
		judge: func(r namedRecorder, c attest.Claims) {
			// Without a status there is no collateral to judge, and the check tcb has refused.
			if n := c.TDX.TCBEvaluationDataNumber; t.minEvaluation > 0 && c.TCBStatus != "" {
				r.Add(attest.Check{
					OK: n >= t.minEvaluation, Expected: "at least " + strconv.Itoa(t.minEvaluation), Actual: strconv.Itoa(n),
					Hint: `older collateral does not know of newer advisories; "cloister collateral fetch" gets the current one`,
				}, "Intel's collateral is older than the policy's minimum")
			}
		},
		draft: func(_ Draft, c attest.Claims) string {
			const text = "\n# The oldest edition of that judgement that counts.\nmin_evaluation_number: "
			if c.TDX == nil || c.TDX.TCBEvaluationDataNumber == 0 {
				return text + document.Placeholder
			}
			return text + strconv.Itoa(c.TDX.TCBEvaluationDataNumber)
		},
		warn: func(w *warnings) {
			w.add(t.minEvaluation == 0, "without min_evaluation_number, the host may offer older collateral that is still in date")
		},
	}
}

// readWords reads a list of words that, if present, must not be empty.
func readWords[T ~string](v document.Value, words []T) (all []T) {
	for _, item := range v.Some() {
		all = append(all, T(item.Word(texts(words)...)))
	}
	return all
}
