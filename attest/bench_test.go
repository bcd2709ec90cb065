//go:build unix

package attest_test

import (
	"crypto/x509"
	"encoding/pem"
	"errors"
	"maps"
	"slices"
	"syscall"
	"testing"
	"time"

	sevabi "github.com/google/go-sev-guest/abi"
	"github.com/google/go-sev-guest/proto/sevsnp"
	sevvalidate "github.com/google/go-sev-guest/validate"
	sevverify "github.com/google/go-sev-guest/verify"
	"github.com/google/go-sev-guest/verify/trust"
	tdxverify "github.com/google/go-tdx-guest/verify"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/internal/pki"
	"github.com/cloister/cloister/attest/internal/vendortest"
)

// BenchmarkSNP compares with go-sev-guest's verify and validate, revocation on.
// Warm, the peer keeps its parsed roots and the list that it caches in them.
func BenchmarkSNP(b *testing.B) {
	s := attest.Captured(b, "snp-milan-v3", "vcek.der", "cert_chain.pem", "crl.der")
	ask, rest := pem.Decode(s.Files["cert_chain.pem"])
	ark, _ := pem.Decode(rest)
	compare(b, s, func() func() error {
		roots := trust.AMDRootCertsProduct("Milan")
		failure := roots.Decode(ask.Bytes, ark.Bytes)
		options := &sevverify.Options{
			CheckRevocations: true, DisableCertFetching: true, Getter: vendortest.KDS{Files: s.Files}, Now: s.NewVerifier().Now(),
			TrustedRoots: map[string][]*trust.AMDRootCerts{"Milan": {roots}},
		}
		return func() error {
			report, err := sevabi.ReportToProto(s.Evidence)
			a := &sevsnp.Attestation{Report: report, CertificateChain: &sevsnp.CertificateChain{VcekCert: s.Files["vcek.der"], AskCert: ask.Bytes, ArkCert: ark.Bytes}}
			return errors.Join(failure, err, sevverify.SnpAttestation(a, options),
				sevvalidate.SnpAttestation(a, &sevvalidate.Options{GuestPolicy: sevabi.SnpPolicy{SMT: true}, PermitProvisionalFirmware: true}))
		}
	})
}

// BenchmarkTDX compares with go-tdx-guest's verify, collateral and revocation on.
func BenchmarkTDX(b *testing.B) {
	s := attest.Captured(b, "tdx-v4-uptodate", intelFiles...)
	at, roots := s.NewVerifier().Now(), x509.NewCertPool()
	roots.AddCert(pki.Intel().Roots[0])
	compare(b, s, func() func() error {
		options := &tdxverify.Options{
			CheckRevocations: true, GetCollateral: true, Getter: s.Files, TrustedRoots: roots,
			Now: &tdxverify.TimeSet{PckCertChain: at, TcbInfo: at, QeIdentity: at, PckCrl: at, RootCaCrl: at},
		}
		return func() error { return tdxverify.RawTdxQuote(s.Evidence, options) }
	})
}

// compare reports how many times the peer's rate ours is. Both start from bytes
// each time: the evidence and all its collateral. Cold, both also start from a
// new verifier. They take turns and are charged processor time, so that other
// work on the machine does not favour either.
func compare(b *testing.B, s attest.Sample, newPeer func() func() error) {
	files := slices.Collect(maps.Values(s.Files))
	newOurs := func() func() error {
		v := s.NewVerifier()
		return func() error {
			if failed := attest.Outcome(attest.MustVerify(b, v, attest.MustParse(b, s.Evidence, files...))); failed != "" {
				return errors.New(failed)
			}
			return nil
		}
	}
	for _, mode := range []string{"cold", "warm"} {
		b.Run(mode, func(b *testing.B) {
			const turn = 10
			makers := [2]func() func() error{newOurs, newPeer}
			kept := [2]func() error{newOurs(), newPeer()}
			var spent [2]time.Duration
			for b.Loop() {
				for side, verify := range kept {
					start := processorTime(b)
					for range turn {
						if mode == "cold" {
							verify = makers[side]()
						}
						if err := verify(); err != nil {
							b.Fatal(err)
						}
					}
					spent[side] += processorTime(b) - start
				}
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(spent[0].Microseconds())/float64(b.N*turn), "cloister-µs")
			b.ReportMetric(float64(spent[1].Microseconds())/float64(b.N*turn), "peer-µs")
			b.ReportMetric(float64(spent[1])/float64(spent[0]), "x-peer's-rate")
		})
	}
}

func processorTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &usage); err != nil {
		b.Fatal(err)
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
