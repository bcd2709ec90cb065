package attest

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"fmt"
	"math/big"
	"slices"
	"testing"
	"time"

	"github.com/google/go-tpm/tpm2"

	"github.com/cloister/cloister/attest/internal/mint"
)

// A tpmMachine gives sound evidence, encoded by go-tpm, until a test changes a field.
type tpmMachine struct {
	root, ca   *mint.Signer
	template   *x509.Certificate
	valid      mint.Period
	attributes tpm2.TPMAObject
	pcrs       map[uint32][]byte
	logged     []event
	after      func(files map[string][]byte, ak *x509.Certificate)
}

var tpmBoot = []event{{0, 3, "StartupLocality\x00\x03"}, {0, 8, "firmware"}, {4, 1, "loader"}, {9, 1, "initrd"}}

func newTPMMachine() *tpmMachine {
	m := &tpmMachine{
		template: &x509.Certificate{KeyUsage: x509.KeyUsageDigitalSignature}, valid: always, logged: tpmBoot,
		attributes: tpm2.TPMAObject{FixedTPM: true, Restricted: true, SignEncrypt: true},
	}
	// An empty subject and a critical directory name, as the TCG has it.
	m.template.ExtraExtensions = []pkix.Extension{{Id: []int{2, 5, 29, 17}, Critical: true, Value: []byte{0x30, 4, 0xa4, 2, 0x30, 0}}}
	m.root = must(m.root.IssueP256(mint.CA(pkix.Name{CommonName: "TPM root"}, ""), always))
	m.ca = must(m.root.IssueP256(mint.CA(pkix.Name{CommonName: "TPM CA"}, ""), always))
	_, m.pcrs = agileLog(0x0b, crypto.SHA256, tpmBoot...)
	m.pcrs[10] = make([]byte, 32)
	return m
}

func (m *tpmMachine) verifier() *Verifier {
	return &Verifier{Now: func() time.Time { return today }, TPMRoots: []*x509.Certificate{m.root.Cert}}
}

func (m *tpmMachine) evidence(t testing.TB) *Evidence {
	digest := sha256.Sum256(slices.Concat(m.pcrs[0], m.pcrs[4], m.pcrs[9], m.pcrs[10]))
	quote := tpm2.Marshal(tpm2.TPMSAttest{
		Magic: tpm2.TPMGeneratedValue, Type: tpm2.TPMSTAttestQuote, ExtraData: tpm2.TPM2BData{Buffer: []byte("nonce")},
		ClockInfo: tpm2.TPMSClockInfo{Clock: 1, ResetCount: 2, RestartCount: 3}, FirmwareVersion: 4,
		Attested: tpm2.NewTPMUAttest(tpm2.TPMSTAttestQuote, &tpm2.TPMSQuoteInfo{
			PCRSelect: tpm2.TPMLPCRSelection{PCRSelections: []tpm2.TPMSPCRSelection{{Hash: tpm2.TPMAlgSHA256, PCRSelect: tpm2.PCClientCompatible.PCRs(0, 4, 9, 10)}}},
			PCRDigest: tpm2.TPM2BDigest{Buffer: digest[:]},
		}),
	})
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	signed := sha256.Sum256(quote)
	r, s, err := ecdsa.Sign(rand.Reader, key, signed[:])
	if err != nil {
		t.Fatal(err)
	}
	number := func(b []byte) tpm2.TPM2BECCParameter { return tpm2.TPM2BECCParameter{Buffer: b} }
	point, ak := must(key.PublicKey.Bytes()), must(m.ca.Issue(m.template, key, m.valid)).Cert
	values := map[string]Hex{}
	for i, v := range m.pcrs {
		values[fmt.Sprint(i)] = v
	}
	files := map[string][]byte{
		"signature": tpm2.Marshal(tpm2.TPMTSignature{SigAlg: tpm2.TPMAlgECDSA, Signature: tpm2.NewTPMUSignature(tpm2.TPMAlgECDSA,
			&tpm2.TPMSSignatureECC{Hash: tpm2.TPMAlgSHA256, SignatureR: number(r.Bytes()), SignatureS: number(s.Bytes())})}),
		"public": tpm2.Marshal(tpm2.TPMTPublic{
			Type: tpm2.TPMAlgECC, NameAlg: tpm2.TPMAlgSHA256, ObjectAttributes: m.attributes,
			Parameters: tpm2.NewTPMUPublicParms(tpm2.TPMAlgECC, &tpm2.TPMSECCParms{CurveID: tpm2.TPMECCNistP256}),
			Unique:     tpm2.NewTPMUPublicID(tpm2.TPMAlgECC, &tpm2.TPMSECCPoint{X: number(point[1:33]), Y: number(point[33:])}),
		}),
		"cert": ak.Raw, "ca": m.ca.Cert.Raw, "root": m.root.Cert.Raw, "pcrs": must(json.Marshal(values)),
	}
	files["log"], _ = agileLog(0x0b, crypto.SHA256, m.logged...)
	if m.after != nil {
		m.after(files, ak)
	}
	e := parse(t, quote)
	for _, file := range files {
		attach(t, e, file)
	}
	return e
}

func (m *tpmMachine) without(names ...string) {
	m.after = func(files map[string][]byte, _ *x509.Certificate) {
		for _, name := range names {
			delete(files, name)
		}
	}
}

