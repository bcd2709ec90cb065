package platforms

import (
	"crypto/x509"
	"encoding/pem"
	"strings"

	"github.com/cloister/cloister/policies/document"
)

// readSome reads each item of a list that, if present, must not be empty.
func readSome[T any](v document.Value, read func(document.Value) T) (all []T) {
	for _, item := range v.Some() {
		all = append(all, read(item))
	}
	return all
}

// RootsSchema allows what ReadRoots reads.
var RootsSchema = document.Some(document.Matching("-----BEGIN CERTIFICATE-----"))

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
