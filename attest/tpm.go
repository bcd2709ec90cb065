package attest

import (
	"bytes"
	"crypto"
	"crypto/x509"
	"encoding/asn1"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/cloister/cloister/attest/internal/eventlog"
	"github.com/cloister/cloister/attest/internal/pki"
	"github.com/cloister/cloister/attest/internal/tpm"
)

const (
	maxAKCertificates = 4
	// maxPairs bounds the pairs of signature and key that are tried. The sender
	// chose both, and a try can take milliseconds.
	maxPairs         = 128
	maxIssuerKeySize = 1100 // bytes: room for 8192 bits of RSA
)

var tpmFormat = &format{parse: func(b []byte) (part, error) {
	quote, err := tpm.ParseQuote(b)
	if quote == nil {
		return nil, err
	}
	return tpmPart{quote}, err
}}

// decodeTPM reads the JSON that the agent writes.
func decodeTPM(data []byte) (*Evidence, error) {
	var sent struct {
		Quote       []byte         `json:"quote"`
		Signature   []byte         `json:"signature"`
		Certificate []byte         `json:"certificate"`
		PCRs        map[int][]byte `json:"pcrs"`
		EventLog    []byte         `json:"event_log"`
	}
	if err := json.Unmarshal(data, &sent); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrUnrecognized, err)
	}
	quote, err := tpm.ParseQuote(sent.Quote)
	if quote == nil || err != nil {
		return nil, err
	}
	values := eventlog.Values{}
	for _, register := range quote.Selection {
		if value := sent.PCRs[register.Index]; register.Bank != 0 && len(value) == register.Bank.Size() {
			values[register] = value
		}
	}
	e := &Evidence{parts: []part{tpmPart{quote}}, with: companions{pcrs: []eventlog.Values{values}}}
	e.with.takeDER(sent.Certificate)
	keep(&e.with.signatures, tpm.ParseSignature(sent.Signature))
	keep(&e.with.logs, eventlog.Parse(sent.EventLog))
	return e, nil
}

type tpmPart struct{ *tpm.Quote }

func (tpmPart) format() *format { return tpmFormat }

func (p tpmPart) raw() []byte { return p.Raw }

func (tpmPart) simulated() bool { return false }

func (p tpmPart) claims(with *companions) Claims {
	values, _ := with.quotedPCRs(p.Quote)
	return tpmClaims(p.Quote, values)
}

func (p tpmPart) verify(r *run) bool {
	q := p.Quote
	values, contradicted := r.with.quotedPCRs(q)
	r.Claims = tpmClaims(q, values)
	key := r.checkTPMSignature(q)
	ok := key != nil && r.checkAK(key)
	ok = key != nil && r.checkAKChain(key) && ok
	r.checkPCRs(q, values, contradicted)
	return ok
}

func sameKey(a, b crypto.PublicKey) bool {
	key, ok := a.(interface{ Equal(crypto.PublicKey) bool })
	return ok && key.Equal(b)
}

// checkTPMSignature returns the key that signed q, or nil.
func (r *run) checkTPMSignature(q *tpm.Quote) crypto.PublicKey {
	const expected = "a valid signature by the attestation key"
	var keys []crypto.PublicKey
	for _, c := range r.with.certs {
		if !c.IsCA {
			keys = append(keys, c.PublicKey)
		}
	}
	for _, p := range r.with.publics {
		keys = append(keys, p.Key)
	}
	for _, der := range r.with.keys {
		if key, err := x509.ParsePKIXPublicKey(der); err == nil {
			keys = append(keys, key)
		}
	}
	if len(keys) == 0 || len(r.with.signatures) == 0 {
		r.undecided(CheckSignature, expected,
			either(len(keys) == 0, "no key was supplied", "no signature was supplied"),
			"supply the TPMT_SIGNATURE, and the key's certificate or public area, with the quote")
		return nil
	}
	if len(keys)*len(r.with.signatures) > maxPairs {
		r.undecided(CheckSignature, expected, fmt.Sprintf("%d keys and %d signatures are too many to pair", len(keys), len(r.with.signatures)),
			"supply only this quote's files")
		return nil
	}
	for _, s := range r.with.signatures {
		for _, key := range keys {
			if !s.Verify(key, q.Raw) {
				continue
			}
			r.signed(CheckSignature, true, "the attestation key", "")
			r.Claims.TPM.SignatureHash = hashName(s.Hash)
			r.used("signature.bin", s.Raw)
			if der, err := x509.MarshalPKIXPublicKey(key); err == nil {
				r.used("ak.der", der)
			}
			return key
		}
	}
	r.signed(CheckSignature, false, "the attestation key", "the quote was altered, or the signature or key belongs to another")
	return nil
}

