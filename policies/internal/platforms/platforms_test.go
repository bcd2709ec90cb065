package platforms

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/policies/document"
)

// failures records the names of the checks that fail.
type failures []string

func (f *failures) Note(string) {}

func (f *failures) Add(c attest.Check, _ string) {
	if !c.OK {
		*f = append(*f, c.Name)
	}
}

// snpWithQuote stands for a cloud's platform, whose evidence is an SNP report and a vTPM quote.
type snpWithQuote struct {
	requirements
	quote *tpm
}

func (s snpWithQuote) fields() []field {
	pcrs := s.quote.pcrs.field(s.quote.layout())
	pcrs.Name = "pcrs"
	return append(s.requirements.fields(), pcrs)
}

func TestAFormatCanReuseTheFieldsOfOthers(t *testing.T) {
	joined := *snpFormat
	joined.parts = []string{"snp", "tpm"}
	joined.requirements = func(s *Section) requirements {
		return snpWithQuote{snpFormat.requirements(s), &tpm{Section: s, pcrs: new(measurements)}}
	}
	s := entry{"cloud-snp", &joined}.section()
	doc, root, err := document.Read("p", []byte(`{measurements: any, products: any, allow: debug, pcrs: {pcr4: `+strings.Repeat("04", 32)+`},
  rules: {says: both, cel: claims.snp.ecc_enabled && claims.tpm.bank == "sha256"}}`))
	if err != nil {
		t.Fatal(err)
	}
	if s.keys().Read(root); doc.Err() != nil {
		t.Fatal(doc.Err())
	}
	if got := fmt.Sprint(s.keys().Schema().Required); got != "[measurements products pcrs]" {
		t.Errorf("the schema requires %s", got)
	}
	for want, change := range map[string]func(attest.Claims){
		"[]":            func(attest.Claims) {},
		"[vmpl]":        func(c attest.Claims) { c.SNP.VMPL = 1 },
		"[measurement]": func(c attest.Claims) { c.TPM.PCRs[4][0]++ },
		"[rule]":        func(c attest.Claims) { c.TPM.Bank = "sha384" },
	} {
		c := attest.Claims{
			Debug: true, SNP: &attest.SNPClaims{ECCEnabled: true},
			TPM: &attest.TPMClaims{Bank: "sha256", Selection: []int{4}, PCRs: map[int]attest.Hex{4: bytes.Repeat([]byte{4}, 32)}},
		}
		change(c)
		var got failures
		if s.Judge(&got, c); fmt.Sprint(got) != want {
			t.Errorf("got the failures %v, want %s", got, want)
		}
	}
}

// A simulator's section must not weaken what is asked of Intel for hardware.
func TestOnlyHardwareConfiguresTheVerifier(t *testing.T) {
	_, root, err := document.Read("p", []byte("{tdx: {tcb_update: early}, sim-tdx: {tcb_update: standard}}"))
	if err != nil {
		t.Fatal(err)
	}
	sections, v := Read(root), new(attest.Verifier)
	sections[attest.TDX].Configure(v)
	if sections[attest.SimTDX].Configure(v); v.TCBUpdate != attest.EarlyUpdate {
		t.Errorf("got %q", v.TCBUpdate)
	}
}
