package sim

import (
	"crypto/ed25519"
	"crypto/x509"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestTPMMaker(t *testing.T) {
	fresh := filepath.Join(t.TempDir(), "new")
	var roots []*x509.Certificate
	for _, dir := range []string{fresh, fresh, "testdata/v1"} {
		maker, err := OpenTPMMaker(dir)
		if err != nil {
			t.Fatal(err)
		}
		der, err := maker.Certify(make(ed25519.PublicKey, ed25519.PublicKeySize))
		if err != nil {
			t.Fatal(err)
		}
		if cert, err := x509.ParseCertificate(der); err != nil || cert.IsCA || cert.CheckSignatureFrom(maker.Root) != nil {
			t.Errorf("%s: the certificate is not a leaf under the root: %v", dir, err)
		}
		roots = append(roots, maker.Root)
	}
	if !roots[0].Equal(roots[1]) || roots[0].Equal(roots[2]) {
		t.Error("a root is not that of its folder alone")
	}
	for text, reason := range map[string]string{`{"version": 2}`: "needs a newer Cloister", `{"version": 1`: "is damaged; remove it"} {
		if err := os.WriteFile(filepath.Join(fresh, tpmMakerFile), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := OpenTPMMaker(fresh); err == nil || !strings.Contains(err.Error(), reason) {
			t.Errorf("%s: got %v, want %q", text, err, reason)
		}
	}
}
