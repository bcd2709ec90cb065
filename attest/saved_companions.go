package attest

import (
	"encoding/asn1"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/cloister/cloister/attest/internal/eventlog"
	"github.com/cloister/cloister/attest/internal/tdx"
	"github.com/cloister/cloister/attest/internal/tpm"
	"github.com/cloister/cloister/attest/internal/unwrap"
)

const maxDirEntries = 4096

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
	return c.takeDER(fromPKCS7(p.Data)) || c.takeDER(p.Data) || keep(&c.signatures, tpm.ParseSignature(p.Data)) || keep(&c.publics, tpm.ParsePublic(p.Data)) ||
		c.keepPCRs(tpm.PCRsFromBinary(p.Data)) || keep(&c.logs, eventlog.Parse(p.Data))
}

func (c *companions) keepPCRs(values eventlog.Values) bool {
	if len(values) > 0 {
		c.pcrs = append(c.pcrs, values)
	}
	return len(values) > 0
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
