package attest

import (
	"crypto"
	"crypto/sha512"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"encoding/pem"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/cloister/cloister/attest/internal/mint"
	"github.com/cloister/cloister/attest/internal/snp"
)

func TestDecodeRemovesNoEncoding(t *testing.T) {
	report, files := newSNPMachine(snp.Milan, snp.VCEK).sign()
	e, err := Decode(report)
	if err != nil || !slices.Equal(e.Bytes(), report) {
		t.Fatalf("the bare report: %v", err)
	}
	for _, wrapped := range [][]byte{[]byte(Hex(report).String()), base64.StdEncoding.AppendEncode(nil, report), must(json.Marshal(map[string][]byte{"report": report}))} {
		parse(t, wrapped)
		if _, err := Decode(wrapped); !errors.Is(err, ErrUnrecognized) {
			t.Errorf("%.20q: got %v", wrapped, err)
		}
	}
	if err := e.AttachRelayed([][]byte{base64.StdEncoding.AppendEncode(nil, files[0])}); err != nil || e.with.count() != 0 {
		t.Errorf("a certificate in base64 gave %d items, and %v", e.with.count(), err)
	}
	if err := e.AttachRelayed(files); err != nil || e.with.count() != 4 {
		t.Errorf("three certificates and a list gave %d items, and %v", e.with.count(), err)
	}
}

func TestACertificateTableMayHoldFilesAsToolsWriteThem(t *testing.T) {
	report, files := newSNPMachine(snp.Milan, snp.VCEK).sign()
	block := string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: files[0]}))
	for _, file := range []string{string(files[0]) + "\x00", block, "\n" + block, "subject=CN = SEV-VCEK\n" + block, strings.TrimSpace(block) + "\x00\x00"} {
		table := must(mint.Table(snp.Entry{GUID: snp.GUIDVCEK, Data: []byte(file)}))
		if e, err := Decode(slices.Concat(report, table)); err != nil || len(e.with.certs) != 1 {
			t.Errorf("%.30q: %v", file, err)
		}
	}
}

// One more entry in the table is all that this platform needs: a vTPM whose key's
// digest is the data of an SEV-SNP report.
func TestEvidenceOfSeveralParts(t *testing.T) {
	const vTPM Platform = "snp-vtpm"
	known := platforms
	t.Cleanup(func() { platforms = known })
	platforms = append(slices.Clip(known), platformEntry{
		name: vTPM, formats: []*format{snpFormat, tpmFormat},
		vouchedKey: func(first part, with *companions) crypto.PublicKey {
			for _, c := range with.certs {
				if sha512.Sum512(c.RawSubjectPublicKeyInfo) == [64]byte(first.claims(with).ReportData) {
					return c.PublicKey
				}
			}
			return nil
		},
	})

	quote := func() (saved [][]byte, ak *x509.Certificate) {
		m := newTPMMachine()
		m.after = func(files map[string][]byte, c *x509.Certificate) {
			saved, ak = [][]byte{files["signature"], files["cert"], files["pcrs"]}, c
		}
		bare := m.evidence(t).Bytes()
		return append(saved, bare), ak
	}
	own, ak := quote()
	other, _ := quote()
	m := newSNPMachine(snp.Milan, snp.VCEK)
	digest := sha512.Sum512(ak.RawSubjectPublicKeyInfo)
	copy(m.report.Bytes(snp.ReportData), digest[:])
	report, collateral := m.sign()
	judge := func(report []byte, tpm ...[]byte) *Result {
		return verify(t, trusting(m.amd.ARK.Cert), parse(t, must(json.Marshal(append(tpm, report))), collateral...))
	}

	r := judge(report, own...)
	if wantOutcome(t, r, "", ""); r.Platform != vTPM || !r.Genuine || r.Claims.SNP == nil || r.Claims.TPM == nil || string(r.Claims.ReportData) != "nonce" {
		t.Errorf("got %+v", r)
	}
	forged := slices.Clone(report)
	forged[0x90] ^= 1
	for want, r := range map[string]*Result{"signature": judge(forged, own...), "chain": judge(report, append(other, ak.Raw)...)} {
		if wantOutcome(t, r, want, ""); r.Genuine {
			t.Errorf("genuine, with a failed %s", want)
		}
	}
	if r := judge(report, other...); r.Platform != SNP || r.Claims.TPM != nil {
		t.Errorf("a quote that the report does not bind counts: %+v", r)
	}
}
