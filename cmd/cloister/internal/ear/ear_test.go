package ear

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/ed25519"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"strings"
	"testing"
	"time"

	"github.com/lestrrat-go/jwx/v2/jwa"
	"github.com/lestrrat-go/jwx/v2/jwk"
	veraison "github.com/veraison/ear"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/policies"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func armor(kind string, der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})
}

func pkcs8(key crypto.Signer) []byte {
	return armor("PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(key)))
}

func ecKey(curve elliptic.Curve) *ecdsa.PrivateKey {
	return must(ecdsa.GenerateKey(curve, rand.Reader))
}

// Veraison's library, with another JOSE implementation under it, reads each token.
func TestKeys(t *testing.T) {
	p256, p384, p521 := ecKey(elliptic.P256()), ecKey(elliptic.P384()), ecKey(elliptic.P521())
	ed, rsaKey := ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize)), must(rsa.GenerateKey(rand.Reader, 2048))
	for _, c := range []struct {
		algorithm jwa.SignatureAlgorithm
		key       crypto.Signer
		file      []byte
	}{
		{jwa.ES256, p256, []byte("\ufeff" + strings.ReplaceAll(string(pkcs8(p256)), "\n", "\r\n"))},
		{jwa.ES384, p384, append(armor("EC PARAMETERS", []byte{1}), armor("EC PRIVATE KEY", must(x509.MarshalECPrivateKey(p384)))...)},
		{jwa.ES512, p521, must(json.Marshal(must(jwk.FromRaw(p521))))},
		{jwa.EdDSA, ed, pkcs8(ed)},
		{jwa.PS256, rsaKey, armor("RSA PRIVATE KEY", x509.MarshalPKCS1PrivateKey(rsaKey))},
	} {
		token := must(must(NewSigner(c.file)).Sign(Statement{
			Verdict:  policies.Verdict{Platform: attest.TDX, Policy: "sha256:ab"},
			Evidence: []byte("quote"), Nonce: []byte("12345678"), At: time.Unix(1700000000, 0), Build: "v1",
		}))
		var got veraison.AttestationResult
		if err := got.Verify([]byte(token), c.algorithm, c.key.Public()); err != nil {
			t.Fatalf("%s: %v", c.algorithm, err)
		}
		// Marshalling is where the library validates a result.
		if _, err := got.MarshalJSON(); err != nil || *got.IssuedAt != 1700000000 || *got.Nonce != "MTIzNDU2Nzg" || string(*got.RawEvidence) != "quote" ||
			*got.VerifierID.Build != "cloister v1" || *got.Submods["tdx"].AppraisalPolicyID != "policy:cloister/sha256:ab" {
			t.Errorf("%s: got %v, %v", c.algorithm, got.AsMap(), err)
		}
	}
	for want, file := range map[string][]byte{
		"not an unencrypted private key": armor("ENCRYPTED PRIVATE KEY", []byte{1}),
		"as a JWK":                       []byte(`{"kty": "EC"}`),
		"asn1":                           armor("PRIVATE KEY", []byte{1}),
		"want a private key":             must(json.Marshal(must(jwk.FromRaw(p256.Public())))),
		"P-256":                          pkcs8(ecKey(elliptic.P224())),
		"2048 bits":                      pkcs8(must(rsa.GenerateKey(rand.Reader, 1024))),
	} {
		if _, err := NewSigner(file); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestStatus(t *testing.T) {
	key := ecKey(elliptic.P256())
	signer := must(NewSigner(pkcs8(key)))
	fail := func(c attest.Check) func(*policies.Verdict) {
		return func(v *policies.Verdict) { v.Accepted, v.Checks = false, []attest.Check{c} }
	}
	for _, c := range []struct {
		name   string
		change func(*policies.Verdict)
		status veraison.TrustTier
		vector veraison.TrustVector
	}{
		{"accepted", func(*policies.Verdict) {}, veraison.TrustTierAffirming, veraison.TrustVector{
			Hardware: veraison.GenuineHardwareClaim, Executables: veraison.ApprovedBootClaim,
			Configuration: veraison.ApprovedConfigClaim, RuntimeOpaque: veraison.EncryptedMemoryRuntimeClaim}},
		{"TPM", func(v *policies.Verdict) { v.Platform = attest.TPM }, veraison.TrustTierAffirming, veraison.TrustVector{Hardware: 2, Executables: 3, Configuration: 2}},
		{"no measurement", func(v *policies.Verdict) { v.Checks = nil }, veraison.TrustTierWarning, veraison.TrustVector{
			Hardware: 2, Executables: veraison.UnrecognizedRuntimeClaim, Configuration: 2, RuntimeOpaque: 2}},
		{"tolerated status", func(v *policies.Verdict) { v.Claims.TCBStatus = attest.OutOfDate }, veraison.TrustTierWarning, veraison.TrustVector{
			Hardware: veraison.UnsafeHardwareClaim, Executables: 3, Configuration: 2, RuntimeOpaque: 2}},
		{"tolerated debugging", func(v *policies.Verdict) { v.Claims.Debug = true }, veraison.TrustTierContraindicated, veraison.TrustVector{
			Hardware: 2, Executables: 3, Configuration: 2, RuntimeOpaque: veraison.VisibleMemoryRuntimeClaim}},
		{"simulated", func(v *policies.Verdict) { v.Genuine, v.Simulated, v.Platform = false, true, attest.SimSNP }, veraison.TrustTierNone, veraison.TrustVector{}},
		{"stale", fail(attest.Check{Name: "report_data"}), veraison.TrustTierContraindicated, veraison.TrustVector{Hardware: 2, Executables: 33}},
		{"old firmware", fail(attest.Check{Name: "tcb"}), veraison.TrustTierContraindicated, veraison.TrustVector{
			Hardware: veraison.ContraindicatedHardwareClaim, Executables: 33}},
		{"migratable", fail(attest.Check{Name: "migration"}), veraison.TrustTierContraindicated, veraison.TrustVector{
			Hardware: 2, Executables: 33, Configuration: veraison.UnsupportableConfigClaim}},
		{"undecided", fail(attest.Check{Name: "crl_present", Undecided: true}), veraison.TrustTierNone, veraison.TrustVector{}},
		{"forged", func(v *policies.Verdict) { fail(attest.Check{Name: "signature"})(v); v.Genuine = false }, veraison.TrustTierContraindicated, veraison.TrustVector{
			Hardware: veraison.CryptoValidationFailedClaim}},
	} {
		t.Run(c.name, func(t *testing.T) {
			v := policies.Verdict{Accepted: true, Genuine: true, Platform: attest.SNP, Checks: []attest.Check{{Name: "measurement", OK: true}}}
			c.change(&v)
			var result veraison.AttestationResult
			if err := result.Verify([]byte(must(signer.Sign(Statement{Verdict: v, At: time.Unix(1, 0)}))), jwa.ES256, key.Public()); err != nil {
				t.Fatal(err)
			}
			got := result.Submods[string(v.Platform)]
			if got.TrustVector == nil {
				got.TrustVector = new(veraison.TrustVector)
			}
			if *got.Status != c.status || *got.TrustVector != c.vector || (got.VeraisonAnnotatedEvidence != nil) != v.Genuine {
				t.Errorf("got %v %+v with claims %v, want %v %+v", got.Status, got.TrustVector, got.VeraisonAnnotatedEvidence != nil, c.status, c.vector)
			}
		})
	}
}
