package pki

import (
	"bytes"
	"crypto/sha256"
	"crypto/x509"
	"encoding/binary"
	"sync"
)

// maxMemo bounds a Memo to about half a megabyte.
const maxMemo = 8192

// A Memo remembers signatures that were good. That a key signed some bytes
// stays true, so nothing in it can go stale: dates, revocation and trust in the
// key are for the caller to judge each time. The zero Memo is ready for
// concurrent use.
type Memo struct {
	mu   sync.RWMutex
	good map[[sha256.Size]byte]struct{}
}

// Signed returns verify's answer, which may depend only on kind, signer and parts.
func (m *Memo) Signed(kind string, signer *x509.Certificate, verify func() bool, parts ...[]byte) bool {
	h := sha256.New()
	for _, p := range append([][]byte{[]byte(kind), signer.Raw}, parts...) {
		h.Write(binary.BigEndian.AppendUint64(nil, uint64(len(p))))
		h.Write(p)
	}
	key := [sha256.Size]byte(h.Sum(nil))

	m.mu.RLock()
	_, known := m.good[key]
	m.mu.RUnlock()
	if known {
		return true
	}
	if !verify() {
		return false
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.good == nil || len(m.good) >= maxMemo {
		m.good = map[[sha256.Size]byte]struct{}{}
	}
	m.good[key] = struct{}{}
	return true
}

// Issued reports whether issuer, a CA, signed cert, and cert has no critical
// extension whose meaning is unknown.
func (m *Memo) Issued(cert, issuer *x509.Certificate) bool {
	return bytes.Equal(cert.RawIssuer, issuer.RawSubject) && len(cert.UnhandledCriticalExtensions) == 0 &&
		m.Signed("certificate", issuer, func() bool { return cert.CheckSignatureFrom(issuer) == nil }, cert.Raw)
}

// IssuedCRL reports whether issuer signed crl, and crl has no critical
// extension: those narrow a list to changes, or to some certificates only.
func (m *Memo) IssuedCRL(crl *x509.RevocationList, issuer *x509.Certificate) bool {
	for _, e := range crl.Extensions {
		if e.Critical {
			return false
		}
	}
	return bytes.Equal(crl.RawIssuer, issuer.RawSubject) &&
		m.Signed("crl", issuer, func() bool { return crl.CheckSignatureFrom(issuer) == nil }, crl.Raw)
}

// Names reports whether a subject name or a key id refers to cert.
func Names(cert *x509.Certificate, name, keyID []byte) bool {
	return bytes.Equal(name, cert.RawSubject) || len(keyID) > 0 && bytes.Equal(keyID, cert.SubjectKeyId)
}