// checkAK looks at the key's public area, if one came. A key that is not
// restricted signs anything, made-up quotes included. The area is not signed,
// so it can only count against the key: what counts for it is its certificate.
func (r *run) checkAK(key crypto.PublicKey) bool {
	const expected = "a restricted signing key that is fixed to its TPM"
	if len(r.with.publics) == 0 {
		return true
	}
	i := slices.IndexFunc(r.with.publics, func(p *tpm.Public) bool { return sameKey(p.Key, key) })
	if i < 0 {
		return r.check(CheckAK, false, expected, "the public area is that of another key", "supply the public area of the key that signed")
	}
	public := r.with.publics[i]
	r.used("ak_public.bin", public.Raw)
	return r.check(CheckAK, public.IsAK(), expected, fmt.Sprintf("attributes %#x", public.Attributes), "quote with an attestation key")
}

func (r *run) checkAKChain(key crypto.PublicKey) bool {
	if r.vouchedKey != nil {
		ok := sameKey(r.vouchedKey, key)
		return r.check(CheckChain, ok, "the key that the hardware's report binds", either(ok, "that key", "another key"),
			"the quote is from another machine; do not trust this evidence")
	}
	const expected = "a chain to a TPM root that the policy names"
	var p path
	var fault error
	certificates := 0
	for _, c := range r.with.certs {
		if c.IsCA || !sameKey(c.PublicKey, key) || p != nil || certificates == maxAKCertificates {
			continue
		}
		certificates++
		// The second try tells a chain that is out of date from none at all.
		for _, at := range []time.Time{r.now, c.NotBefore} {
			if p == nil {
				p, fault = r.akPath(c, at)
			}
		}
	}
	switch {
	case certificates == 0:
		r.undecided(CheckChain, expected, "no certificate was supplied for the key", "without one, nothing shows that the key is in a TPM")
		return false
	case len(r.verifier.TPMRoots) == 0:
		r.undecided(CheckChain, expected, "no root is named", "name the root of the TPM's maker or cloud in the policy")
		return false
	case p == nil:
		return r.check(CheckChain, false, expected, fmt.Sprintf("%.200q", fault.Error()), "supply the intermediate certificates, or name the right root")
	}
	r.check(CheckChain, true, expected, p.String(), "")
	r.used("ak_chain.pem", pki.EncodePEM(p...))
	ok := r.checkValidity(p)

	// TPM makers have no common service for revocation lists, so none is
	// demanded; those that came are held to the same rules as any.
	var needs []crlNeed
	for i, issuer := range p[1:] {
		if current, _, fault := r.crls(&r.with, issuer); current != nil || fault != "" {
			needs = append(needs, crlNeed{issuer: issuer, subjects: p[i : i+1], file: fmt.Sprintf("ak_crl%d", i)})
		}
	}
	return (needs == nil || r.checkRevocation(needs...)) && ok
}

