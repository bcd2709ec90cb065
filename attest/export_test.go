package attest

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cloister/cloister/attest/internal/mint"
	"github.com/cloister/cloister/attest/internal/snp"
	"github.com/cloister/cloister/attest/internal/vendortest"
)

// What follows serves the tests that need package collateral, which imports this one.

var (
	Outcome     = outcome
	WantOutcome = wantOutcome
	MustVerify  = verify
	MustParse   = parse
)

// A Sample is bare evidence, and what its vendor's service would have for it.
type Sample struct {
	Evidence    []byte
	Files       vendortest.Files
	NewVerifier func() *Verifier
}

// GeneratedSNP makes a sample whose VCEK is served where AMD documents.
func GeneratedSNP(product string, version uint64) Sample {
	return newSNPMachine(product, snp.VCEK).sample(product, version)
}

// RevocableSNP makes a sample, and a later list that revokes its ASK.
func RevocableSNP(testing.TB) (Sample, []byte) {
	m := newSNPMachine(snp.Milan, snp.VCEK)
	return m.sample(snp.Milan, 3), must(m.amd.ARK.CRL(mint.Period{From: today, Until: current.Until}, m.amd.ASK.Cert))
}

func (m *snpMachine) sample(product string, version uint64) Sample {
	if m.report.SetUint(snp.Version, version); version == 2 {
		clear(m.report.Bytes(snp.CPUID))
	}
	report, files := m.sign()
	route := fmt.Sprintf("/vcek/v1/%s/%s?%sblSPL=4&teeSPL=1&snpSPL=24&ucodeSPL=219",
		product, strings.Repeat("07", len(m.leaf.HWID)), either(product == snp.Turin, "fmcSPL=2&", ""))
	return Sample{report, vendortest.Files{route: files[0], "cert_chain.pem": files[1], "crl.der": files[2]},
		func() *Verifier { return trusting(m.amd.ARK.Cert) }}
}

// GeneratedTDX makes a sample, and the PCK list that would revoke it.
func GeneratedTDX(t testing.TB) (Sample, []byte) {
	return newTDXMachine().sample(t)
}

// TDXWithEarlyDocuments makes a sample, and the documents of a later evaluation that finds it out of date.
func TDXWithEarlyDocuments(t testing.TB) (Sample, vendortest.Files) {
	m := newTDXMachine()
	s, _ := m.sample(t)
	m.info, m.identity = mint.TCBInfo(19, current), mint.QEIdentity(19, current)
	m.info.Levels[0].Status = string(OutOfDate)
	later, _ := m.sample(t)
	return s, later.Files
}

// TDXWithOtherDocuments makes a sample, and documents of the same signer for another evaluation and time.
func TDXWithOtherDocuments(t testing.TB, evaluation int, period mint.Period) (Sample, vendortest.Files) {
	m := newTDXMachine()
	s, _ := m.sample(t)
	m.info, m.identity = mint.TCBInfo(evaluation, period), mint.QEIdentity(evaluation, period)
	other, _ := m.sample(t)
	return s, other.Files
}

func (m *tdxMachine) sample(t testing.TB) (Sample, []byte) {
	quote, f := m.sign()
	return Sample{quote, vendortest.Files{
		"tcb_info.json": f[fileInfo], "tcb_info_issuer_chain.pem": f[fileSigner], "root_crl.der": f[fileRootCRL],
		"qe_identity.json": f[fileIdentity], "qe_identity_issuer_chain.pem": f[fileSigner], "pck_crl.der": f[filePCKCRL],
	}, func() *Verifier { return trusting(m.intel.Root.Cert) }}, must(m.intel.CA.CRL(current, parse(t, quote).quote().PCK.Certificate))
}

// Captured loads a capture from real hardware, or skips.
func Captured(t testing.TB, name string, files ...string) Sample {
	c := loadCapture(t, name)
	s := Sample{c.file("evidence.bin"), vendortest.Files{}, c.verifier}
	for _, file := range files {
		s.Files[file] = c.file(file)
	}
	return s
}
