package attest

import (
	"bytes"
	"crypto/x509"
	"encoding/asn1"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/cloister/cloister/attest/internal/eventlog"
	"github.com/cloister/cloister/attest/internal/snp"
	"github.com/cloister/cloister/attest/internal/tdx"
	"github.com/cloister/cloister/attest/internal/tpm"
	"github.com/cloister/cloister/attest/internal/unwrap"
)

const maxDirEntries = 4096

// Two identifiers in DER, by which to recognise a structure that is damaged.
const (
	oidCommonName = "\x06\x03\x55\x04\x03"
	oidCRLNumber  = "\x06\x03\x55\x1d\x14"
)

// Attach adds a companion file, recognised by content and in any form that
// Parse reads: certificates, a certificate table, a revocation list, Intel's
// TCB info or QE identity, an event log, or a TPM's signature, key or PCR
// values. Nothing becomes trusted by being attached, a root least of all.
func (e *Evidence) Attach(data []byte) error {
	found, err := readCompanions(data)
	if err != nil {
		return err
	}
	e.with, e.attached = e.with.plus(found), e.attached.plus(found)
	return nil
}

// AttachRelayed adds the certificates, revocation lists and TCB documents among files
// that came from a party who is not trusted to choose the latest. They count as if
// they had come with the evidence: a Source is still asked for newer ones.
func (e *Evidence) AttachRelayed(files [][]byte) error {
	var with companions
	for _, file := range files {
		f := finder{limit: maxCarried}
		if err := f.search(file); err != nil {
			return err
		}
		if with = with.plus(f.with.collateral()); with.count() > maxCarried {
			return fmt.Errorf("it holds too many certificates and other items; the limit is %d", maxCarried)
		}
	}
	e.with = e.with.plus(with)
	return nil
}

// AttachDir attaches the files directly inside dir. It passes over those that
// Attach would refuse, so a folder may hold anything else as well. Where
// several files could serve, such as two event logs, one that fits is enough.
func (e *Evidence) AttachDir(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	if len(entries) > maxDirEntries {
		return fmt.Errorf("%s has %d entries; the limit is %d", dir, len(entries), maxDirEntries)
	}
	var with companions
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() || info.Size() > MaxSize {
			continue
		}
		data, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		if found, err := readCompanions(data); err == nil {
			with = with.plus(found)
		}
	}
	e.with, e.attached = e.with.plus(with), e.attached.plus(with)
	return nil
}

func readCompanions(data []byte) (companions, error) {
	f := finder{limit: maxAttached}
	if err := f.search(data); err != nil {
		return companions{}, err
	}
	if f.with.count() == 0 {
		return companions{}, fmt.Errorf("%w: no certificate, collateral, event log or TPM structure found", ErrUnrecognized)
	}
	return f.with, nil
}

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

// take keeps p, if it is a companion.
func (c *companions) take(p unwrap.Part) bool {
	switch {
	case p.Members != nil:
		// These two leave other members still to be seen.
		c.keepPCRs(tpm.PCRsFromList(p.Members["pcrs"]))
		c.documents = append(c.documents, tdx.JoinDocuments(p.Members)...)
		return keep(&c.documents, tdx.ParseDocument(p.Data, p.Members)) || c.keepPCRs(tpm.PCRsFromJSON(p.Members))
	case p.Text:
		return c.keepPCRs(tpm.PCRsFromText(p.Data))
	}
	if taken, _ := c.takeTable(p.Data); taken {
		return true
	}
	return c.takeDER(p.Data) || keep(&c.signatures, tpm.ParseSignature(p.Data)) || keep(&c.publics, tpm.ParsePublic(p.Data)) ||
		c.keepPCRs(tpm.PCRsFromBinary(p.Data)) || keep(&c.logs, eventlog.Parse(p.Data))
}

func keep[T any](list *[]*T, item *T) bool {
	if item != nil {
		*list = append(*list, item)
	}
	return item != nil
}

func (c *companions) keepPCRs(values eventlog.Values) bool {
	if len(values) > 0 {
		c.pcrs = append(c.pcrs, values)
	}
	return len(values) > 0
}

func (c *companions) takeTable(b []byte) (bool, error) {
	entries, err := snp.ParseTable(b)
	for _, e := range entries {
		before := c.count()
		walkErr := unwrap.Walk(e.Data, len(e.Data), func(p unwrap.Part) (bool, error) { return !p.Text && c.takeDER(p.Data), nil })
		if walkErr != nil || c.count() == before {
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
	if content := fromPKCS7(b); content != nil {
		b = content
	}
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

// fromPKCS7 returns the certificates and revocation lists of a .p7b bundle, or nil.
func fromPKCS7(b []byte) []byte {
	var bundle struct {
		Type    asn1.ObjectIdentifier
		Content struct {
			Version       int
			Digests, Data asn1.RawValue
			Certs         asn1.RawValue `asn1:"optional,tag:0"`
			CRLs          asn1.RawValue `asn1:"optional,tag:1"`
		} `asn1:"explicit,tag:0"`
	}
	if _, err := asn1.Unmarshal(b, &bundle); err != nil {
		return nil
	}
	return slices.Concat(bundle.Content.Certs.Bytes, bundle.Content.CRLs.Bytes)
}
