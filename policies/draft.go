package policies

import (
	"cmp"
	"crypto/x509"
	"embed"
	"encoding/pem"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/attest/sim"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/terms"
)

//go:embed production.yaml regulated.yaml ci.yaml
var templates embed.FS

// A Draft holds what is known towards a new policy.
type Draft struct {
	// Template is production, regulated or ci. Empty means ci for a simulated
	// platform or with TPMRoot, and production for any other.
	Template string
	Platform attest.Platform
	// Measurement is the guest bundle's predicted one. It is unused with Seen.
	Measurement measure.Measurement
	// SlimKernel and StockKernel say which kernel is measured, if that is known.
	SlimKernel, StockKernel bool
	// TPMRoot, if set, is the root of the software TPMs that are to be trusted.
	TPMRoot *x509.Certificate
	// Seen, if set, is trusted: its measurement, processor and firmware become
	// the policy's. Nothing that the baseline refuses is carried over.
	Seen *attest.Claims
	// Job is the one job to allow. Nil allows any, except under regulated.
	Job *Job
	// Data names the inputs of Job whose content may vary. The rest are pinned.
	Data []string
	// Tenants names, by a broker's key, its tenant whose secrets Job uses.
	Tenants map[manifest.Bytes32]string
	// Private names the variables of Job whose values must not be written. Each may have
	// any value, or is marked FILL-IN if it can choose the code.
	Private []string
	// Restore lets Job be a sandbox, and start from any checkpoint.
	Restore bool
	// Waivers go into "allow" under "release".
	Waivers []string
	Expires time.Time
}

// Render returns a commented policy. Whatever d does not tell is marked FILL-IN,
// and Parse refuses the policy until a person has replaced each mark.
func (d Draft) Render() ([]byte, error) {
	name, err := d.templateName()
	if err != nil {
		return nil, err
	}
	template, err := templates.ReadFile(name + ".yaml")
	if err != nil {
		return nil, fmt.Errorf("there is no template %q: choose production, regulated or ci", name)
	}
	// The first line says how to fill the template in.
	_, text, _ := strings.Cut(strings.ReplaceAll(string(template), "\r\n", "\n"), "\n")
	values := map[string]string{}
	switch {
	case d.Job != nil && d.Job.Manifest != nil:
		if values, err = d.jobValues(name); err != nil {
			return nil, err
		}
		nameTenants(values, d.Tenants)
	case len(d.Data) > 0:
		return nil, errors.New("data inputs are named, but there is no job")
	case d.Restore && name == "regulated":
		return nil, errNotRegulated
	case name == "regulated":
		for _, key := range []string{"image", "command", "inputs", "limits", "recipients"} {
			values[key] = document.Placeholder
		}
	default:
		text, _, _ = strings.Cut(text, "# The job. ")
		text += "# Any job may run. Conditions here would pin its image, command and inputs.\nmanifest: any\n"
	}
	for _, word := range d.Waivers {
		if !slices.Contains(releaseWaivers, word) {
			return nil, fmt.Errorf("there is no waiver %q: choose %s", word, strings.Join(releaseWaivers, " or "))
		}
		values["allow"] = "[" + strings.Join(d.Waivers, ", ") + "]"
		values["release"] = "\nallow: " + values["allow"]
	}
	values["platforms"] = "\n" + terms.Entry(string(d.Platform), d.machine())
	values["expires"] = document.Placeholder
	if !d.Expires.IsZero() {
		values["expires"] = d.Expires.UTC().Format(time.DateOnly)
	}
	return []byte(strings.TrimRight(fill(text, values), "\n") + "\n"), nil
}

func (d Draft) templateName() (string, error) {
	simulated := d.Platform.Simulated()
	switch {
	case !simulated && d.Platform != attest.SNP && d.Platform != attest.TDX && d.Platform != attest.TPM:
		return "", fmt.Errorf("there is no platform %q: choose %s", d.Platform, strings.Join(texts(platforms), ", "))
	case d.Template == "" && (simulated || d.TPMRoot != nil):
		return "ci", nil
	case d.Template == "production" && simulated:
		return "", fmt.Errorf("the production template never allows simulated evidence, which %s is; use the ci template", d.Platform)
	case d.Template == "ci" && d.Platform.Confidential():
		return "", fmt.Errorf("the ci template is for simulated evidence, which %s is not; use the production template", d.Platform)
	}
	return cmp.Or(d.Template, "production"), nil
}

var errNotRegulated = errors.New("the regulated template is for a job that has no egress and is not interactive")

