package sim_test

import (
	"bytes"
	"crypto/x509"
	"fmt"
	"strings"
	"testing"
	"time"

	sevabi "github.com/google/go-sev-guest/abi"
	sevvalidate "github.com/google/go-sev-guest/validate"
	sevverify "github.com/google/go-sev-guest/verify"
	"github.com/google/go-sev-guest/verify/trust"
	tdxabi "github.com/google/go-tdx-guest/abi"
	tdxvalidate "github.com/google/go-tdx-guest/validate"
	tdxverify "github.com/google/go-tdx-guest/verify"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/internal/vendortest"
	"github.com/cloister/cloister/attest/sim"
)

func TestOtherVerifiersAcceptTheFormats(t *testing.T) {
	a, _ := openFixture(t)
	crossCheck(t, a, fixtureTime)
}

// crossCheck has go-sev-guest and go-tdx-guest judge a's evidence under its
// roots, with revocation and collateral on, and read the same fields from it.
func crossCheck(t *testing.T, a *sim.Authority, at time.Time) {
	evidence := func(g sim.Guest) ([]byte, vendortest.Files) {
		data, r, _ := judge(t, a, g, &attest.Verifier{SimRoots: a.Roots(), Now: func() time.Time { return at }})
		files := vendortest.Files{}
		for _, f := range r.Collateral {
			files[f.Name] = f.Data
		}
		return data, files
	}

	g := guest(attest.SimSNP)
	data, files := evidence(g)
	report, err := sevabi.ReportCertsToProto(data)
	ok(t, err)
	roots := trust.AMDRootCertsProduct(sim.SNPProduct)
	ok(t, roots.FromKDSCertBytes(files["cert_chain.pem"]))
	ok(t, sevverify.SnpAttestation(report, &sevverify.Options{
		CheckRevocations: true, DisableCertFetching: true, Getter: vendortest.KDS{Files: files}, Now: at,
		TrustedRoots: map[string][]*trust.AMDRootCerts{sim.SNPProduct: {roots}},
	}))
	ok(t, sevvalidate.SnpAttestation(report, &sevvalidate.Options{
		GuestPolicy: sevabi.SnpPolicy{SMT: true}, Measurement: g.Measurement, HostData: g.HostData, ReportData: reportData[:], VMPL: new(0),
	}))

	g = guest(attest.SimTDX)
	data, files = evidence(g)
	files["pck_crl_issuer_chain.pem"] = data[bytes.Index(data, []byte("-----END CERTIFICATE-----\n"))+26 : bytes.Index(data, []byte("\x00-----BEGIN TCB"))]
	quote, err := tdxabi.QuoteToProto(data)
	ok(t, err)
	pool := x509.NewCertPool()
	pool.AddCert(a.Roots()[1])
	ok(t, tdxverify.TdxQuote(quote, &tdxverify.Options{
		CheckRevocations: true, GetCollateral: true, Getter: files, TrustedRoots: pool,
		Now: &tdxverify.TimeSet{PckCertChain: at, TcbInfo: at, QeIdentity: at, PckCrl: at, RootCaCrl: at},
	}))
	ok(t, tdxvalidate.TdxQuote(quote, &tdxvalidate.Options{TdQuoteBodyOptions: tdxvalidate.TdQuoteBodyOptions{
		MrTd: g.Measurement, MrConfigID: append(g.HostData, make([]byte, 16)...), ReportData: reportData[:], Rtmrs: append(g.RTMRs, make([]byte, 48)),
	}}))

	g = guest(attest.SimSNP)
	g.Debug = true
	data, _ = evidence(g)
	report, err = sevabi.ReportCertsToProto(data)
	ok(t, err)
	if err := sevvalidate.SnpAttestation(report, &sevvalidate.Options{GuestPolicy: sevabi.SnpPolicy{SMT: true}}); !strings.Contains(fmt.Sprint(err), "debug") {
		t.Errorf("go-sev-guest on a debug guest: %v", err)
	}
}
