package keys

import (
	"bytes"
	"crypto/hkdf"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"testing"

	"filippo.io/age"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/keys/seal"
)

func withRelease(terms string) []byte {
	return policyText(goodMeasurement, "manifest: any\nrelease: {"+terms+"}")
}

// withAnotherHeader returns a header with a further stanza, and a good MAC by the same file key.
func withAnotherHeader(t *testing.T, c *Client, file []byte) []byte {
	fileKey := must(must(c.Unseal(t.Context(), must(seal.ParseHeader(file)))).Unwrap([]*age.Stanza{{}}))
	stanzas, _, _ := bytes.Cut(file, []byte("\n---"))
	header := fmt.Appendf(nil, "%s\n-> other\n\n---", stanzas)
	mac := hmac.New(sha256.New, must(hkdf.Key(sha256.New, fileKey, nil, "header", 32)))
	mac.Write(header)
	return fmt.Appendf(header, " %s\n", base64.RawStdEncoding.EncodeToString(mac.Sum(nil)))
}

func TestEachSealedFileHasItsOwnCap(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), serve(t, newHome(t, ""), Options{})
	analyst := s.client(t, "", ScopeRelease)
	release := func(g *guest) error { return only(analyst.Release(ctx, g.request(analyst))) }
	must(s.operator.CreateSealingKey(ctx, "k", nil, anyJob()))
	a, b := sealUnder(t, s.operator, "k", "a"), sealUnder(t, s.operator, "k", "b")

	// A release counts once, also under a policy with no cap.
	check(t, release(bringing(a, a)))
	check(t, s.operator.SetPolicy(ctx, "k", withRelease("max_per_file: 2")))
	check(t, release(bringing(a)))
	for _, g := range []*guest{bringing(a), bringing(b, a), bringing(withAnotherHeader(t, s.operator, a))} {
		err := release(g)
		if wantError(t, err, Refused, `raise "max_per_file"`); !failed(err, checkFileReleases) {
			t.Errorf("got %v", err)
		}
	}
	check(t, release(bringing(b)))
	for _, f := range must(s.operator.SealedFiles(ctx, "k")) {
		if isA := f.Header == sha256.Sum256([]byte(must(seal.ParseHeader(a)).Text)); f.Releases != map[bool]uint64{true: 2, false: 1}[isA] {
			t.Errorf("counted %+v", f)
		}
	}
	check(t, s.operator.SetPolicy(ctx, "k", withRelease("max_per_file: 3")))
	check(t, release(bringing(a)))
}

func TestARestoreCountsForTheFilesOfItsCheckpoint(t *testing.T) {
	t.Parallel()
	ctx, admin := t.Context(), serve(t, newHome(t, ""), Options{}).client(t, "", ScopeAdmin)
	must(admin.CreateSealingKey(ctx, "k", nil, withRelease("max_per_file: 3")))
	file := sealUnder(t, admin, "k", "a")
	from := func(g *guest) *guest {
		return restoring(manifest.Checkpoint{
			Sandbox: g.signing, Manifest: g.digest(), Version: 1, SHA256: manifest.Bytes32{1}, Size: 1,
			Lineage: []manifest.Received{{Broker: admin.Key(), Name: "k", Version: 1}},
		})
	}
	first := bringing(file)
	first.job.Manifest.Interactive = true
	// The last descends from a sandbox that the broker has no record of.
	unknown := from(bringing(file))
	for _, g := range []*guest{first, from(first), from(from(first)), unknown, unknown, unknown} {
		must(g.deliveries(t, admin))
	}
	for i, g := range []*guest{bringing(file), from(first), from(from(from(first))), unknown} {
		if _, err := g.deliveries(t, admin); !failed(err, checkFileReleases) {
			t.Errorf("%d, past the cap: %v", i, err)
		}
	}
}
