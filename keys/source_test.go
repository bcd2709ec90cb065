package keys

import (
	"context"
	"io/fs"
	"slices"
	"testing"

	"github.com/cloister/cloister/attest"
)

// An emptySource has nothing, and notes what it was asked for.
type emptySource []attest.Kind

func (s *emptySource) Fetch(_ context.Context, r attest.Request, _ func([][]byte) bool) ([][]byte, error) {
	*s = append(*s, r.Kind)
	return nil, fs.ErrNotExist
}

func TestBrokerAsksItsSource(t *testing.T) {
	var asked emptySource
	s := serve(t, newHome(t, ""), Options{Source: &asked})
	c := s.client(t, "", ScopeAdmin)
	putSecret(t, c, "salt", "one", []byte("version: 1\nplatforms: {snp: {measurements: any, products: any}}\nmanifest: any\nrelease: {allow: any_code}"))
	report := make([]byte, 1184)
	// Version, policy, algorithm, the CPUID of a Milan, and a chip id.
	report[0], report[0x0a], report[0x34], report[0x188], report[0x189], report[0x1a0] = 3, 3, 1, 0x19, 1, 0xc1
	r := newGuest(c.Key(), "salt").request(c)
	r.Evidence = report
	_, err := c.Release(t.Context(), r)
	if s.stop(); !failed(err, "report_data") || !slices.Contains(asked, attest.KindVCEK) {
		t.Errorf("got %v, after asking for %v", err, asked)
	}
}
