package platforms

import (
	"bytes"
	"cmp"
	"crypto/sha1"
	"crypto/sha256"
	"crypto/sha512"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
)

var tpmFormat = &format{
	name: "tpm", parts: []string{"tpm"}, has: func(c attest.Claims) bool { return c.TPM != nil }, judgeBinding: judgeManifestPCR, exactNonce: true,
	caveat: "a TPM shows what was booted; it does not hide data from the host",
	verifierChecks: []verifierCheck{
		signature, {attest.CheckAK, "attestation key is not fit to sign quotes", ""}, chain, certValidity,
		{attest.CheckPCRDigest, "PCR values do not match the quote", "PCR values are absent"}, eventLog,
	},
	requirements: func(s *Section) requirements { return &tpm{Section: s, pcrs: &s.measurements} },
}

// tpm holds what a policy requires of a TPM 2.0 quote.
type tpm struct {
	*Section
	pcrs  *measurements
	roots []*x509.Certificate
}

const checkTPMStarts = "tpm_starts"

func (t *tpm) fields() []field {
	return []field{
		t.pcrs.field(t.layout()),
		t.rootsField(),
		{waiver: missingCRL},
		t.forbid("hash", waiver{
			word: "sha1", risk: "rests on a hash with known collisions", safe: "no SHA-1", unsafe: "SHA-1",
			reason: "quote rests on SHA-1", hint: "ask for a quote of the SHA-256 bank, signed with SHA-256",
		}, func(c attest.Claims) bool { return c.TPM.Bank == "sha1" || c.TPM.SignatureHash == "sha1" }),
		{check: checkTPMStarts}, // made by judgeManifestPCR
	}
}

func (t *tpm) samples() []attest.Claims { return []attest.Claims{{TPM: new(attest.TPMClaims)}} }

func (t *tpm) predict(m measure.Measurement) attest.Claims {
	c := &attest.TPMClaims{Selection: slices.Sorted(maps.Keys(m.PCRs)), PCRs: map[int]attest.Hex{}}
	for n, value := range m.PCRs {
		c.PCRs[n] = slices.Clone(value)
	}
	return attest.Claims{TPM: c}
}

func (t *tpm) pin(m measure.Measurement, root *x509.Certificate) error {
	if m.PCRs[0] == nil || root == nil {
		return errors.New("a TPM is pinned by its root and by PCRs that include the firmware's")
	}
	t.pcrs.allowed, t.roots = []measurement{quotedPCRs(t.predict(m))}, []*x509.Certificate{root}
	return nil
}

func pcrName(n int) string { return "pcr" + strconv.Itoa(n) }

func quotedPCRs(c attest.Claims) (m measurement) {
	if c.TPM != nil {
		for _, n := range c.TPM.Selection {
			m = append(m, register{pcrName(n), c.TPM.PCRs[n]})
		}
	}
	return m
}

func (t *tpm) layout() layout {
	const pcrCount = 24
	var keys mapping.Keys
	for n := range pcrCount {
		keys = append(keys, mapping.Key{Name: pcrName(n), Schema: mapping.Hex})
	}
	return layout{
		schema: document.Named("pcrs", keys.Schema().NotEmpty()),
		read: func(v document.Value) (m measurement) {
			f := keys.Read(v)
			for _, k := range keys {
				if value := f.Get(k.Name); value.Present() {
					m = append(m, register{k.Name, value.Hex("a PCR", sha1.Size, sha256.Size, sha512.Size384, sha512.Size)})
				}
			}
			if v.IsEmptyMap() {
				v.Faultf("name at least one PCR, such as pcr0")
			}
			return m
		},
		of: quotedPCRs,
		draft: func(_ Draft, m measurement) string {
			var names []string
			for _, r := range m {
				names = append(names, r.name)
			}
			return cmp.Or(m.draft(names...), m.draft(pcrName(0)))
		},
		explain: func(check *attest.Check, c attest.Claims) {
			check.Hint += "; for another machine, compare its event log with that of one you trust"
			check.Undecided = len(c.TPM.PCRs) == 0
		},
		warn: func(w *warnings) {
			w.add(slices.ContainsFunc(t.pcrs.allowed, func(m measurement) bool {
				return m.get("pcr0") == nil || m.get("pcr4") == nil && m.get("pcr7") == nil
			}), "without pcr0, and pcr4 or pcr7, a measurement leaves the boot open, and what boots can set the other PCRs")
		},
	}
}

func (t *tpm) rootsField() field {
	return field{
		Key: mapping.Key{
			Name: "roots", About: "The PEM certificates to which the attestation key must chain", Schema: RootsSchema(),
			Advice: "paste the PEM certificate to which attestation keys must chain", Read: func(v document.Value) { t.roots = ReadRoots(v) },
		},
		configure: func(v *attest.Verifier) { v.TPMRoots = slices.Clone(t.roots) },
		draft: func(d Draft, _ attest.Claims) string {
			const text = "\n# The PEM certificate to which attestation keys must chain, under \"roots: |\".\nroots: "
			if d.Root == nil {
				return text + document.Placeholder
			}
			root := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: d.Root.Raw})
			return text + "|\n  " + strings.ReplaceAll(strings.TrimSpace(string(root)), "\n", "\n  ")
		},
	}
}

// RootsSchema allows what ReadRoots reads.
func RootsSchema() document.Schema {
	return document.Some(document.Matching("-----BEGIN CERTIFICATE-----"))
}

// ReadRoots reads PEM text. A path would make a policy depend on where it is kept.
func ReadRoots(v document.Value) []*x509.Certificate {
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

// judgeManifestPCR requires the manifest's event in manifest.PCR, and no other before or after it.
func judgeManifestPCR(r Recorder, c attest.Claims, digest []byte) {
	quote, name, event := cmp.Or(c.TPM, new(attest.TPMClaims)), pcrName(manifest.PCR), manifest.PCREvent(digest)
	want, got := sha512.Sum384(append(make([]byte, sha512.Size384), event[:]...)), quote.PCRs[manifest.PCR]
	addBinding(r, bytes.Equal(got, want[:]), measurement{{name, want[:]}}, measurement{{name, got}})
	// A guest can restart its TPM by suspending, and then extend what it likes.
	r.Add(attest.Check{
		Name: checkTPMStarts, OK: quote.ResetCount == 1 && quote.RestartCount == 0, Hint: "each VM must have a new TPM",
		Expected: "1 reset and 0 restarts", Actual: fmt.Sprintf("%d resets and %d restarts", quote.ResetCount, quote.RestartCount),
	}, "the TPM has been started more than once")
}
