package sim

import (
	"bytes"
	"crypto"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/rogpeppe/go-internal/lockedfile"

	"github.com/cloister/cloister/attest/internal/mint"
	"github.com/cloister/cloister/attest/internal/pki"
	"github.com/cloister/cloister/attest/shared/atomicfile"
)

const (
	authorityFile = "authority.json"
	rootsFile     = "roots.pem"
	lockFile      = "lock"
	storedVersion = 1
)

// stored is the content of authorityFile. Certificates and lists are DER, and
// keys PKCS #8. Everything above the leaves is signed once, for good, so the
// keys of roots and intermediates are not kept.
type stored struct {
	Version int `json:"version"`

	ARK    []byte `json:"ark"`
	ASK    []byte `json:"ask"`
	AMDCRL []byte `json:"amd_crl"`

	IntelRoot  []byte `json:"intel_root"`
	PCKCA      []byte `json:"pck_ca"`
	TCBSigner  []byte `json:"tcb_signer"`
	RootCRL    []byte `json:"root_crl"`
	PCKCRL     []byte `json:"pck_crl"`
	TCBInfo    []byte `json:"tcb_info"`
	QEIdentity []byte `json:"qe_identity"`

	Current storedMachine `json:"current"`
	Old     storedMachine `json:"old"`
}

type storedMachine struct {
	VCEK storedKey `json:"vcek"`
	PCK  storedKey `json:"pck"`
}

type storedKey struct {
	Cert []byte `json:"cert"`
	Key  []byte `json:"key"`
}

// An Authority is one installation's simulated hardware. It is safe for
// concurrent use.
type Authority struct {
	stored                                stored
	ark, ask, intelRoot, pckCA, tcbSigner *x509.Certificate
	current, old                          machine
}

type machine struct{ vcek, pck *mint.Signer }

// Open loads the authority in dir. On first use it makes one, which takes a few
// seconds; processes that do so at once all get the same.
func Open(dir string) (*Authority, error) {
	a, err := load(dir)
	if errors.Is(err, fs.ErrNotExist) {
		a, err = createOnce(dir)
	}
	if err == nil {
		err = a.publishRoots(dir)
	}
	if err != nil {
		return nil, fmt.Errorf("simulator: %w", err)
	}
	return a, nil
}

// Roots loads the public roots in dir, for attest.Verifier.SimRoots. It reads
// only roots.pem, which may be copied to another machine. If there is none, it
// returns no roots and creates nothing.
func Roots(dir string) ([]*x509.Certificate, error) {
	path := filepath.Join(dir, rootsFile)
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("simulator: %w", err)
	}
	roots, err := pki.DecodePEM(text)
	if err != nil || len(roots) == 0 {
		return nil, fmt.Errorf("simulator: %s does not hold certificates; remove it, and the next simulated run writes it again", path)
	}
	return roots, nil
}

// Roots returns what the function Roots would load.
func (a *Authority) Roots() []*x509.Certificate { return []*x509.Certificate{a.ark, a.intelRoot} }

func (a *Authority) publishRoots(dir string) error {
	path, text := filepath.Join(dir, rootsFile), pki.EncodePEM(a.Roots()...)
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, text) {
		return nil
	}
	return atomicfile.WriteFile(path, text, 0o644)
}

func createOnce(dir string) (*Authority, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	unlock, err := lockedfile.MutexAt(filepath.Join(dir, lockFile)).Lock()
	if err != nil {
		return nil, err
	}
	defer unlock()
	if a, err := load(dir); !errors.Is(err, fs.ErrNotExist) {
		return a, err
	}
	s, err := create()
	if err != nil {
		return nil, err
	}
	data, err := json.MarshalIndent(s, "", "\t")
	if err != nil {
		return nil, err
	}
	if err := atomicfile.WriteFile(filepath.Join(dir, authorityFile), data, 0o600); err != nil {
		return nil, err
	}
	return load(dir)
}

func load(dir string) (*Authority, error) {
	path := filepath.Join(dir, authorityFile)
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	a := new(Authority)
	s := &a.stored
	failure := json.Unmarshal(data, s)
	if s.Version > storedVersion {
		return nil, fmt.Errorf("%s has version %d, which needs a newer Cloister", path, s.Version)
	}
	note := func(err error) {
		if failure == nil {
			failure = err
		}
	}
	cert := func(der []byte) *x509.Certificate {
		c, err := x509.ParseCertificate(der)
		note(err)
		return c
	}
	signer := func(k storedKey) *mint.Signer {
		parsed, err := x509.ParsePKCS8PrivateKey(k.Key)
		note(err)
		key, _ := parsed.(crypto.Signer) // signing refuses a key of the wrong kind
		return &mint.Signer{Cert: cert(k.Cert), Key: key}
	}
	a.ark, a.ask, a.intelRoot, a.pckCA, a.tcbSigner = cert(s.ARK), cert(s.ASK), cert(s.IntelRoot), cert(s.PCKCA), cert(s.TCBSigner)
	a.current = machine{signer(s.Current.VCEK), signer(s.Current.PCK)}
	a.old = machine{signer(s.Old.VCEK), signer(s.Old.PCK)}
	if failure != nil {
		return nil, fmt.Errorf("%s is damaged (%w); remove it to make new roots, under which earlier evidence will not verify", path, failure)
	}
	return a, nil
}
