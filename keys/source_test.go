package keys

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"testing"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies"
)

// An emptySource has nothing, and notes what it was asked for.
type emptySource []attest.Kind

func (s *emptySource) Fetch(_ context.Context, r attest.Request, _ func([][]byte) bool) ([][]byte, error) {
	*s = append(*s, r.Kind)
	return nil, fs.ErrNotExist
}

func TestBrokerAsksItsSource(t *testing.T) {
	var asked emptySource
	b := NewBroker()
	b.Source = &asked
	b.Put("salt", manifest.NewOpening(nil), policies.Baseline(false), nil)
	report := make([]byte, 1184)
	// Version, policy, algorithm, the CPUID of a Milan, and a chip id.
	report[0], report[0x0a], report[0x34], report[0x188], report[0x189], report[0x1a0] = 3, 3, 1, 0x19, 1, 0xc1
	_, err := b.Release(t.Context(), Request{Nonce: b.Challenge().Nonce, Evidence: report, Job: policies.Job{Manifest: &manifest.Manifest{
		Version: manifest.Version, Image: manifest.Image{RootHash: manifest.Bytes32{1}, Blocks: 1},
		Limits: manifest.Limits{CPUs: 1, Memory: 1, Disk: 1, PIDs: 1}, Owner: manifest.Bytes32{1}, Nonce: manifest.Bytes32{1},
		Secrets: []manifest.Secret{{Name: "salt", Broker: b.Key()}},
	}}})
	if _, refused := errors.AsType[*policies.Refusal](err); !refused || !slices.Contains(asked, attest.KindVCEK) {
		t.Errorf("got %v, after asking for %v", err, asked)
	}
}
