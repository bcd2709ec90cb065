// Package pki holds the vendors' pinned roots and checks signatures under them.
package pki

import (
	"crypto/x509"
	_ "embed"
	"encoding/pem"
	"fmt"
	"sync"
)

// Each of AMD's files holds the ARK, then its ASK and its ASVK.
var (
	//go:embed roots/amd-milan.pem
	milan []byte
	//go:embed roots/amd-genoa.pem
	genoa []byte
	//go:embed roots/amd-turin.pem
	turin []byte
	//go:embed roots/intel.pem
	intel []byte
)

// Anchors are trusted roots, and intermediates known to be signed by them.
type Anchors struct{ Roots, Intermediates []*x509.Certificate }

// AMD and Intel return the pinned certificates, which must not be changed.
var (
	AMD   = sync.OnceValue(func() Anchors { return embedded(milan, genoa, turin) })
	Intel = sync.OnceValue(func() Anchors { return embedded(intel) })
)

func embedded(files ...[]byte) (a Anchors) {
	for _, file := range files {
		certs, err := DecodePEM(file)
		if err != nil {
			panic(fmt.Sprintf("embedded root: %v", err))
		}
		a.Roots, a.Intermediates = append(a.Roots, certs[0]), append(a.Intermediates, certs[1:]...)
	}
	return a
}

// DecodePEM reads certificates as EncodePEM writes them.
func DecodePEM(text []byte) ([]*x509.Certificate, error) {
	var certs []*x509.Certificate
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		cert, err := x509.ParseCertificate(block.Bytes)
		if err != nil {
			return nil, err
		}
		certs = append(certs, cert)
	}
	return certs, nil
}

// EncodePEM writes certificates in order.
func EncodePEM(certs ...*x509.Certificate) []byte {
	var text []byte
	for _, c := range certs {
		text = append(text, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: c.Raw})...)
	}
	return text
}
