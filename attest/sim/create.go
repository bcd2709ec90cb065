package sim

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"errors"
	"time"

	"github.com/cloister/cloister/attest/internal/mint"
	"github.com/cloister/cloister/attest/internal/snp"
	"github.com/cloister/cloister/attest/internal/tdx"
)

// create makes both hierarchies, each with a current and an old machine.
func create() (*stored, error) {
	// A year's grace lets a verifier whose clock is behind accept the roots.
	now := time.Now().UTC().Truncate(time.Second)
	valid := mint.Period{From: now.AddDate(-1, 0, 0), Until: now.AddDate(25, 0, 0)}
	id := rand.Text()
	label := "Cloister simulator " + id

	ark, ask, err := rsaPair()
	if err != nil {
		return nil, err
	}
	amd, err := mint.NewAMD(SNPProduct, snp.VCEK, label, ark, ask, valid)
	if err != nil {
		return nil, err
	}
	intel, err := mint.NewIntel(tdx.NamePlatformCA, label, valid)
	if err != nil {
		return nil, err
	}

	var failure error
	made := func(b []byte, err error) []byte {
		failure = errors.Join(failure, err)
		return b
	}
	key := func(s *mint.Signer, err error) storedKey {
		if err != nil {
			return storedKey{Key: made(nil, err)}
		}
		return storedKey{s.Cert.Raw, made(x509.MarshalPKCS8PrivateKey(s.Key))}
	}
	machine := func(behind uint8) storedMachine {
		leaf := snp.Leaf{Kind: snp.VCEK, ProductName: SNPProduct + "-B1", TCB: snp.TCB(SNPTCB()), HWID: make([]byte, 64)}
		copy(leaf.HWID, snp.SimulatedChip+id)
		leaf.TCB.SNP -= behind
		leaf.TCB.Microcode -= behind
		platform := mint.Platform(mint.PlatformSVN - int(behind))
		copy(platform.PPID, id)
		return storedMachine{key(amd.Leaf(leaf, valid)), key(intel.PCK(platform, valid))}
	}
	s := &stored{
		Version: storedVersion, Current: machine(0), Old: machine(1),
		ARK: amd.ARK.Cert.Raw, ASK: amd.ASK.Cert.Raw, AMDCRL: made(amd.ARK.CRL(valid)),
		IntelRoot: intel.Root.Cert.Raw, PCKCA: intel.CA.Cert.Raw, TCBSigner: intel.TCBSigner.Cert.Raw,
		RootCRL: made(intel.Root.CRL(valid)), PCKCRL: made(intel.CA.CRL(valid)),
		TCBInfo:    made(intel.TCBSigner.Document(tdx.KindTCBInfo, mint.TCBInfo(TDXEvaluationNumber, valid))),
		QEIdentity: made(intel.TCBSigner.Document(tdx.KindQEIdentity, mint.QEIdentity(TDXEvaluationNumber, valid))),
	}
	return s, failure
}

// rsaPair makes two keys of AMD's size at once: they are nearly all of the cost.
func rsaPair() (a, b *rsa.PrivateKey, err error) {
	const bits = 4096
	done := make(chan error)
	go func() {
		var err error
		b, err = rsa.GenerateKey(rand.Reader, bits)
		done <- err
	}()
	a, err = rsa.GenerateKey(rand.Reader, bits)
	err = errors.Join(err, <-done)
	return a, b, err
}
