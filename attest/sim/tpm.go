package sim

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/rogpeppe/go-internal/lockedfile"

	"github.com/cloister/cloister/attest/internal/mint"
	"github.com/cloister/cloister/attest/shared/atomicfile"
)

const (
	tpmMakerFile    = "tpm-maker.json"
	tpmMakerVersion = 1
)

type storedTPMMaker struct {
	Version int       `json:"version"`
	Root    storedKey `json:"root"`
}

// A TPMMaker certifies the keys of one installation's software TPMs, as a vendor
// does for chips. Whoever can read its file can make any quote.
type TPMMaker struct {
	// Root is what a policy names, to trust those TPMs.
	Root *x509.Certificate
	key  crypto.Signer
}

// OpenTPMMaker loads the maker in dir, and makes one on first use.
func OpenTPMMaker(dir string) (*TPMMaker, error) {
	path := filepath.Join(dir, tpmMakerFile)
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		data, err = createTPMMaker(path)
	}
	if err != nil {
		return nil, fmt.Errorf("the TPMs' root: %w", err)
	}
	var s storedTPMMaker
	if err = json.Unmarshal(data, &s); s.Version > tpmMakerVersion {
		return nil, fmt.Errorf("%s has version %d, which needs a newer Cloister", path, s.Version)
	}
	root, rootErr := x509.ParseCertificate(s.Root.Cert)
	parsed, keyErr := x509.ParsePKCS8PrivateKey(s.Root.Key)
	key, ok := parsed.(crypto.Signer)
	if !ok || errors.Join(err, rootErr, keyErr) != nil {
		return nil, fmt.Errorf("%s is damaged; remove it to make a new root, which policies must then name", path)
	}
	return &TPMMaker{root, key}, nil
}

func createTPMMaker(path string) ([]byte, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	unlock, err := lockedfile.MutexAt(filepath.Join(filepath.Dir(path), lockFile)).Lock()
	if err != nil {
		return nil, err
	}
	defer unlock()
	if data, err := os.ReadFile(path); !errors.Is(err, fs.ErrNotExist) {
		return data, err
	}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "Cloister software TPM root", SerialNumber: rand.Text()},
		IsCA:    true, BasicConstraintsValid: true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign,
	}
	now := time.Now().UTC().Truncate(time.Second)
	root, err := (*mint.Signer)(nil).Issue(template, key, mint.Period{From: now.AddDate(-1, 0, 0), Until: now.AddDate(25, 0, 0)})
	if err != nil {
		return nil, err
	}
	private, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, err
	}
	data, err := json.MarshalIndent(storedTPMMaker{tpmMakerVersion, storedKey{root.Cert.Raw, private}}, "", "\t")
	if err != nil {
		return nil, err
	}
	return data, atomicfile.WriteFile(path, data, 0o600)
}

// Certify returns a certificate in DER for an attestation key, which the caller
// must itself have seen a TPM make.
func (m *TPMMaker) Certify(key crypto.PublicKey) ([]byte, error) {
	return x509.CreateCertificate(rand.Reader, &x509.Certificate{
		Subject: pkix.Name{CommonName: "Cloister software TPM"}, KeyUsage: x509.KeyUsageDigitalSignature,
		NotBefore: m.Root.NotBefore, NotAfter: m.Root.NotAfter,
	}, m.Root, key, m.key)
}
