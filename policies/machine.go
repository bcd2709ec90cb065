package policies

import (
	"cmp"
	"crypto/x509"
	"encoding/pem"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/rule"
)

// A machine is what a policy requires of one platform.
type machine struct {
	anyMeasurement bool
	measurements   []measurement
	anyProduct     bool
	products       []string
	// chips is empty if any chip will do.
	chips []attest.Hex
	// allowed holds the refusals that the policy waives.
	allowed []string
	rules   []rule.Rule

	// SEV-SNP. A product with no floor may have any firmware.
	floors map[string]*floor
	vmpls  []uint32
	// aliasCheck is nil if the policy does not say.
	aliasCheck  *bool
	mitigations map[string]mitigations

	// TDX. advisories is nil unless the policy lists them.
	statuses      []attest.TCBStatus
	advisories    []string
	minEvaluation int
	tcbUpdate     attest.TCBUpdate

	// TPM.
	roots []*x509.Certificate
}

// A floor is the oldest firmware allowed for one product.
type floor struct{ reported, committed, launch attest.TCB }

// mitigations are the bits that one product's report must have in each of its vectors.
type mitigations struct{ launch, current attest.Bits }

// The words of an "allow" list.
const (
	allowDebug      = "debug"
	allowMigration  = "migration"
	allowMissingCRL = "missing_crl"
	allowServiceTD  = "service_td"
	allowSEPTVE     = "sept_ve"
	allowSHA1       = "sha1"

	allowStockKernel   = "stock_kernel"
	allowUncheckedACPI = "unchecked_acpi"
)

var (
	// waivers are the words that each kind of platform has.
	waivers = map[attest.Platform][]string{
		attest.SNP: {allowDebug, allowMigration, allowMissingCRL, allowStockKernel},
		attest.TDX: {allowDebug, allowMigration, allowMissingCRL, allowServiceTD, allowSEPTVE, allowStockKernel, allowUncheckedACPI},
		attest.TPM: {allowMissingCRL, allowSHA1},
	}
	snpProducts = []string{"Milan", "Genoa", "Turin"}
	tdxProducts = []string{"Sapphire Rapids", "Emerald Rapids", "Granite Rapids", "Sierra Forest"}
	tcbUpdates  = []attest.TCBUpdate{attest.EarlyUpdate, attest.StandardUpdate}
	// acceptableStatuses leaves out Revoked and NoMatchingLevel, which Intel's rules reject.
	acceptableStatuses = []attest.TCBStatus{
		attest.UpToDate, attest.SWHardeningNeeded, attest.ConfigurationNeeded,
		attest.ConfigurationAndSWHardeningNeeded, attest.OutOfDate, attest.OutOfDateConfigurationNeeded,
	}
)

const (
	chipIDSize      = 64
	turinChipIDSize = 8
	ppidSize        = 16
	// lowestVMPL is the least privileged level within a guest.
	lowestVMPL = 3
)

// newMachine has the defaults of the keys that may be left out.
func newMachine() *machine {
	return &machine{vmpls: []uint32{0}, statuses: []attest.TCBStatus{attest.UpToDate}}
}

func (m *machine) allows(word string) bool { return slices.Contains(m.allowed, word) }

// hardware returns the platform whose format p uses.
func hardware(p attest.Platform) attest.Platform {
	return attest.Platform(strings.TrimPrefix(string(p), "sim-"))
}

func texts[T ~string](values []T) []string {
	all := make([]string, len(values))
	for i, v := range values {
		all[i] = string(v)
	}
	return all
}

func readMachines(v document.Value) map[attest.Platform]*machine {
	machines := map[attest.Platform]*machine{}
	f := v.Fields(texts(platforms)...)
	for _, platform := range platforms {
		if section := f.Get(string(platform)); section.Present() {
			machines[platform] = readMachine(hardware(platform), section)
		}
	}
	if v.IsEmptyMap() {
		v.Faultf("is empty, which would refuse everything; name at least one, such as snp or tdx")
	}
	return machines
}

func readMachine(platform attest.Platform, v document.Value) *machine {
	m := newMachine()
	var f document.Fields
	switch platform {
	case attest.SNP:
		f = v.Fields("measurements", "products", "alias_check", "vmpl", "chips", "allow", "rules")
		m.readSNP(f)
	case attest.TDX:
		f = v.Fields("measurements", "products", "tcb_statuses", "advisories", "tcb_update", "min_evaluation_number", "chips", "allow", "rules")
		m.readTDX(f)
	default:
		f = v.Fields("measurements", "roots", "allow", "rules")
		m.roots = readRoots(f.Need("roots", "paste the PEM certificate to which attestation keys must chain"))
	}
	for _, item := range f.Get("allow").List() {
		m.allowed = append(m.allowed, item.Word(waivers[platform]...))
	}
	list := f.Need("measurements", `list what "cloister measure" prints, or write "measurements: any"`)
	if m.anyMeasurement = list.Is("any"); !m.anyMeasurement {
		for _, item := range list.Some() {
			m.measurements = append(m.measurements, readMeasurement(platform, item))
		}
	}
	m.rules = rule.Read(f.Get("rules"), func() rule.Variables { return claimVariables(platform, attest.Claims{}) })
	return m
}

