package keys

import (
	"bytes"
	"testing"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

func sandboxPolicy(more string) []byte {
	return policyText(goodMeasurement, "manifest: {image: any, command: any, limits: any, secrets: any, interactive: true"+more+"}")
}

// deliveries returns what b releases to g, by delivery.
func (g *guest) deliveries(t *testing.T, b Releaser) (map[wire.Delivery][]byte, error) {
	c := must(b.Challenge(t.Context()))
	release, err := b.Release(t.Context(), g.answer(c))
	if err != nil {
		return nil, err
	}
	got := make(map[wire.Delivery][]byte)
	for _, grant := range must(release.Open(g.digest(), c, g.key)) {
		got[grant.Delivery] = grant.Secret.Value
	}
	return got, nil
}

// checkpointOf starts a sandbox with secrets, and returns its first checkpoint and b's share.
func checkpointOf(t *testing.T, b Releaser, names ...string) (manifest.Checkpoint, []byte) {
	g := newGuest(b.Key(), names...)
	g.job.Manifest.Interactive = true
	c := manifest.Checkpoint{Sandbox: g.signing, Manifest: g.digest(), Version: 1, SHA256: manifest.Bytes32{1}, Size: 1}
	for _, name := range names {
		c.Lineage = append(c.Lineage, manifest.Received{Broker: b.Key(), Name: name, Version: 1})
	}
	share := must(g.deliveries(t, b))[wire.AsCheckpointShare]
	if len(share) != 32 {
		t.Fatalf("the share has %d bytes", len(share))
	}
	return c, share
}

func restoring(c manifest.Checkpoint) *guest {
	g := newGuest(manifest.Bytes32{})
	g.signing[0]++
	g.job.Manifest.Interactive, g.job.Manifest.Restore.Checkpoint = true, c
	return g
}

func TestARestorePassesEveryPolicyOfItsLineage(t *testing.T) {
	s, ctx := serve(t, newHome(t, ""), Options{}), t.Context()
	admin := s.client(t, DefaultTenant, ScopeAdmin)
	putSecret(t, admin, "lax", "1", anyJob())
	putSecret(t, admin, "strict", "2", sandboxPolicy(""))
	c, share := checkpointOf(t, admin, "lax", "strict")

	if _, err := restoring(c).deliveries(t, admin); !failed(err, "manifest_restore") {
		t.Errorf("a policy that is silent on restoring: %v", err)
	}
	check(t, admin.SetPolicy(ctx, "strict", sandboxPolicy(", restore: true, inputs: [{data: table.csv}]")))
	got := must(restoring(c).deliveries(t, admin))
	if !bytes.Equal(got[wire.AsRestoreShare], share) || bytes.Equal(got[wire.AsCheckpointShare], share) || len(got) != 2 {
		t.Errorf("got %x, want the old share %x, a new one, and no secret", got, share)
	}
	if e := lastEntry(t, admin); e.Checkpoint.Sandbox != c.Sandbox || len(e.Secrets) != 2 || !e.Secrets[1].Inherited {
		t.Errorf("the log has %+v", e)
	}
	laxer := restoring(c)
	laxer.job.Manifest.Egress = []manifest.Egress{{Host: "example.com", Port: 443}}
	if _, err := laxer.deliveries(t, admin); !failed(err, "manifest_egress") {
		t.Errorf("more egress: %v", err)
	}
	laxer.job.Manifest.Restore.Checkpoint.Lineage = c.Lineage[:1]
	if bytes.Equal(must(laxer.deliveries(t, admin))[wire.AsRestoreShare], share) {
		t.Error("leaving the strict secret out gives the share")
	}

	check(t, s.operator.CreateTenant(ctx, "other"))
	other := s.client(t, "other", ScopeAdmin)
	putSecret(t, other, "lax", "1", anyJob())
	putSecret(t, other, "strict", "2", anyJob())
	if bytes.Equal(must(restoring(c).deliveries(t, other))[wire.AsRestoreShare], share) {
		t.Error("another tenant's secrets of the same names give the share")
	}

	check(t, only(admin.Rotate(ctx, "strict", []byte("3"))))
	check(t, admin.SetPolicy(ctx, "strict", policyText(goodMeasurement, "manifest: any\nrelease: {max: 3}")))
	check(t, only(restoring(c).deliveries(t, admin)))
	if _, err := restoring(c).deliveries(t, admin); !failed(err, checkReleases) {
		t.Errorf("a restore past the cap: %v", err)
	}
	check(t, admin.Remove(ctx, "strict"))
	putSecret(t, admin, "strict", "4", anyJob())
	wantError(t, only(restoring(c).deliveries(t, admin)), Refused, "has been removed")
}

func TestTheBrokerKnowsTheLatestCheckpoint(t *testing.T) {
	home := newHome(t, "")
	s := serve(t, home, Options{})
	admin := s.client(t, DefaultTenant, ScopeAdmin)
	putSecret(t, admin, "salt", "1", anyJob())
	first, share := checkpointOf(t, admin, "salt")
	second := first
	second.Version++
	notice := CheckpointNotice{Checkpoint: second, Proof: wire.CheckpointProof(share, first)}
	wantError(t, admin.RecordCheckpoint(t.Context(), notice), Refused, "not made by a guest")
	notice.Proof, notice.Fork = wire.CheckpointProof(share, second), true
	check(t, admin.RecordCheckpoint(t.Context(), notice))
	check(t, only(restoring(first).deliveries(t, admin)))

	notice.Fork = false
	check(t, admin.RecordCheckpoint(t.Context(), notice))
	check(t, admin.RecordCheckpoint(t.Context(), CheckpointNotice{Checkpoint: first, Proof: wire.CheckpointProof(share, first)}))
	s.stop()
	admin = serve(t, home, Options{}).client(t, DefaultTenant, ScopeAdmin)
	back := restoring(first)
	if _, err := back.deliveries(t, admin); !failed(err, checkLatest) {
		t.Errorf("an older one: %v", err)
	}
	back.job.Manifest.Restore.Older = true
	for _, g := range []*guest{restoring(second), back} {
		if !bytes.Equal(must(g.deliveries(t, admin))[wire.AsRestoreShare], share) {
			t.Error("the share has changed")
		}
	}
	if !lastEntry(t, admin).Checkpoint.Older {
		t.Error("the log does not say that the owner went back")
	}
}

func TestAGuestCannotOutdateAnothersCheckpoints(t *testing.T) {
	admin := serve(t, newHome(t, ""), Options{}).client(t, DefaultTenant, ScopeAdmin)
	putSecret(t, admin, "salt", "1", anyJob())
	putSecret(t, admin, "lax", "2", anyJob())
	victim, _ := checkpointOf(t, admin, "salt")

	g := newGuest(admin.Key(), "lax")
	g.signing, g.job.Manifest.Interactive = victim.Sandbox, true
	forged := manifest.Checkpoint{Sandbox: victim.Sandbox, Manifest: g.digest(), Version: 99, Lineage: []manifest.Received{{Broker: admin.Key(), Name: "lax", Version: 1}}}
	proof := wire.CheckpointProof(must(g.deliveries(t, admin))[wire.AsCheckpointShare], forged)
	check(t, admin.RecordCheckpoint(t.Context(), CheckpointNotice{Checkpoint: forged, Proof: proof}))
	check(t, only(restoring(victim).deliveries(t, admin)))
}
