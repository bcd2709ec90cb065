package launcher

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"testing"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/sim"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/policies"
)

// A boaster is a remote runner that says what it likes.
type boaster struct {
	host.Runner
	hardware attest.Platform
	root     *x509.Certificate
}

func (b boaster) Hardware(context.Context) (attest.Platform, error) { return b.hardware, nil }

func (b boaster) Roots(context.Context, attest.Platform) ([]*x509.Certificate, error) {
	return []*x509.Certificate{b.root}, nil
}

func TestARunnerCannotChooseAPlatformWithoutATEE(t *testing.T) {
	for _, c := range []struct{ named, offered, want attest.Platform }{
		{"", attest.SNP, attest.SNP}, {"", attest.TDX, attest.TDX}, {attest.TDX, attest.SNP, attest.TDX}, {attest.SimTDX, attest.SNP, attest.SimTDX},
		{"", "", ""}, {"", attest.SimSNP, ""}, {"", attest.TPM, ""},
	} {
		got, err := (&Client{Runner: boaster{hardware: c.offered}}).platformFor(t.Context(), c.named)
		if got != c.want || errors.Is(err, ErrNoPlatform) != (c.want == "") {
			t.Errorf("%+v: got %q and %v", c, got, err)
		}
	}
}

func TestARunnersRootsNeedConsent(t *testing.T) {
	maker, err := sim.OpenTPMMaker(t.TempDir()) // any certificate will do
	if err != nil {
		t.Fatal(err)
	}
	naming := fmt.Sprintf("simulator_roots: [%q]", pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: maker.Root.Raw}))
	for _, c := range []struct {
		platform attest.Platform
		more     string
		want     int
	}{{attest.SimSNP, "", 1}, {attest.SimSNP, naming, 0}, {attest.SNP, "", 0}, {attest.TPM, "", 0}} {
		policy, err := policies.Parse("p", []byte("version: 1\nmanifest: any\nplatforms: {sim-snp: {products: any, measurements: any}}\n"+c.more))
		if err != nil {
			t.Fatal(err)
		}
		p := &plan{Client: &Client{Dirs: Dirs{State: t.TempDir()}, Runner: boaster{root: maker.Root}}, job: Job{Platform: c.platform}, policy: policy}
		if roots, err := p.simulatorRoots(t.Context()); err != nil || len(roots) != c.want {
			t.Errorf("%s with %.20q: got %d roots and %v", c.platform, c.more, len(roots), err)
		}
	}
}