func (m *machine) readSNP(f document.Fields) {
	products := f.Need("products", `name each processor generation with its min_tcb, or write "products: any"`)
	if m.anyProduct = products.Is("any"); !m.anyProduct {
		m.floors, m.mitigations = map[string]*floor{}, map[string]mitigations{}
		byName := products.Fields(snpProducts...)
		for _, name := range snpProducts {
			if v := byName.Get(name); v.Present() {
				f := v.Fields("min_tcb", "min_committed_tcb", "min_launch_tcb", "mitigations", "launch_mitigations")
				m.products, m.floors[name], m.mitigations[name] = append(m.products, name), readFloor(name, f), readMitigations(f)
			}
		}
		if products.IsEmptyMap() {
			products.Faultf("is empty, which would refuse everything; name at least one")
		}
	}
	if v := f.Get("alias_check"); v.Present() {
		m.aliasCheck = new(v.Bool())
	}
	if v := f.Get("vmpl"); v.Present() {
		m.vmpls = nil
		for _, item := range v.Some() {
			m.vmpls = append(m.vmpls, uint32(item.Uint(lowestVMPL)))
		}
	}
	m.readChips(f, "a chip id", chipIDSize, turinChipIDSize)
}

func readMitigations(f document.Fields) mitigations {
	current := attest.Bits(f.Get("mitigations").Uint(math.MaxUint64))
	if v := f.Get("launch_mitigations"); v.Present() {
		return mitigations{attest.Bits(v.Uint(math.MaxUint64)), current}
	}
	return mitigations{current, current}
}

func readFloor(product string, f document.Fields) *floor {
	least := f.Need("min_tcb", `give bootloader, tee, snp and microcode, or write "min_tcb: any"`)
	fl := &floor{reported: readTCB(product, least)}
	fl.committed, fl.launch = fl.reported, fl.reported
	if v := f.Get("min_committed_tcb"); v.Present() {
		fl.committed = readTCB(product, v)
	}
	if v := f.Get("min_launch_tcb"); v.Present() {
		fl.launch = readTCB(product, v)
	}
	return fl
}

func tcbParts(product string) []string {
	keys := []string{"bootloader", "tee", "snp", "microcode"}
	if product == "Turin" {
		keys = append(keys, "fmc")
	}
	return keys
}

func readTCB(product string, v document.Value) attest.TCB {
	if v.Is("any") {
		return attest.TCB{}
	}
	keys := tcbParts(product)
	f, parts := v.Fields(keys...), map[string]uint8{}
	for _, key := range keys {
		parts[key] = uint8(f.Need(key, "give the oldest version allowed, or 0 for any").Uint(math.MaxUint8))
	}
	return attest.TCB{FMC: parts["fmc"], Bootloader: parts["bootloader"], TEE: parts["tee"], SNP: parts["snp"], Microcode: parts["microcode"]}
}

var advisoryID = regexp.MustCompile(`^INTEL-[A-Z]+-\d+$`)

func (m *machine) readTDX(f document.Fields) {
	products := f.Need("products", `name processor generations such as Emerald Rapids, or write "products: any"`)
	if m.anyProduct = products.Is("any"); !m.anyProduct {
		for _, item := range products.Some() {
			m.products = append(m.products, item.Word(tdxProducts...))
		}
	}
	if v := f.Get("tcb_statuses"); v.Present() {
		m.statuses = nil
		for _, item := range v.Some() {
			m.statuses = append(m.statuses, attest.TCBStatus(item.Word(texts(acceptableStatuses)...)))
		}
	}
	if v := f.Get("advisories"); v.Present() {
		m.advisories = []string{}
		for _, item := range v.List() {
			id, ok := item.Text()
			if id = strings.ToUpper(id); ok && !advisoryID.MatchString(id) {
				item.Faultf("want an id such as INTEL-SA-00960, got %s", document.Quote(id))
			}
			m.advisories = append(m.advisories, id)
		}
	}
	m.tcbUpdate = cmp.Or(attest.TCBUpdate(f.Get("tcb_update").Word(texts(tcbUpdates)...)), attest.EarlyUpdate)
	m.minEvaluation = int(f.Get("min_evaluation_number").Uint(math.MaxInt32))
	m.readChips(f, "a PPID", ppidSize)
}

func (m *machine) readChips(f document.Fields, what string, sizes ...int) {
	if f.Get("chips").Is("any") {
		return
	}
	for _, item := range f.Get("chips").Some() {
		id := item.Hex(what, sizes...)
		if id != nil && isZero(id) {
			item.Faultf("zeros are what any host reports when it masks the id, so they pin nothing")
		}
		m.chips = append(m.chips, id)
	}
}

func isZero(b []byte) bool { return !slices.ContainsFunc(b, func(c byte) bool { return c != 0 }) }

// readRoots reads PEM text. A path would make a policy depend on where it is kept.
func readRoots(v document.Value) []*x509.Certificate {
	var roots []*x509.Certificate
	for _, item := range v.Some() {
		text, ok := item.Text()
		if !ok {
			continue
		}
		found := 0
		for block, rest := pem.Decode([]byte(text)); block != nil; block, rest = pem.Decode(rest) {
			found++
			if cert, err := x509.ParseCertificate(block.Bytes); err != nil {
				item.Faultf("PEM block %d is not a certificate: %v", found, err)
			} else {
				roots = append(roots, cert)
			}
		}
		if found == 0 || found != strings.Count(text, "-----BEGIN") {
			item.Faultf(`want whole PEM certificates, pasted and indented under a line that ends in "|"`)
		}
	}
	return roots
}