func (d Draft) jobValues(template string) (map[string]string, error) {
	m := d.Job.Manifest
	if template == "regulated" && (len(m.Destinations()) > 0 || m.Interactive || d.Restore) {
		return nil, errNotRegulated
	}
	values, example, err := terms.Draft(m, d.Job.Disclosure, d.Data, d.Private)
	if err != nil {
		return nil, err
	}
	if d.Restore {
		values["interactive"], values["restore"] = "true", "true"
	}
	if template == "regulated" && len(m.Recipients) == 0 {
		values["recipients"] = document.Placeholder
		example += "\nrecipients: " + document.Placeholder
	}
	values["tests"] = "\n- accept: the job\n  " + strings.ReplaceAll(terms.Entry("job", example), "\n", "\n  ") + `
- refuse: a variable that loads other code
  like: the job
  job: {env: {LD_PRELOAD: /sandbox/other.so}}
  because: manifest_env
- refuse: a way out
  like: the job
  job: {egress: ["other.example:443"]}
  because: manifest_egress`
	return values, nil
}

// blank matches a key that is to be filled in, with the comment above it.
var blank = regexp.MustCompile(`(?m)((?:^ *#.*\n)*)^( *)(\w+): ` + document.Placeholder + `\n`)

// fill puts values into a template, and drops the keys for which it has none.
func fill(template string, values map[string]string) string {
	// Few jobs have these, so a template has no blanks for them.
	const limits = "  limits: " + document.Placeholder + "\n"
	for _, key := range []string{"packages", "network", "writable"} {
		if values[key] != "" && !strings.Contains(template, "\n  "+key+":") {
			template = strings.Replace(template, limits, limits+"  "+key+": "+document.Placeholder+"\n", 1)
		}
	}
	const terminal = "  terminal: " + document.Placeholder + "\n"
	template = strings.Replace(template, terminal, terminal+"  # The sandbox may start from any checkpoint, whose files may stand in for any input.\n  restore: "+document.Placeholder+"\n", 1)
	return blank.ReplaceAllStringFunc(template, func(match string) string {
		parts := blank.FindStringSubmatch(match)
		comment, indent, key := parts[1], parts[2], parts[3]
		if values[key] == "" {
			return ""
		}
		return comment + indent + strings.ReplaceAll(terms.Entry(key, values[key]), "\n", "\n"+indent) + "\n"
	})
}

// machine returns the block under the platform's name.
func (d Draft) machine() string {
	c := d.predicted()
	text := "\n# List the next one beside it for a rolling upgrade."
	if d.Seen != nil {
		c = *d.Seen
		text = "\n# Copied from one piece of evidence, so only as trustworthy as that guest."
	}
	text += "\nmeasurements:"
	switch hardware(d.Platform) {
	case attest.SNP:
		text += "\n  - " + orBlank(c.Measurement.String()) + draftSNP(c) + d.waivers(missingCRLLines)
	case attest.TDX:
		text += d.leaveRTMR0(draftRegisters(registers(c), registerNames(attest.TDX))) + draftTDX(c) + d.waivers("")
	default:
		var names []string
		for _, r := range registers(c) {
			names = append(names, r.name)
		}
		if c.TPM == nil || len(names) == 0 {
			names = []string{pcrName(0)}
		}
		text += draftRegisters(registers(c), names) +
			"\n# The PEM certificate to which attestation keys must chain, under \"roots: |\".\nroots: " + d.roots()
	}
	return text
}

func (d Draft) roots() string {
	if d.TPMRoot == nil {
		return document.Placeholder
	}
	text := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: d.TPMRoot.Raw})
	return "|\n  " + strings.ReplaceAll(strings.TrimSpace(string(text)), "\n", "\n  ")
}

// leaveRTMR0 settles the register that no file predicts, where that is safe.
func (d Draft) leaveRTMR0(registers string) string {
	const blank = "rtmr0: " + document.Placeholder
	if d.SlimKernel {
		return strings.Replace(registers, blank, "# The host's ACPI tables and memory map. The slim kernel confines their code.\n    rtmr0: any", 1)
	}
	return strings.Replace(registers, blank, "# The host's ACPI tables and memory map: take it from a run on a host that you trust.\n    "+blank, 1)
}

// waivers returns the "allow" list that d calls for, or else otherwise.
func (d Draft) waivers(otherwise string) string {
	if !d.StockKernel || !d.Platform.Confidential() {
		return otherwise
	}
	return "\n# Debian's kernel runs the host's ACPI code with the guest's memory in reach." +
		"\n# The slim kernel needs no such waiver.\nallow: [" + allowStockKernel + "]"
}

