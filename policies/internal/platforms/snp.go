package platforms

import (
	"cmp"
	"crypto/x509"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/attest/sim"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
)

var snpFormat = &format{
	name: "snp", parts: []string{"snp"}, has: func(c attest.Claims) bool { return c.SNP != nil }, judgeBinding: judgeHostData,
	verifierChecks: []verifierCheck{
		reportFormat, signature, chain, certValidity,
		{attest.CheckCertProduct, "certificate is for another processor", ""},
		{attest.CheckCertTCB, "certificate is for another firmware version", ""},
		{attest.CheckCertChip, "certificate is for another chip", ""},
		suppliedCerts, crlPresent, crlValid, notRevoked,
	},
	requirements: func(s *Section) requirements { return &snp{tee: tee{Section: s}, firmware: map[string]*firmware{}} },
}

// snp holds what a policy requires of AMD SEV-SNP.
type snp struct {
	tee
	// firmware is by product. A product that is absent may have any.
	firmware map[string]*firmware
	// aliasCheck is nil if the policy does not say.
	aliasCheck *bool
}

// firmware is the oldest that one product may have, with the mitigations that it must show.
type firmware struct {
	reported, committed, launch attest.TCB
	mitigations                 mitigations
}

// mitigations are the bits of a report's two mitigation vectors.
type mitigations struct{ launch, current attest.Bits }

func (s *snp) fields() []field {
	const chipIDSize, turinChipIDSize = 64, 8
	return []field{
		s.measurements.field(snpLayout),
		s.debug(),
		s.migration(func(c attest.Claims) bool { return c.SNP.MigrationAgent }),
		{waiver: missingCRL},
		s.productsField(),
		chipsField(func(c attest.Claims) attest.Hex { return c.SNP.ChipID }, "a chip id", chipIDSize, turinChipIDSize),
		s.aliasField(),
		vmplField(),
		{check: "alias_check", judge: s.judgeAlias},
		{check: "mitigations", judge: s.judgeMitigations},
		{check: "tcb", judge: s.judgeTCB},
		s.stockKernel("\n# To go on when the vendor's revocation list cannot be had:\n# allow: [missing_crl]"),
	}
}

func (s *snp) samples() (all []attest.Claims) {
	for _, product := range append(slices.Clone(s.products), "") {
		all = append(all, attest.Claims{Product: product, SNP: new(attest.SNPClaims)})
	}
	return all
}

func (s *snp) predict(m measure.Measurement) attest.Claims {
	c := attest.Claims{Measurement: m.Digest}
	if tcb := sim.SNPTCB(); s.platform.Simulated() {
		c.Product, c.SNP = sim.SNPProduct, &attest.SNPClaims{ReportedTCB: tcb, CurrentTCB: tcb, CommittedTCB: tcb, LaunchTCB: tcb, AliasCheckComplete: true}
	}
	return c
}

func (s *snp) pin(m measure.Measurement, _ *x509.Certificate) error {
	tcb := sim.SNPTCB()
	s.products, s.firmware[sim.SNPProduct] = []string{sim.SNPProduct}, &firmware{reported: tcb, committed: tcb, launch: tcb}
	return s.pinRegisters(m, checkMeasurement)
}

var snpLayout = layout{
	schema: mapping.Hex,
	read: func(v document.Value) measurement {
		return measurement{{checkMeasurement, v.Hex("an SEV-SNP measurement", measurementSize)}}
	},
	of:    func(c attest.Claims) measurement { return measurement{{checkMeasurement, c.Measurement}} },
	draft: func(_ Draft, m measurement) string { return cmp.Or(m.String(), document.Placeholder) },
}

func (s *snp) productsField() field {
	var byName mapping.Keys
	for _, name := range []string{"Milan", "Genoa", "Turin"} {
		f := new(firmware)
		keys := f.keys(name)
		byName = append(byName, mapping.Key{Name: name, Schema: keys.Schema(), Read: func(v document.Value) {
			if v.Present() {
				keys.Read(v)
				s.products, s.firmware[name] = append(s.products, name), f
			}
		}})
	}
	// An old report names its product only through its certificate, which may be absent.
	return s.withProducts(true, field{
		Key: mapping.Key{
			About: "The processor generations that are allowed, each with its oldest firmware", Schema: byName.Schema().NotEmpty(),
			Advice: `name each processor generation with its min_tcb, or write "products: any"`,
			Read: func(v document.Value) {
				if byName.Read(v); v.IsEmptyMap() {
					v.Faultf("is empty, which would refuse everything; name at least one")
				}
			},
		},
		draft: draftFirmware,
		warn: func(w *warnings) {
			w.add(s.anyProduct, `"products: any" sets no minimum firmware`)
			for _, product := range s.products {
				f := s.firmware[product]
				w.add(slices.Contains([]attest.TCB{f.reported, f.committed, f.launch}, attest.TCB{}), "%s has no minimum firmware", product)
			}
		},
	})
}