func TestTPMChecks(t *testing.T) {
	another := func(name string) func(*tpmMachine) {
		return func(m *tpmMachine) {
			other := newTPMMachine()
			other.pcrs[10][0] = 1
			var file []byte
			other.after = func(files map[string][]byte, _ *x509.Certificate) { file = files[name] }
			other.evidence(t)
			m.after = func(files map[string][]byte, _ *x509.Certificate) { files[name] = file }
		}
	}
	for _, tc := range []struct {
		name          string
		change        func(*tpmMachine)
		notOK, reason string
		genuine       bool
	}{
		{"no log", func(m *tpmMachine) { m.without("log") }, "", "", true},
		{"values from the log alone", func(m *tpmMachine) { m.without("pcrs", "public") }, "", "", true},
		{"a PCR extended after boot", func(m *tpmMachine) { m.pcrs[10][0] = 1 }, "", "", true},
		{"no signature", func(m *tpmMachine) { m.without("signature") }, "signature?", "no signature", false},
		{"no key", func(m *tpmMachine) { m.without("cert", "public") }, "signature?", "no key", false},
		{"another quote's signature", another("signature"), "signature", "", false},
		{"a heap of signatures", func(m *tpmMachine) {
			m.after = func(files map[string][]byte, _ *x509.Certificate) {
				files["heap"] = must(json.Marshal(slices.Repeat([][]byte{files["signature"]}, maxPairs/2)))
			}
		}, "signature?", "2 keys and 65 signatures", false},
		{"another key's public area", another("public"), "ak", "another key", false},
		{"unrestricted key", func(m *tpmMachine) { m.attributes.Restricted = false }, "ak", "0x40002", false},
		{"exportable key", func(m *tpmMachine) { m.attributes.FixedTPM = false }, "ak", "0x50000", false},
		{"another key's certificate", another("cert"), "chain?", "no certificate", false},
		{"no intermediate", func(m *tpmMachine) { m.without("ca") }, "chain", "unknown authority", false},
		{"a root that only came along", func(m *tpmMachine) { *m = *newTPMMachine() }, "chain", "unknown authority", false},
		{"intermediate with a vast key", func(m *tpmMachine) {
			vast := &rsa.PublicKey{N: new(big.Int).SetBytes(slices.Repeat([]byte{0xff}, 1<<20)), E: 1<<31 - 1}
			m.after = func(files map[string][]byte, _ *x509.Certificate) {
				template := *m.ca.Cert
				files["ca"] = must(x509.CreateCertificate(rand.Reader, &template, m.root.Cert, vast, m.root.Key))
			}
		}, "chain", `unknown authority"`, false}, // with no word of a candidate that was tried
		{"certificate for decryption", func(m *tpmMachine) { m.template.KeyUsage = x509.KeyUsageKeyEncipherment }, "chain", "not for signing", false},
		{"expired certificate", func(m *tpmMachine) { m.valid = past }, "cert_validity", "expired", false},
		{"revoked certificate", func(m *tpmMachine) {
			m.after = func(files map[string][]byte, ak *x509.Certificate) { files["crl"] = must(m.ca.CRL(current, ak)) }
		}, "not_revoked", "was revoked", false},
		{"nothing gives the digest", func(m *tpmMachine) { m.without("pcrs", "log") }, "pcr_digest?", "", true},
		{"other values", func(m *tpmMachine) {
			another("pcrs")(m)
			m.logged = nil
		}, "pcr_digest event_log", "give another", true},
		{"log without the loader", func(m *tpmMachine) { m.logged = slices.Delete(slices.Clone(tpmBoot), 2, 3) }, "event_log", "PCR 4", true},
		{"log without the locality", func(m *tpmMachine) { m.logged = tpmBoot[1:] }, "event_log", "PCR 0", true},
		{"locality 4, by a hardware measurement alone", func(m *tpmMachine) {
			m.logged = slices.Concat([]event{{0, 0x80000010, "HCRTM"}}, tpmBoot[1:])
			_, registers := agileLog(0x0b, crypto.SHA256, slices.Concat([]event{{0, 3, "StartupLocality\x00\x04"}}, m.logged)...)
			m.pcrs[0] = registers[0]
		}, "", "", true},
		{"log with one more event", func(m *tpmMachine) { m.logged = append(slices.Clip(tpmBoot), event{9, 1, "x"}) }, "event_log", "PCR 9", true},
	} {
		t.Run(tc.name, func(t *testing.T) {
			m := newTPMMachine()
			v := m.verifier()
			wantOutcome(t, verify(t, v, m.evidence(t)), "", "")
			tc.change(m)
			r := verify(t, v, m.evidence(t))
			wantOutcome(t, r, tc.notOK, tc.reason)
			if r.Genuine != tc.genuine {
				t.Errorf("genuine = %v", r.Genuine)
			}
		})
	}
}

func TestTPMClaims(t *testing.T) {
	m := newTPMMachine()
	c := verify(t, m.verifier(), m.evidence(t)).Claims
	got := fmt.Sprintln(string(c.ReportData), c.TPM.Bank, c.TPM.SignatureHash, c.TPM.Selection, c.TPM.PCRsInLog, c.TPM.Events,
		c.TPM.Clock, c.TPM.ResetCount, c.TPM.RestartCount, c.TPM.FirmwareVersion, c.TPM.PCRs[4])
	if want := fmt.Sprintf("nonce sha256 sha256 [0 4 9 10] [0 4 9] 4 1 2 3 0x4 %x\n", m.pcrs[4]); got != want {
		t.Errorf("got  %swant %s", got, want)
	}
}

func TestTPMWithNoRootNamedIsNotGenuine(t *testing.T) {
	r := verify(t, new(Verifier), newTPMMachine().evidence(t))
	if wantOutcome(t, r, "chain?", "no root is named"); r.Genuine {
		t.Error("genuine")
	}
}

func TestTPMIsRefusedWithAnyByteChanged(t *testing.T) {
	m := newTPMMachine()
	refusesEveryChange(t, m.verifier(), m.evidence(t), "")
}