// predicted returns the claims that a bundle and a platform alone foretell.
func (d Draft) predicted() attest.Claims {
	c := attest.Claims{Measurement: d.Measurement.Digest}
	for _, value := range d.Measurement.RTMRs {
		c.RTMRs = append(c.RTMRs, value)
	}
	switch tcb := sim.SNPTCB(); d.Platform {
	case attest.SimSNP:
		c.Product, c.SNP = sim.SNPProduct, &attest.SNPClaims{ReportedTCB: tcb, CurrentTCB: tcb, CommittedTCB: tcb, LaunchTCB: tcb, AliasCheckComplete: true}
	case attest.SimTDX:
		c.Product, c.TDX = sim.TDXProduct, &attest.TDXClaims{TCBEvaluationDataNumber: sim.TDXEvaluationNumber}
	case attest.TDX:
		c.TDX = new(attest.TDXClaims)
	case attest.TPM:
		c.TPM = &attest.TPMClaims{Selection: slices.Sorted(maps.Keys(d.Measurement.PCRs)), PCRs: map[int]attest.Hex{}}
		for n, value := range d.Measurement.PCRs {
			c.TPM.PCRs[n] = value
		}
	}
	return c
}

func orBlank(text string) string { return cmp.Or(text, document.Placeholder) }

func draftRegisters(m measurement, names []string) string {
	text, lead := "", "\n  - "
	for _, name := range names {
		text += lead + name + ": " + orBlank(m.get(name).String())
		lead = "\n    "
	}
	return text
}

const missingCRLLines = "\n# To go on when the vendor's revocation list cannot be had:\n# allow: [missing_crl]"

const aliasLines = "\n# Whether the firmware must have checked the host's memory for aliases (AMD-SB-3015).\nalias_check: "

func draftSNP(c attest.Claims) string {
	text := "\n# The processors allowed, each with its oldest acceptable firmware."
	if c.SNP == nil || c.Product == "" {
		return text + "\n# Take the numbers from AMD's security bulletins, in this form:" +
			"\n#   Genoa:\n#     min_tcb: {bootloader: N, tee: N, snp: N, microcode: N}\nproducts: " + document.Placeholder + aliasLines + "true"
	}
	text += "\nproducts:\n  " + c.Product + ":"
	least := c.SNP.ReportedTCB
	for _, t := range []attest.TCB{c.SNP.CurrentTCB, c.SNP.CommittedTCB, c.SNP.LaunchTCB} {
		least = attest.TCB{
			FMC: min(least.FMC, t.FMC), Bootloader: min(least.Bootloader, t.Bootloader), TEE: min(least.TEE, t.TEE),
			SNP: min(least.SNP, t.SNP), Microcode: min(least.Microcode, t.Microcode),
		}
	}
	fmc := ""
	if c.Product == "Turin" {
		fmc = fmt.Sprintf("fmc: %d, ", least.FMC)
	}
	text += fmt.Sprintf("\n    min_tcb: {%sbootloader: %d, tee: %d, snp: %d, microcode: %d}", fmc, least.Bootloader, least.TEE, least.SNP, least.Microcode)
	if seen := vectors(c.SNP); seen != (mitigations{}) {
		text += "\n    # The mitigations that AMD's firmware had verified, as bits.\n    mitigations: " + seen.current.String()
		if seen.launch != seen.current {
			text += "\n    launch_mitigations: " + seen.launch.String()
		}
	}
	text += aliasLines + strconv.FormatBool(c.SNP.AliasCheckComplete)
	vmpl := c.SNP.VMPL
	if vmpl > lowestVMPL {
		vmpl = 0
	}
	return text + fmt.Sprintf("\n# The privilege level within the guest that asks for reports.\nvmpl: %d", vmpl)
}

func draftTDX(c attest.Claims) string {
	text := "\nproducts: " + cmp.Or(c.Product, "any") +
		"\n# Intel's judgement of the firmware.\ntcb_statuses: [UpToDate]" +
		"\n# Intel's current documents, which count a flaw from the day of its disclosure.\ntcb_update: early" +
		"\n# The oldest edition of that judgement that counts.\nmin_evaluation_number: "
	if c.TDX == nil || c.TDX.TCBEvaluationDataNumber == 0 {
		return text + document.Placeholder
	}
	return text + fmt.Sprint(c.TDX.TCBEvaluationDataNumber)
}