var bitsSchema = document.Named("bits", document.Either(document.Matching(`^(0[xX][0-9a-fA-F]+|[0-9]+)$`), document.Schema{Type: "integer"}))

func (f *firmware) keys(product string) mapping.Keys {
	schema := document.Named("tcb"+product, mapping.OrAny(tcbKeys(product, new(attest.TCB)).Schema()))
	readTCB := func(into *attest.TCB) func(document.Value) {
		return func(v document.Value) {
			if !v.Present() {
				*into = f.reported
			} else if !v.Is("any") {
				tcbKeys(product, into).Read(v)
			}
		}
	}
	return mapping.Keys{{
		Name: "min_tcb", About: "The oldest firmware that is allowed", Schema: schema, Read: readTCB(&f.reported),
		Advice: `give bootloader, tee, snp and microcode, or write "min_tcb: any"`,
	}, {
		Name: "min_committed_tcb", About: "The oldest to which the host can roll back (default: min_tcb)", Schema: schema, Read: readTCB(&f.committed),
	}, {
		Name: "min_launch_tcb", About: "The oldest under which the guest may have started (default: min_tcb)", Schema: schema, Read: readTCB(&f.launch),
	}, {
		Name: "mitigations", About: "The bits that the current mitigation vector must have", Schema: bitsSchema,
		Read: func(v document.Value) { f.mitigations.current = attest.Bits(v.Uint(math.MaxUint64)) },
	}, {
		Name: "launch_mitigations", About: "The bits that it must have had when the guest started (default: mitigations)", Schema: bitsSchema,
		Read: func(v document.Value) {
			if f.mitigations.launch = f.mitigations.current; v.Present() {
				f.mitigations.launch = attest.Bits(v.Uint(math.MaxUint64))
			}
		},
	}}
}

// hasFMC reports whether a product's TCB has a version for its first mutable code.
func hasFMC(product string) bool { return product == "Turin" }

func tcbKeys(product string, t *attest.TCB) mapping.Keys {
	part := func(name string, version *uint8) mapping.Key {
		return mapping.Key{
			Name: name, Schema: document.Number(0, math.MaxUint8), Advice: "give the oldest version allowed, or 0 for any",
			Read: func(v document.Value) { *version = uint8(v.Uint(math.MaxUint8)) },
		}
	}
	keys := mapping.Keys{part("bootloader", &t.Bootloader), part("tee", &t.TEE), part("snp", &t.SNP), part("microcode", &t.Microcode)}
	if hasFMC(product) {
		keys = append(keys, part("fmc", &t.FMC))
	}
	return keys
}