func (r *run) akPath(cert *x509.Certificate, at time.Time) (path, error) {
	if cert.KeyUsage != 0 && cert.KeyUsage&x509.KeyUsageDigitalSignature == 0 {
		return nil, fmt.Errorf("%s is not for signing", certName(cert))
	}
	options := x509.VerifyOptions{
		Roots: x509.NewCertPool(), Intermediates: x509.NewCertPool(),
		CurrentTime: at, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageAny},
	}
	for _, c := range r.verifier.TPMRoots {
		options.Roots.AddCert(c)
	}
	for _, c := range r.with.certs {
		// The sender chose these keys, and a vast one takes minutes to compute with.
		if len(c.RawSubjectPublicKeyInfo) <= maxIssuerKeySize {
			options.Intermediates.AddCert(c)
		}
	}
	// The TCG puts the TPM's model in a critical alternative name, of a kind
	// that crypto/x509 does not read.
	leaf := *cert
	leaf.UnhandledCriticalExtensions = slices.DeleteFunc(slices.Clone(cert.UnhandledCriticalExtensions), asn1.ObjectIdentifier{2, 5, 29, 17}.Equal)
	chains, err := leaf.Verify(options)
	if err != nil {
		return nil, err
	}
	return chains[0], nil
}

// quotedPCRs returns values that give q's digest, from the lists of values and
// the event logs. Failing that, it says whether a complete list gave another.
func (c *companions) quotedPCRs(q *tpm.Quote) (values eventlog.Values, contradicted bool) {
	for _, list := range c.pcrs {
		values, ok := q.Values(func(r eventlog.Register) []byte { return list[r] })
		if ok {
			return values, false
		}
		contradicted = contradicted || values != nil
	}
	for _, l := range c.logs {
		if values, ok := q.Values(l.Value); ok {
			return values, false
		}
	}
	return nil, contradicted
}

func (r *run) checkPCRs(q *tpm.Quote, values eventlog.Values, contradicted bool) {
	expected := "PCR values with the digest " + Hex(q.Digest).String()
	switch {
	case values != nil:
		r.check(CheckPCRDigest, true, expected, fmt.Sprintf("%d values give it", len(values)), "")
		r.used("pcrs.txt", tpm.FormatPCRs(q.Selection, values))
	case contradicted:
		r.check(CheckPCRDigest, false, expected, "the values supplied give another", "read the PCRs again, together with the quote")
	default:
		r.undecided(CheckPCRDigest, expected, "not all the values were supplied", "supply the values, as tpm2_quote or tpm2_pcrread gives them")
	}

	log := r.checkEventLogs(r.with.logs, "the quoted PCRs", func(l *eventlog.Log) string {
		if values == nil {
			return "it does not give the PCR digest; PCRs that were extended after boot need their values supplied"
		}
		covered := false
		for _, register := range q.Selection {
			// Firmware owns the first eight, and logs all it puts there. The
			// system may extend the others without a word in this log.
			logged := l.Values[register] != nil
			if got := l.Value(register); (logged || register.Index < 8) && !bytes.Equal(got, values[register]) {
				return fmt.Sprintf("it gives PCR %d %x, the quote has %x", register.Index, got, values[register])
			}
			covered = covered || logged
		}
		return either(covered, "", "it extends none of the quoted PCRs")
	})
	if log != nil {
		t := r.Claims.TPM
		t.Events = log.Events
		t.PCRsInLog = slices.DeleteFunc(slices.Clone(t.Selection), func(i int) bool {
			return log.Values[eventlog.Register{Bank: q.Bank(), Index: i}] == nil
		})
	}
}

func hashName(h crypto.Hash) string {
	return strings.ToLower(strings.ReplaceAll(h.String(), "-", ""))
}

// tpmClaims describes the strongest of the quoted banks. values may be nil.
func tpmClaims(q *tpm.Quote, values eventlog.Values) Claims {
	t := &TPMClaims{Clock: q.Clock, ResetCount: q.ResetCount, RestartCount: q.RestartCount, FirmwareVersion: Bits(q.FirmwareVersion)}
	bank := q.Bank()
	if bank != 0 {
		t.Bank = hashName(bank)
	}
	if values != nil {
		t.PCRs = map[int]Hex{}
	}
	for _, register := range q.Selection {
		if register.Bank == bank {
			if t.Selection = append(t.Selection, register.Index); values != nil {
				t.PCRs[register.Index] = slices.Clone(values[register])
			}
		}
	}
	return Claims{Version: 2, Signer: "ak", Measurement: slices.Clone(q.Digest), ReportData: slices.Clone(q.Nonce), TPM: t}
}
