package policies

import (
	"math"

	"github.com/cloister/cloister/attest"
	d "github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/terms"
)

// Schema returns a JSON Schema of the policy's format, for editors and linters. It
// knows the keys and the forms of their values. Only [Parse] finds every fault.
func Schema() []byte {
	s := d.Object(nil, "version", "platforms", "manifest")
	anything := d.Words("any")
	// YAML takes a digest that has only decimal digits for a number.
	hex := s.Define("hex", d.Either(d.Matching(`^(0[xX])?[0-9a-fA-F][0-9a-fA-F:\s]{15,}$`), d.Schema{Type: "number"}))
	rules := s.Define("rules", d.List(d.Object(d.Keys{
		"says": d.TextSchema.About("What the rule requires, for people"),
		"cel":  d.TextSchema.About("A CEL expression that must be true"),
	}, "says", "cel")).About("CEL rules, which can only narrow what the other keys allow"))
	date := d.Matching(`^[0-9]{4}[-/][0-9]{2}[-/][0-9]{2}`)
	pem := d.Some(d.Matching("-----BEGIN CERTIFICATE-----"))

	machine := func(measurement d.Schema, allow []string, keys d.Keys, required string) d.Schema {
		keys["measurements"] = d.Either(anything, d.Some(measurement)).About(`The guests that may boot, as "cloister measure" prints them`)
		keys["allow"] = d.List(d.Words(allow...)).About("Refusals to waive")
		keys["rules"] = rules
		return d.Object(keys, "measurements", required)
	}
	chips := d.Either(anything, d.Some(hex)).About("The only chips that may run the guest")
	snp := s.Define("snp", machine(hex, waivers[attest.SNP], d.Keys{
		"products":    d.Either(anything, productsSchema(&s)).About("The processor generations that are allowed, each with its oldest firmware"),
		"alias_check": d.BoolSchema.About("The firmware must have found no aliased memory (default: false)"),
		"vmpl":        d.Some(d.Number(0, lowestVMPL)).About("The privilege levels that may have asked for the report (default: 0)"),
		"chips":       chips,
	}, "products"))
	registers := d.Object(d.Keys{"mrtd": hex, "rtmr0": d.Either(anything, hex), "rtmr1": hex, "rtmr2": hex, "rtmr3": hex}, registerNames(attest.TDX)...)
	tdx := s.Define("tdx", machine(s.Define("registers", registers), waivers[attest.TDX], d.Keys{
		"products":              d.Either(anything, d.Some(d.Words(tdxProducts...))).About("The processor generations that are allowed"),
		"tcb_statuses":          d.Some(d.Words(texts(acceptableStatuses)...)).About("Intel's statuses that are accepted (default: UpToDate)"),
		"advisories":            d.List(d.Matching(advisoryID.String())).About("The only advisories that may apply"),
		"tcb_update":            d.Words(texts(tcbUpdates)...).About("The edition of Intel's TCB documents to ask for (default: early)"),
		"min_evaluation_number": d.Number(0, math.MaxInt32).About("The oldest edition of Intel's collateral that counts"),
		"chips":                 chips,
	}, "products"))
	pcrs := d.Keys{}
	for n := range pcrCount {
		pcrs[pcrName(n)] = hex
	}
	tpm := machine(s.Define("pcrs", d.Object(pcrs).NotEmpty()), waivers[attest.TPM], d.Keys{
		"roots": pem.About("The PEM certificates to which the attestation key must chain"),
	}, "roots")

	conditions, example := terms.Schemas(&s, hex, rules)
	test := d.Object(d.Keys{
		"accept":     d.TextSchema.About("The name of a case that the policy must accept"),
		"refuse":     d.TextSchema.About("The name of a case that the policy must refuse"),
		"because":    d.Words(checkNames()...).About("The check that must fail"),
		"job":        example.About("A job, in the keys of manifest with one value each"),
		"like":       d.TextSchema.About("An earlier case whose job this one starts from"),
		"evidence":   d.TextSchema.About("A report or a quote, relative to the policy"),
		"collateral": d.List(d.TextSchema).About("Folders of certificates and lists for the evidence"),
		"at":         date.About("The time at which to judge the evidence"),
	})
	test.AllOf = []d.Schema{
		{OneOf: []d.Schema{{Required: []string{"accept"}}, {Required: []string{"refuse", "because"}}}},
		{OneOf: []d.Schema{{Required: []string{"job"}}, {Required: []string{"evidence"}}}},
	}
	s.Properties = d.Keys{
		"version":     d.VersionSchema,
		"description": d.TextSchema.About("Text for people"),
		"expires":     date.About("The date (00:00 UTC) or time from which everything is refused"),
		"platforms": d.Object(d.Keys{"snp": snp, "tdx": tdx, "tpm": tpm, "sim-snp": snp, "sim-tdx": tdx}).NotEmpty().
			About("The machines that may run the job. Only snp and tdx hide it from the host"),
		"simulator_roots": pem.About("The PEM roots of another installation's simulator"),
		"manifest":        d.Either(anything, conditions).About("Conditions on the job. Whatever they do not allow must be absent or at its default"),
		"release": d.Object(d.Keys{
			"delivery":     d.Matching(`^(file|header:.+)$`).About("How the workload gets the secret: file, or header:HOST"),
			"max":          d.Either(anything, d.Number(1, math.MaxInt64)).About("How often each version may be released"),
			"max_per_file": d.Either(anything, d.Number(1, math.MaxInt64)).About("How often a sealing key may open each sealed file"),
			"allow":        d.List(d.Words(releaseWaivers...)).About("A broker's refusals of this policy to waive"),
		}).About("Terms that a key broker applies to a secret under this policy"),
		"tests": d.List(s.Define("test", test)).About(`Cases for "cloister policy test"`),
	}
	return s.File("A Cloister policy")
}

func productsSchema(root *d.Schema) d.Schema {
	products, bits := d.Keys{}, root.Define("bits", d.Either(d.Matching(`^(0[xX][0-9a-fA-F]+|[0-9]+)$`), d.Schema{Type: "integer"}))
	for _, product := range snpProducts {
		parts := d.Keys{}
		for _, key := range tcbParts(product) {
			parts[key] = d.Number(0, math.MaxUint8)
		}
		tcb := root.Define("tcb"+product, d.Either(d.Words("any"), d.Object(parts, tcbParts(product)...)))
		products[product] = d.Object(d.Keys{
			"min_tcb":            tcb.About("The oldest firmware that is allowed"),
			"min_committed_tcb":  tcb.About("The oldest to which the host can roll back (default: min_tcb)"),
			"min_launch_tcb":     tcb.About("The oldest under which the guest may have started (default: min_tcb)"),
			"mitigations":        bits.About("The bits that the current mitigation vector must have"),
			"launch_mitigations": bits.About("The bits that it must have had when the guest started (default: mitigations)"),
		}, "min_tcb")
	}
	return d.Object(products).NotEmpty()
}
