// Package mint makes reports, quotes, certificates and collateral in the
// vendors' formats, under roots of its own. It is the simulator's hardware, and
// the tests' source of evidence that no real machine would give.
package mint

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/x509"
	"crypto/x509/pkix"
	"math/big"
	"time"
)

// A Period is when something is valid.
type Period struct{ From, Until time.Time }

// A Signer is a key and its certificate.
type Signer struct {
	Cert *x509.Certificate
	Key  crypto.Signer
}

func (s *Signer) algorithm() x509.SignatureAlgorithm {
	if _, ok := s.Key.(*rsa.PrivateKey); ok {
		return x509.SHA384WithRSAPSS
	}
	return x509.ECDSAWithSHA256
}

// Issue certifies key by the template. A nil s makes a root.
func (s *Signer) Issue(template *x509.Certificate, key crypto.Signer, valid Period) (*Signer, error) {
	if s == nil {
		s = &Signer{template, key}
	}
	public, err := x509.MarshalPKIXPublicKey(key.Public())
	if err != nil {
		return nil, err
	}
	if id := sha256.Sum256(public); template.BasicConstraintsValid {
		template.SubjectKeyId = id[:20]
	}
	template.NotBefore, template.NotAfter, template.SignatureAlgorithm = valid.From, valid.Until, s.algorithm()
	der, err := x509.CreateCertificate(rand.Reader, template, s.Cert, key.Public(), s.Key)
	if err != nil {
		return nil, err
	}
	cert, err := x509.ParseCertificate(der)
	return &Signer{cert, key}, err
}

// CRL returns a revocation list in DER.
func (s *Signer) CRL(valid Period, revoked ...*x509.Certificate) ([]byte, error) {
	list := &x509.RevocationList{
		Number: big.NewInt(valid.From.Unix()), ThisUpdate: valid.From, NextUpdate: valid.Until, SignatureAlgorithm: s.algorithm(),
	}
	for _, c := range revoked {
		list.RevokedCertificateEntries = append(list.RevokedCertificateEntries,
			x509.RevocationListEntry{SerialNumber: c.SerialNumber, RevocationTime: valid.From})
	}
	return x509.CreateRevocationList(rand.Reader, list, s.Cert, s.Key)
}

// CA returns the template of a certificate authority.
func CA(name pkix.Name, crlURL string) *x509.Certificate {
	return &x509.Certificate{
		Subject: name, IsCA: true, BasicConstraintsValid: true,
		KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign, CRLDistributionPoints: []string{crlURL},
	}
}

// vendorName keeps the vendor's own name, which other verifiers insist on, and
// adds a label that tells this hierarchy from the vendor's and from any other.
func vendorName(organization, commonName, label string) pkix.Name {
	return pkix.Name{
		CommonName: commonName, SerialNumber: label, Organization: []string{organization},
		Country: []string{"US"}, Province: []string{"CA"}, Locality: []string{"Santa Clara"},
	}
}