func (s *snp) judgeTCB(r namedRecorder, c attest.Claims) {
	f := s.firmware[c.Product]
	if f == nil || [3]attest.TCB{f.reported, f.committed, f.launch} == [3]attest.TCB{} {
		if s.anyProduct || f != nil {
			r.Note("no minimum firmware version was checked: AMD publishes no status, so only a policy's min_tcb can set one")
		}
		return
	}
	check := attest.Check{
		OK: true, Expected: "at least " + f.reported.String(), Actual: c.SNP.ReportedTCB.String(),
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
	r.Add(check, "firmware (TCB) is older than the policy's minimum")
}

func (s *snp) judgeMitigations(r namedRecorder, c attest.Claims) {
	if f := s.firmware[c.Product]; f != nil && f.mitigations != (mitigations{}) {
		m, has := f.mitigations, vectors(c.SNP)
		r.Add(attest.Check{
			OK: m.launch&^has.launch == 0 && m.current&^has.current == 0, Expected: "the bits " + m.String(), Actual: has.String(),
			Hint: "the host must apply AMD's mitigations and have its firmware verify them, then start the guest again",
		}, "the host lacks a mitigation that the policy requires")
	}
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

// showsFirmware reports whether a draft can take its firmware and settings from c.
func showsFirmware(c attest.Claims) bool { return c.SNP != nil && c.Product != "" }

func draftFirmware(_ Draft, c attest.Claims) string {
	text := "\n# The processors allowed, each with its oldest acceptable firmware."
	if !showsFirmware(c) {
		return text + "\n# Take the numbers from AMD's security bulletins, in this form:" +
			"\n#   Genoa:\n#     min_tcb: {bootloader: N, tee: N, snp: N, microcode: N}\nproducts: " + document.Placeholder
	}
	least := c.SNP.ReportedTCB
	for _, t := range []attest.TCB{c.SNP.CurrentTCB, c.SNP.CommittedTCB, c.SNP.LaunchTCB} {
		least = attest.TCB{
			FMC: min(least.FMC, t.FMC), Bootloader: min(least.Bootloader, t.Bootloader), TEE: min(least.TEE, t.TEE),
			SNP: min(least.SNP, t.SNP), Microcode: min(least.Microcode, t.Microcode),
		}
	}
	text += "\nproducts:\n  " + c.Product + ":\n    min_tcb: {"
	if hasFMC(c.Product) {
		text += fmt.Sprintf("fmc: %d, ", least.FMC)
	}
	text += fmt.Sprintf("bootloader: %d, tee: %d, snp: %d, microcode: %d}", least.Bootloader, least.TEE, least.SNP, least.Microcode)
	if seen := vectors(c.SNP); seen != (mitigations{}) {
		text += "\n    # The mitigations that AMD's firmware had verified, as bits.\n    mitigations: " + seen.current.String()
		if seen.launch != seen.current {
			text += "\n    launch_mitigations: " + seen.launch.String()
		}
	}
	return text
}

// aliasField is drafted beside the products, and judged with the other checks of the firmware.
func (s *snp) aliasField() field {
	return field{
		Key: mapping.Key{Name: "alias_check", About: "The firmware must have found no aliased memory (default: false)", Schema: document.BoolSchema, Read: func(v document.Value) {
			if v.Present() {
				s.aliasCheck = new(v.Bool())
			}
		}},
		draft: func(_ Draft, c attest.Claims) string {
			return "\n# Whether the firmware must have checked the host's memory for aliases (AMD-SB-3015).\nalias_check: " +
				strconv.FormatBool(!showsFirmware(c) || c.SNP.AliasCheckComplete)
		},
		warn: func(w *warnings) {
			w.add(s.aliasCheck != nil && !*s.aliasCheck, `"alias_check: false" accepts a host whose memory may be aliased, which lets it change the guest's`)
		},
	}
}

func (s *snp) judgeAlias(r namedRecorder, c attest.Claims) {
	if s.aliasCheck != nil && *s.aliasCheck {
		r.Add(attest.Check{
			OK: c.SNP.AliasCheckComplete, Expected: "complete", Actual: map[bool]string{true: "complete", false: "not complete"}[c.SNP.AliasCheckComplete],
			Hint: "a host with aliased memory can change the guest's; it needs the firmware of AMD-SB-3015, and then a reset",
		}, "the host's memory was not checked for aliases")
	}
}

func vmplField() field {
	const leastPrivileged = 3
	levels := []string{"0"}
	return field{
		Key: mapping.Key{
			Name: "vmpl", About: "The privilege levels that may have asked for the report (default: 0)", Schema: document.Some(document.Number(0, leastPrivileged)),
			Read: func(v document.Value) {
				if v.Present() {
					levels = nil
				}
				for _, item := range v.Some() {
					levels = append(levels, fmt.Sprint(item.Uint(leastPrivileged)))
				}
			},
		},
		check: "vmpl",
		judge: func(r namedRecorder, c attest.Claims) {
			level := fmt.Sprint(c.SNP.VMPL)
			r.Add(attest.Check{
				OK: slices.Contains(levels, level), Expected: strings.Join(levels, " or "), Actual: level,
				Hint: "the host, or less privileged software in the guest, chose this report's data",
			}, "report was requested at a privilege level (VMPL) that is not allowed")
		},
		draft: func(_ Draft, c attest.Claims) string {
			if !showsFirmware(c) {
				return ""
			}
			level := c.SNP.VMPL
			if level > leastPrivileged {
				level = 0 // the host asked for this report
			}
			return fmt.Sprintf("\n# The privilege level within the guest that asks for reports.\nvmpl: %d", level)
		},
		warn: func(w *warnings) {
			w.add(slices.Max(levels) != "0", "a VMPL above 0 trusts reports from less privileged software in the guest")
		},
		baseline: func() { levels = []string{"0", "1", "2", "3"} },
	}
}
