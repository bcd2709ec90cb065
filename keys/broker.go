// Package keys releases secrets to attested guests.
//
// A [Broker] does that in this process. A [Server] is the same broker over a
// durable store, for many tenants, and a [Client] reaches one. docs/how-to/broker.md
// describes them.
package keys

import (
	"context"
	"crypto/ed25519"
	"crypto/x509"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys/internal/mark"
	"github.com/cloister/cloister/keys/internal/store"
	"github.com/cloister/cloister/policies"
)

// A Releaser is a broker as a job's owner sees it: a *Broker or a *Client.
type Releaser interface {
	// Key is the identity that a manifest names for each of the broker's secrets.
	Key() manifest.Bytes32
	// Needs checks that the broker has the secrets that job wants of it, and lists
	// what else their policies must see opened. [Disclose] is its usual caller.
	Needs(ctx context.Context, job policies.Job) ([]manifest.Commitment, error)
	// Challenge issues a nonce that is good for one Release.
	Challenge(ctx context.Context) (wire.Challenge, error)
	// Release returns every secret that the manifest wants of the broker, or none.
	// A refusal is an *Error. The nonce is spent either way, but not by a VendorOutage.
	Release(ctx context.Context, r Request) (*wire.Release, error)
	// RecordCheckpoint logs a checkpoint, and from then on refuses its sandbox's
	// earlier ones to a manifest that does not ask for an older one.
	RecordCheckpoint(ctx context.Context, n CheckpointNotice) error
}

// A Request asks for all that a manifest wants of one broker.
type Request struct {
	Nonce manifest.Bytes32
	// Guest and Evidence are the agent's answer to the Challenge.
	Guest    wire.Keys
	Evidence []byte
	Job      policies.Job
	// Collateral is the vendor's files that the owner verified the guest with. The broker
	// checks them as it does the evidence, looks for newer ones, and keeps none.
	Collateral [][]byte
}

// Disclose returns job with only those of its openings that b needs.
func Disclose(ctx context.Context, b Releaser, job policies.Job) (policies.Job, error) {
	shown := policies.Job{Manifest: job.Manifest, Disclosure: make(manifest.Disclosure)}
	// Names come first, and then the digests that those call for.
	for range 2 {
		needs, err := b.Needs(ctx, shown)
		if err != nil || len(needs) == 0 {
			return shown, err
		}
		for _, c := range needs {
			if opening, ok := job.Disclosure[c]; ok {
				shown.Disclosure[c] = opening
			}
		}
	}
	return shown, nil
}

// A Broker releases each secret on the terms of its policy. It trusts nothing that
// its caller has checked. It is safe for concurrent use.
type Broker struct {
	*core
	caller caller
}

// A core is what all the callers of one broker share.
type core struct {
	store store.Store
	// records is store with no grouping, and so no deadline.
	records store.Store
	dataKey dataKey
	key     ed25519.PrivateKey
	// nonceKey lets any broker on the store know a nonce that another issued.
	nonceKey []byte
	now      func() time.Time

	// marks is empty for a store in memory. The first is in the broker's folder.
	marks []mark.Mark
	// otherMarks is the folder of all marks that this user has of the broker.
	otherMarks string
	needsMark  bool
	holding    sync.Mutex

	source    attest.Source
	simulator string // this installation's folder, if it has one

	mu       sync.Mutex // guards the rest
	judges   map[string]*judge
	simRoots []*x509.Certificate
	swept    time.Time
}

// NewBroker returns an empty broker with a fresh identity, and a store in memory.
func NewBroker() (*Broker, error) {
	ctx := context.Background() // memory never waits
	records, key := store.Memory(), newDataKey()
	if err := records.Update(ctx, func(tx *store.Tx) error { return found(key.writer(tx)) }); err != nil {
		return nil, err
	}
	c, err := openCore(ctx, records, key)
	return &Broker{c, caller{tenant: DefaultTenant, token: Token{ID: localActor, Scopes: []Scope{ScopeAdmin}}}}, err
}

// Key implements Releaser.
func (c *core) Key() manifest.Bytes32 { return manifest.Bytes32(c.key.Public().(ed25519.PublicKey)) }

// Put stores a secret under a new name. The verifier must come from policy.Verifier.
func (b *Broker) Put(ctx context.Context, name string, value manifest.Opening, policy *policies.Policy, verifier *attest.Verifier) error {
	j := &judge{policy: policy, verifier: verifier, given: true}
	id := "local:" + newID()
	b.mu.Lock()
	b.judges[id] = j
	b.mu.Unlock()
	_, err := b.create(ctx, Secret{Name: name, Policy: id}, value, nil)
	return err
}

// view reads a snapshot of the store.
func (c *core) view(ctx context.Context, read func(reader) error) error {
	return c.records.View(ctx, func(r store.Reader) error { return read(reader{r, c.dataKey}) })
}

// change makes one change and its log entry durable together, provided that the
// caller's token is still good, and then marks them. apply says what the entry is to hold.
func (b *Broker) change(ctx context.Context, action string, apply func(writer, *Entry) error) (done logged, err error) {
	if err := b.checked(ctx, func() (err error) {
		done, err = b.commit(ctx, action, apply)
		return err
	}); err != nil {
		return done, err
	}
	// A caller who hangs up does not keep the change from the marks.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), requestTimeout)
	defer cancel()
	if err = b.follow(ctx, done.Tenant, done.Index+1); strings.HasPrefix(action, "remove") && done.Outcome == outcomeOK {
		err = errors.Join(err, b.records.Erase())
	}
	if err != nil {
		return done, fmt.Errorf("the store has the change, but: %w", err)
	}
	return done, nil
}

func (b *Broker) commit(ctx context.Context, action string, apply func(writer, *Entry) error) (logged, error) {
	var done logged
	err := b.store.Update(ctx, func(tx *store.Tx) error {
		w := b.dataKey.writer(tx)
		heads, err := b.heads(b.caller.tenant)
		if err != nil {
			return err
		}
		if err := b.caller.checkStore(w.reader, heads, action == actionRelease || action == actionUnseal); err != nil {
			return err
		}
		if err := b.caller.stillValid(w.reader); err != nil {
			return err
		}
		entry := Entry{Time: b.now(), Tenant: b.caller.tenant, Actor: b.caller.actor(), Address: b.caller.address, Action: action}
		if err := apply(w, &entry); err != nil {
			return err
		}
		done, err = appendEntry(w, entry)
		return err
	})
	return done, err
}
