// Package sim stands in for SEV-SNP and TDX hardware. It runs on the host, and
// signs real reports and quotes under roots that it makes for one installation.
//
// Its evidence hides nothing from the host and proves nothing about it. It
// declares itself simulated inside the signed bytes, so a verifier never calls
// it genuine, whichever roots it is given.
package sim

import (
	"crypto/sha256"
	"encoding/pem"
	"fmt"
	"slices"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/internal/mint"
	"github.com/cloister/cloister/attest/internal/pki"
	"github.com/cloister/cloister/attest/internal/snp"
	"github.com/cloister/cloister/attest/internal/tdx"
)

// The simulated machines. An authority keeps the values that it was made with,
// so these and SNPTCB cannot change.
const (
	SNPProduct          = snp.Milan
	TDXProduct          = "Sapphire Rapids"
	TDXEvaluationNumber = 20
)

// SNPTCB returns the TCB of the simulated SEV-SNP machine.
func SNPTCB() attest.TCB { return attest.TCB{Bootloader: 4, SNP: 29, Microcode: 222} }

// A Guest is what the simulated hardware knows of a VM.
type Guest struct {
	// Platform must be a simulated one.
	Platform attest.Platform
	// Measurement is the launch digest or MRTD: 48 bytes.
	Measurement []byte
	// RTMRs holds up to four registers of 48 bytes, for TDX. The rest are zero.
	RTMRs [][]byte
	// HostData is the manifest's digest: 32 bytes, which for TDX are padded
	// with zeros to fill MRCONFIGID.
	HostData []byte
	// Debug launches the guest open to the host's debugger.
	Debug bool
	// OldTCB moves the guest to a machine that lacks updates: one below SNPTCB,
	// or one whose TDX status is OutOfDate. Its evidence is correctly signed.
	OldTCB bool
	// BadSignature changes one bit of the signature.
	BadSignature bool
}

// platforms says how each is simulated.
var platforms = map[attest.Platform]struct {
	sign  func(a *Authority, g Guest, m machine, reportData []byte) ([]byte, error)
	rtmrs int
	// signatureAt is an offset in the evidence.
	signatureAt int
}{
	attest.SimSNP: {(*Authority).report, 0, 0x2a0},
	attest.SimTDX: {(*Authority).quote, 4, 48 + 584 + 4},
}

func (g Guest) validate() error {
	switch {
	case platforms[g.Platform].sign == nil:
		return fmt.Errorf("platform %q is not simulated", g.Platform)
	case len(g.Measurement) != 48:
		return fmt.Errorf("measurement has %d bytes, not 48", len(g.Measurement))
	case len(g.HostData) != 32:
		return fmt.Errorf("host data has %d bytes, not 32", len(g.HostData))
	case len(g.RTMRs) > platforms[g.Platform].rtmrs:
		return fmt.Errorf("%s does not have %d RTMRs", g.Platform, len(g.RTMRs))
	}
	for i, rtmr := range g.RTMRs {
		if len(rtmr) != 48 {
			return fmt.Errorf("RTMR%d has %d bytes, not 48", i, len(rtmr))
		}
	}
	return nil
}

// Attest returns evidence for g that verifies offline, given the roots.
//
// For SEV-SNP that is a report, then a certificate table with the VCEK, ASK, ARK
// and revocation list. For TDX it is a version 4 quote, then its collateral as
// PEM blocks.
func (a *Authority) Attest(g Guest, reportData [64]byte) ([]byte, error) {
	if err := g.validate(); err != nil {
		return nil, fmt.Errorf("simulated guest: %w", err)
	}
	m := a.current
	if g.OldTCB {
		m = a.old
	}
	p := platforms[g.Platform]
	evidence, err := p.sign(a, g, m, reportData[:])
	if err == nil && g.BadSignature {
		evidence[p.signatureAt+8] ^= 1
	}
	return evidence, err
}

func (a *Authority) report(g Guest, m machine, reportData []byte) ([]byte, error) {
	leaf, err := snp.ParseLeaf(m.vcek.Cert)
	if err != nil {
		return nil, err
	}
	r := mint.Report(leaf.Product(), leaf.HWID, leaf.TCB)
	copy(r.Bytes(snp.Measurement), g.Measurement)
	copy(r.Bytes(snp.HostData), g.HostData)
	copy(r.Bytes(snp.ReportData), reportData)
	// Hardware gives a guest one id for life. No two runs share a manifest.
	id := sha256.Sum256(slices.Concat(leaf.HWID, g.HostData))
	copy(r.Bytes(snp.ReportID), id[:])
	if g.Debug {
		r.SetUint(snp.Policy, r.Uint(snp.Policy)|1<<snp.PolicyDebug)
	}
	if err := mint.SignReport(r, m.vcek.Key); err != nil {
		return nil, err
	}
	table, err := mint.Table(
		snp.Entry{GUID: snp.GUIDVCEK, Data: leaf.Raw}, snp.Entry{GUID: snp.GUIDASK, Data: a.ask.Raw},
		snp.Entry{GUID: snp.GUIDARK, Data: a.ark.Raw}, snp.Entry{GUID: snp.GUIDCRL, Data: a.stored.AMDCRL})
	return append(r[:], table...), err
}

func (a *Authority) quote(g Guest, m machine, reportData []byte) ([]byte, error) {
	q := mint.NewQuote()
	q.UserData = []byte(tdx.SimulatedUserData)
	q.MRTD, q.MRConfigID, q.ReportData = g.Measurement, g.HostData, reportData
	copy(q.RTMRs[:], g.RTMRs)
	if g.Debug {
		q.TDAttributes[0] |= 1
	}
	quote, err := mint.SignQuote(q, m.pck, a.pckCA, a.intelRoot)
	block := func(label string, data []byte) []byte {
		return pem.EncodeToMemory(&pem.Block{Type: label, Bytes: data})
	}
	return slices.Concat(quote,
		block("TCB INFO", a.stored.TCBInfo), block("QE IDENTITY", a.stored.QEIdentity), pki.EncodePEM(a.tcbSigner),
		block("X509 CRL", a.stored.PCKCRL), block("X509 CRL", a.stored.RootCRL)), err
}
