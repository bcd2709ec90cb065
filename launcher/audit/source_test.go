package audit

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

func TestAReceiptMeetsTheAuditorsSource(t *testing.T) {
	r, asked := newRun(t, attest.SimSNP), new(emptySource)
	r.Source = asked
	if v := r.verify(t); !v.Accepted || len(*asked) > 0 {
		t.Errorf("simulated evidence asked for %v, and fails %s", *asked, failures(v))
	}
	// With another chip id, the report is taken for hardware's.
	r.Evidence[0x1a0]++
	r.Platform, r.Simulated = string(attest.SNP), false
	if v := r.verify(t); v.Accepted || !slices.Contains(*asked, attest.KindVCEK) {
		t.Errorf("accepted %v, after asking for %v", v.Accepted, *asked)
	}
}
