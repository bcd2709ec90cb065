package snp

import (
	"bytes"
	"crypto/x509"
	"encoding/asn1"
	"fmt"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/internal/cursor"
)

// OID returns an identifier under AMD's arc for endorsement keys.
func OID(arcs ...int) asn1.ObjectIdentifier {
	return append(asn1.ObjectIdentifier{1, 3, 6, 1, 4, 1, 3704, 1}, arcs...)
}

// A Leaf is a VCEK or VLEK certificate.
type Leaf struct {
	*x509.Certificate
	Kind        string // VCEK or VLEK
	ProductName string // with a stepping, at times: "Milan-B0"
	TCB         TCB
	HWID        []byte // VCEK only
	CSPID       string // VLEK only
}

// ParseLeaf reads AMD's extensions, which must all be there.
func ParseLeaf(cert *x509.Certificate) (*Leaf, error) {
	l := &Leaf{Certificate: cert}
	var err error
	value := func(arcs ...int) []byte {
		oid := OID(arcs...)
		for _, e := range cert.Extensions {
			if e.Id.Equal(oid) {
				return e.Value
			}
		}
		err = fmt.Errorf("extension %s is missing", oid)
		return nil
	}
	level := func(arc int) uint8 {
		var n int
		if rest, e := asn1.Unmarshal(value(3, arc), &n); e != nil || len(rest) > 0 || n < 0 || n > 255 {
			err = fmt.Errorf("extension %s is not a security version", OID(3, arc))
		}
		return uint8(n)
	}
	text := func(arc int) (s string) {
		_, e := asn1.Unmarshal(value(arc), &s)
		if e != nil || strings.ContainsFunc(s, func(r rune) bool { return r < ' ' || r > '~' }) {
			err = fmt.Errorf("extension %s is not printable text", OID(arc))
		}
		return s
	}

	switch cert.Subject.CommonName {
	case "SEV-VCEK":
		l.Kind, l.HWID = VCEK, value(4)
		// AMD writes the id bare; other issuers wrap it in an OCTET STRING.
		if n := len(l.HWID) - 2; (n == 64 || n == 8) && l.HWID[0] == asn1.TagOctetString && int(l.HWID[1]) == n {
			l.HWID = l.HWID[2:]
		}
	case "SEV-VLEK":
		l.Kind, l.CSPID = VLEK, text(5)
	default:
		return nil, fmt.Errorf("%q is neither a VCEK nor a VLEK", cert.Subject.CommonName)
	}
	l.ProductName = text(2)
	l.TCB = TCB{Bootloader: level(1), TEE: level(2), SNP: level(3), Microcode: level(8)}
	if l.Product() == Turin {
		l.TCB.FMC = level(9)
	}
	if err != nil {
		return nil, err
	}
	return l, nil
}

// Product is the product line that the certificate names.
func (l *Leaf) Product() string {
	line, _, _ := strings.Cut(l.ProductName, "-")
	if slices.Contains([]string{"Siena", "Bergamo"}, line) {
		return Genoa
	}
	return line
}

// IsForChip reports whether the certificate is that of the given chip id.
func (l *Leaf) IsForChip(id []byte) bool {
	n := len(l.HWID)
	return (n == 64 || n == 8 && l.Product() == Turin) && bytes.Equal(id[:n], l.HWID) && cursor.All(id[n:], 0)
}

// IssuerName is the common name of the ASK or ASVK that signs a kind of key.
func IssuerName(kind, product string) string {
	if kind == VLEK {
		return "SEV-VLEK-" + product
	}
	return "SEV-" + product
}
