// Package sim signs simulated evidence on the host.
package sim

import (
	"crypto/x509"
	"errors"

	"github.com/cloister/cloister/attest"
)

// The simulated machines.
const (
	SNPProduct          = "Milan"
	TDXProduct          = "Sapphire Rapids"
	TDXEvaluationNumber = 20
)

// SNPTCB returns the TCB of the simulated SEV-SNP machine.
func SNPTCB() attest.TCB { return attest.TCB{Bootloader: 4, SNP: 29, Microcode: 222} }

// An Authority is one installation's simulated hardware.
type Authority struct{}

// Open loads the authority in dir, and makes it on first use.
func Open(dir string) (*Authority, error) { return nil, errors.ErrUnsupported }

// Roots loads the public roots in dir, for attest.Verifier.SimRoots. It
// returns none, and creates nothing, if there is no authority.
func Roots(dir string) ([]*x509.Certificate, error) { return nil, errors.ErrUnsupported }

// A Guest is what the simulated hardware knows of a VM.
type Guest struct {
	Platform      attest.Platform
	Measurement   []byte
	RTMRs         [][]byte
	HostData      []byte
	Debug, OldTCB bool
}

// Attest returns self-contained evidence for g.
func (a *Authority) Attest(g Guest, reportData [64]byte) ([]byte, error) {
	return nil, errors.ErrUnsupported
}
