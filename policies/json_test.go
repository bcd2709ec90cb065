package policies_test

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"reflect"
	"testing"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/policies"
)

func TestAPolicySurvivesJSON(t *testing.T) {
	made := func(p *policies.Policy, err error) *policies.Policy {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return p
	}
	// A preview shows what each check expects.
	requirements := func(p *policies.Policy) []any {
		all := []any{p.Verifier(nil).TPMRoots}
		for _, platform := range p.Platforms() {
			all = append(all, p.Preview(policies.Plan{Platform: platform, Job: policies.Job{Manifest: new(manifest.Manifest)}}))
		}
		return all
	}
	key, register := ed25519.NewKeyFromSeed(make([]byte, 32)), bytes.Repeat([]byte{1}, 48)
	der, _ := x509.CreateCertificate(rand.Reader, new(x509.Certificate), new(x509.Certificate), key.Public(), key)
	root, _ := x509.ParseCertificate(der) // Pin refuses nil
	for name, p := range map[string]*policies.Policy{
		"text":      made(policies.Parse("p", []byte("version: 1\nplatforms: {sim-snp: {measurements: any, products: any}}\nmanifest: any"))),
		"snp":       made(policies.Pin(attest.SimSNP, measure.Measurement{Digest: register}, nil)),
		"tpm":       made(policies.Pin(attest.TPM, measure.Measurement{PCRs: map[int][]byte{0: register, 4: register}}, root)),
		"baseline":  policies.Baseline(false),
		"simulated": policies.Baseline(true),
	} {
		text, _ := json.Marshal(p)
		again := new(policies.Policy)
		if err := json.Unmarshal(text, again); err != nil || !reflect.DeepEqual(requirements(p), requirements(again)) {
			t.Errorf("%s: %s gives another policy: %v", name, text, err)
		}
	}
	for _, text := range []string{`{}`, `{"text":"","baseline":{}}`, `{"baseline":{},"later":1}`} {
		if json.Unmarshal([]byte(text), new(policies.Policy)) == nil {
			t.Errorf("%s was accepted", text)
		}
	}
}
