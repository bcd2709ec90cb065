package keys

import (
	"context"
	"crypto/hkdf"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

const (
	actionRecord = "record_checkpoint"
	checkLatest  = "checkpoint_latest"
	latestPrefix = sealedPrefix + "checkpoint/" // TENANT/SANDBOX/MANIFEST
)

// A CheckpointNotice tells a broker of a checkpoint whose lineage it has a part in.
type CheckpointNotice struct {
	Checkpoint manifest.Checkpoint `json:"checkpoint"`
	// Proof is the guest's, for this broker.
	Proof manifest.Bytes32 `json:"proof"`
	// Fork marks one that is not kept, and so does not become the latest.
	Fork bool `json:"fork,omitempty"`
}

// A CheckpointEntry is what the log says of a checkpoint that was made, or restored.
type CheckpointEntry struct {
	Sandbox manifest.Bytes32 `json:"sandbox"`
	Version uint64           `json:"version"`
	SHA256  manifest.Bytes32 `json:"sha256"`
	Older   bool             `json:"older,omitempty"`
	Fork    bool             `json:"fork,omitempty"`
}

func checkpointEntry(c manifest.Checkpoint) CheckpointEntry {
	return CheckpointEntry{Sandbox: c.Sandbox, Version: c.Version, SHA256: c.SHA256}
}

// share returns b's part in the keys of all checkpoints of c's sandbox. It depends on all
// that b released to the lineage, so whoever leaves a secret out gets a useless one.
func (b *Broker) share(c manifest.Checkpoint) ([]byte, error) {
	terms, err := json.Marshal(struct {
		Tenant   string              `json:"tenant"`
		Sandbox  manifest.Bytes32    `json:"sandbox"`
		Manifest manifest.Bytes32    `json:"manifest"`
		Lineage  []manifest.Received `json:"lineage"`
	}{b.caller.tenant, c.Sandbox, c.Manifest, c.From(b.Key())})
	if err != nil {
		return nil, err
	}
	return hkdf.Key(sha256.New, b.key.Seed(), []byte("cloister checkpoint share v1"), string(terms), 32)
}

// shares returns those for a guest that the policies of all of secrets have accepted.
func (b *Broker) shares(m *manifest.Manifest, digest manifest.Bytes32, guest wire.Keys, secrets []held) (grants []wire.Grant, err error) {
	// A broker that only carries the owner's own secrets is gone after the run.
	fleeting := !slices.Contains(m.Custodians(), b.Key()) && !slices.ContainsFunc(secrets, func(s held) bool { return !s.judge.given })
	if !m.Interactive || fleeting {
		return nil, nil
	}
	var lineage []manifest.Received
	for _, s := range secrets {
		lineage = append(lineage, manifest.Received{Broker: b.Key(), Name: s.Name, Version: s.Version})
	}
	own, restored := wire.Grant{Delivery: wire.AsCheckpointShare}, wire.Grant{Delivery: wire.AsRestoreShare}
	own.Secret.Value, err = b.share(manifest.Checkpoint{Sandbox: guest.Signing, Manifest: digest, Lineage: manifest.Lineage(lineage)})
	c := m.Restore.Checkpoint
	if err != nil || len(c.From(b.Key())) == 0 {
		return []wire.Grant{own}, err
	}
	restored.Secret.Value, err = b.share(c)
	return []wire.Grant{own, restored}, err
}

// inherited checks that s still has the version that a checkpoint descends from. A
// name that was removed and used again is another secret, perhaps with a laxer policy.
func inherited(s Secret, version int) (wire.Released, error) {
	released := s.released()
	released.Version, released.Inherited = version, true
	if s.find(version) < 0 {
		return released, fail(Refused, "refused: the checkpoint descends from version %d of the secret %q, which has been removed", version, s.Name)
	}
	return released, nil
}

// latestKey has the manifest too. Whoever controls a guest that one lax policy accepts
// can have it claim any sandbox's key, but not a manifest that other policies guard.
func (b *Broker) latestKey(c manifest.Checkpoint) string {
	return keyOf(latestPrefix, b.caller.tenant, c.Sandbox.String(), c.Manifest.String())
}

// judgeAge refuses a checkpoint that a later one has replaced, unless m asks for that.
func (b *Broker) judgeAge(r reader, m *manifest.Manifest) error {
	if !m.Restores() || m.Restore.Older {
		return nil
	}
	c := m.Restore.Checkpoint
	latest, _, err := get[uint64](r, b.latestKey(c))
	if err != nil || c.Version >= latest {
		return err
	}
	refusal := fail(Refused, "refused: the broker knows of a later checkpoint of that sandbox")
	refusal.Checks = []attest.Check{{
		Name: checkLatest, Expected: fmt.Sprint("version ", latest), Actual: fmt.Sprint("version ", c.Version), Hint: "--older goes back on purpose",
	}}
	return refusal
}

// RecordCheckpoint implements Releaser.
func (b *Broker) RecordCheckpoint(ctx context.Context, n CheckpointNotice) error {
	c, draft := n.Checkpoint, Entry{Checkpoint: checkpointEntry(n.Checkpoint), Manifest: n.Checkpoint.Manifest}
	draft.Checkpoint.Fork = n.Fork
	err := b.checkNotice(n, &draft)
	if refusal, ok := errors.AsType[*Error](err); ok {
		return b.logRefusal(ctx, actionRecord, draft, refusal)
	} else if err != nil {
		return err
	}
	return only(b.change(ctx, actionRecord, func(w writer, e *Entry) error {
		e.describe(draft, nil)
		if n.Fork {
			return nil
		}
		return b.noteLatest(w, c)
	}))
}

func (b *Broker) noteLatest(w writer, c manifest.Checkpoint) error {
	latest, _, err := get[uint64](w.reader, b.latestKey(c))
	if err != nil || c.Version <= latest {
		return err
	}
	return put(w, b.latestKey(c), c.Version)
}

func (b *Broker) checkNotice(n CheckpointNotice, e *Entry) error {
	share, err := b.share(n.Checkpoint)
	if err != nil {
		return err
	}
	if proof := wire.CheckpointProof(share, n.Checkpoint); !hmac.Equal(proof[:], n.Proof[:]) {
		return fail(Refused, "refused: the checkpoint was not made by a guest to which this tenant released its secrets")
	}
	for _, r := range n.Checkpoint.From(b.Key()) {
		if err := b.checkName(r.Name); err != nil {
			return err
		}
		e.Secrets = append(e.Secrets, wire.Released{Name: r.Name, Version: r.Version})
	}
	return nil
}

func (b *Broker) serveRecord(ctx context.Context, n CheckpointNotice) (none, error) {
	return none{}, b.RecordCheckpoint(ctx, n)
}

// RecordCheckpoint implements Releaser.
func (c *Client) RecordCheckpoint(ctx context.Context, n CheckpointNotice) error {
	return only(call[none](ctx, c, actionRecord, n))
}
