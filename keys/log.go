package keys

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/shared/smallfile"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys/internal/audit"
	"github.com/cloister/cloister/keys/internal/store"
)

// EntryVersion is the version of an Entry's JSON. Fields may be added within it.
const EntryVersion = 1

// An Entry is one line of a tenant's log. It never holds a secret.
type Entry struct {
	Version int       `json:"version"`
	Index   uint64    `json:"index"`
	Time    time.Time `json:"time"`
	Tenant  string    `json:"tenant"`
	// Actor is a token's TENANT/ID, or "local" for the holder of a master key.
	Actor   string `json:"actor"`
	Address string `json:"address,omitempty"`
	Action  string `json:"action"`
	// Outcome is "ok", or the Code of the refusal.
	Outcome string `json:"outcome"`
	// Reason may quote the request, which is hostile. Checks names those that failed.
	Reason string   `json:"reason,omitempty"`
	Checks []string `json:"checks,omitempty"`

	Secrets  []wire.Released  `json:"secrets,omitempty"`
	Manifest manifest.Bytes32 `json:"manifest,omitzero"`
	Nonce    manifest.Bytes32 `json:"nonce,omitzero"`
	// In a refusal these three are only what the evidence claimed.
	Platform    attest.Platform `json:"platform,omitempty"`
	Simulated   bool            `json:"simulated,omitempty"`
	Measurement attest.Hex      `json:"measurement,omitempty"`

	// Checkpoint is the one that was made, or that a release is to restore.
	Checkpoint CheckpointEntry `json:"sandbox_checkpoint,omitzero"`

	// Files are the sealed files that a release was counted for.
	Files []SealedFile `json:"files,omitempty"`

	Token *Token `json:"token,omitempty"`
	// Subject is the tenant that an operator added or removed.
	Subject string `json:"subject,omitempty"`
	// Lost is an Entry that a mark had, and the store did not.
	Lost json.RawMessage `json:"lost,omitempty"`
}

const (
	outcomeOK = "ok"
	maxReason = 1000
)

// describe takes over what draft knows of a request, and the verdict if it is a refusal.
func (e *Entry) describe(draft Entry, verdict *Error) {
	e.Secrets, e.Manifest, e.Nonce, e.Checkpoint = draft.Secrets, draft.Manifest, draft.Nonce, draft.Checkpoint
	e.Platform, e.Simulated, e.Measurement = draft.Platform, draft.Simulated, draft.Measurement
	e.Files = draft.Files
	if verdict != nil {
		e.Outcome, e.Checks = string(verdict.Code), checkNames(verdict.Checks)
		e.Reason = strings.ToValidUTF8(verdict.Message[:min(len(verdict.Message), maxReason)], "")
	}
}

func stamp(t time.Time) time.Time { return t.UTC().Truncate(time.Millisecond) }

// logged is an entry with its place in the tree.
type logged struct {
	Entry
	leaf manifest.Bytes32
}

func entryKey(tenant string, index uint64) string {
	return keyOf(logPrefix, tenant, fmt.Sprintf("%016x", index))
}

func appendEntry(w writer, e Entry) (logged, error) {
	t, err := tenantOf(w.reader, e.Tenant)
	if err != nil {
		return logged{}, err
	} else if !t.Removed.IsZero() {
		return logged{}, fail(NotFound, "the tenant %q was removed", e.Tenant)
	}
	if e.Version, e.Index, e.Time = EntryVersion, t.Log.Size, stamp(e.Time); e.Outcome == "" {
		e.Outcome = outcomeOK
	}
	line, err := json.Marshal(e)
	if err != nil {
		return logged{}, err
	}
	if err := t.Log.Append(line); err != nil {
		return logged{}, err
	}
	w.tx.Put(entryKey(e.Tenant, e.Index), line)
	return logged{e, audit.Leaf(line)}, put(w, tenantPrefix+e.Tenant, t)
}

