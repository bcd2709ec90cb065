package attest

import (
	"bytes"
	"crypto/x509"
	"encoding/asn1"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"slices"

	"github.com/cloister/cloister/attest/internal/eventlog"
	"github.com/cloister/cloister/attest/internal/snp"
	"github.com/cloister/cloister/attest/internal/tdx"
	"github.com/cloister/cloister/attest/internal/tpm"
)

// Two identifiers in DER, by which to recognise a structure that is damaged.
const (
	oidCommonName = "\x06\x03\x55\x04\x03"
	oidCRLNumber  = "\x06\x03\x55\x1d\x14"
)

// companions is everything, other than the evidence, that a check may use. All
// of it is untrusted.
type companions struct {
	certs      []*x509.Certificate
	crls       []*x509.RevocationList
	documents  []*tdx.Document
	logs       []*eventlog.Log
	signatures []*tpm.Signature
	publics    []*tpm.Public
	keys       [][]byte // SubjectPublicKeyInfo
	pcrs       []eventlog.Values
	// damaged holds what is meant for a certificate or revocation list but
	// cannot be read, lest it pass for one that is absent.
	damaged [][]byte
}

func (c *companions) count() int {
	return len(c.certs) + len(c.crls) + len(c.documents) + len(c.logs) + len(c.signatures) +
		len(c.publics) + len(c.keys) + len(c.pcrs) + len(c.damaged)
}

// collateral is the part that a vendor's service could have supplied.
func (c *companions) collateral() companions {
	return companions{certs: c.certs, crls: c.crls, documents: c.documents}
}

// plus returns the union, and changes neither operand. It keeps one copy of a
// certificate, so that repeats do not multiply the signatures to be tried.
func (c companions) plus(d companions) companions {
	c.certs = slices.Clip(c.certs)
	for _, cert := range d.certs {
		if !slices.ContainsFunc(c.certs, cert.Equal) {
			c.certs = append(c.certs, cert)
		}
	}
	return companions{
		certs: c.certs, crls: slices.Concat(c.crls, d.crls), documents: slices.Concat(c.documents, d.documents),
		logs: slices.Concat(c.logs, d.logs), signatures: slices.Concat(c.signatures, d.signatures),
		publics: slices.Concat(c.publics, d.publics), keys: slices.Concat(c.keys, d.keys),
		pcrs: slices.Concat(c.pcrs, d.pcrs), damaged: slices.Concat(c.damaged, d.damaged),
	}
}

// AttachRelayed adds certificates and revocation lists in DER or PEM, and Intel's JSON documents,
// from a party who is not trusted to choose the latest. They count as if they had come
// with the evidence: a Source is still asked for newer ones.
func (e *Evidence) AttachRelayed(files [][]byte) error {
	with, err := decodeCollateral(files)
	e.with = e.with.plus(with)
	return err
}

func keep[T any](list *[]*T, item *T) bool {
	if item != nil {
		*list = append(*list, item)
	}
	return item != nil
}

// takePEM keeps the collateral in the blocks that text starts with, whatever their labels.
func (c *companions) takePEM(text []byte) (taken bool) {
	if !bytes.HasPrefix(text, []byte("-----BEGIN ")) {
		return false
	}
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		taken = c.takeCollateral(block.Bytes) || taken
	}
	return taken
}

// takeCollateral keeps DER, or one of Intel's documents.
func (c *companions) takeCollateral(b []byte) bool {
	var members map[string]json.RawMessage
	if json.Unmarshal(b, &members) == nil {
		return keep(&c.documents, tdx.ParseDocument(bytes.TrimSpace(b), members))
	}
	return c.takeDER(b)
}

// takeTable keeps what an SEV-SNP certificate table holds.
func (c *companions) takeTable(b []byte) (bool, error) {
	entries, err := snp.ParseTable(b)
	for _, e := range entries {
		// A host copies its files into the table, with any text before a PEM block and zeros after it.
		text := bytes.TrimRight(e.Data[max(bytes.Index(e.Data, []byte("-----BEGIN ")), 0):], "\x00")
		if !c.takePEM(text) && !c.takeDER(e.Data) {
			return false, fmt.Errorf("certificate table: entry %s is not a certificate or revocation list", e.GUID)
		}
	}
	return len(entries) > 0, err
}

// hasDamaged reports whether a damaged revocation list, or else a damaged
// certificate, bears the name or key id of cert.
func (c *companions) hasDamaged(crl bool, cert *x509.Certificate) bool {
	return slices.ContainsFunc(c.damaged, func(b []byte) bool {
		return bytes.Contains(b, []byte(oidCRLNumber)) == crl &&
			(bytes.Contains(b, cert.RawSubject) || len(cert.SubjectKeyId) > 0 && bytes.Contains(b, cert.SubjectKeyId))
	})
}

// takeDER keeps the certificates, revocation lists and public keys that b
// starts with.
func (c *companions) takeDER(b []byte) (taken bool) {
	const sequence = 0x30
	for len(b) > 0 && b[0] == sequence {
		var v asn1.RawValue
		rest, _ := asn1.Unmarshal(b, &v) // on an error v is empty, and nothing below parses
		if cert, err := x509.ParseCertificate(v.FullBytes); err == nil {
			c.certs = append(c.certs, cert)
		} else if crl, err := x509.ParseRevocationList(v.FullBytes); err == nil {
			c.crls = append(c.crls, crl)
		} else if _, err := x509.ParsePKIXPublicKey(v.FullBytes); err == nil {
			c.keys = append(c.keys, v.FullBytes)
		} else if bytes.Contains(b, []byte(oidCommonName)) || bytes.Contains(b, []byte(oidCRLNumber)) {
			c.damaged = append(c.damaged, b)
			return true
		} else {
			break
		}
		b, taken = rest, true
	}
	return taken
}