func appendUnlessRemoved(w writer, e Entry) error {
	t, err := tenantOf(w.reader, e.Tenant)
	if err != nil || !t.Removed.IsZero() {
		return err
	}
	return only(appendEntry(w, e))
}

// logForAll tells every tenant of something that was done to the whole store.
func logForAll(w writer, action string) error {
	tenants, err := list[Tenant](w.reader, tenantPrefix)
	for _, t := range tenants {
		err = errors.Join(err, appendUnlessRemoved(w, Entry{Time: time.Now(), Tenant: t.Name, Actor: localActor, Action: action}))
	}
	return err
}

// eachEntry visits the lines of a tenant's log from an index on. It leaves out any past
// the log's sealed size, which a store that went back in part may still have.
func eachEntry(r reader, tenant string, from uint64, visit func(line []byte) error) error {
	t, err := tenantOf(r, tenant)
	if err != nil {
		return err
	}
	after, end := "", entryKey(tenant, t.Log.Size)
	if from > 0 {
		after = entryKey(tenant, from-1)
	}
	return store.EachAfter(r, keyOf(logPrefix, tenant, ""), after, func(record store.Record) error {
		if record.Key >= end {
			return store.ErrStop
		}
		return visit(record.Value)
	})
}

// logRefusal returns verdict once it is in the log.
func (b *Broker) logRefusal(ctx context.Context, action string, draft Entry, verdict *Error) error {
	if _, err := b.change(context.WithoutCancel(ctx), action, func(_ writer, e *Entry) error {
		e.describe(draft, verdict)
		return nil
	}); err != nil {
		return err
	}
	return verdict
}

func (b *Broker) tree(ctx context.Context) (tree audit.Tree, err error) {
	err = b.view(ctx, func(r reader) error {
		t, err := tenantOf(r, b.caller.tenant)
		tree = t.Log
		return err
	})
	return tree, err
}

func (b *Broker) checkpoint(ctx context.Context, _ none) (string, error) {
	tree, err := b.tree(ctx)
	if err != nil {
		return "", err
	}
	text, err := tree.Sign(b.key, b.caller.tenant)
	return string(text), err
}

// export reads a page at a time, so that a slow reader holds no transaction open.
// It passes on what the store has, damaged or not, for a verifier to judge.
func (b *Broker) export(ctx context.Context, w io.Writer) error {
	tree, err := b.tree(ctx)
	if err != nil {
		return err
	}
	checkpoint, err := tree.Sign(b.key, b.caller.tenant)
	if err != nil {
		return err
	}
	out := bufio.NewWriterSize(w, 64<<10)
	for after, end := "", entryKey(b.caller.tenant, tree.Size); after < end; {
		var page []store.Record
		if err := b.view(ctx, func(r reader) (err error) {
			page, err = r.Scan(keyOf(logPrefix, b.caller.tenant, ""), after, 1000)
			return err
		}); err != nil {
			return err
		} else if len(page) == 0 {
			break
		}
		for _, record := range page {
			if after = record.Key; after >= end {
				break
			}
			if _, err := fmt.Fprintf(out, "%s\n", record.Value); err != nil {
				return err
			}
		}
	}
	if err := json.NewEncoder(out).Encode(audit.Trailer{Checkpoint: string(checkpoint)}); err != nil {
		return err
	}
	return out.Flush()
}

// ErrBrokenLog marks a log that was read, and is not what its broker signed.
var ErrBrokenLog = audit.ErrBroken

// VerifyLog checks that export, from [Client.ExportLog], is whole and unedited, and
// that it extends each saved checkpoint. Only one of those can show that the broker
// itself, or its store, went back in time.
func VerifyLog(export io.Reader, broker manifest.Bytes32, saved ...[]byte) (tenant string, entries uint64, err error) {
	var texts [][]byte
	for _, text := range saved {
		texts = append(texts, smallfile.Text(text))
	}
	c, err := audit.Verify(smallfile.TextReader(export), broker, texts)
	return c.Tenant, c.Size, err
}
