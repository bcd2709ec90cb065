// Package keys releases secrets to attested guests.
package keys

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/policies"
)

// nonceLife leaves room for a TDX quote, which may take 30 s.
const nonceLife = 2 * time.Minute

// ErrStaleNonce refuses a request whose nonce this broker did not issue, or has
// seen before, or issued too long ago.
var ErrStaleNonce = errors.New("the broker's nonce is unknown, used or expired")

// A Broker holds secrets in memory and releases each on the terms of its policy.
// It trusts nothing that its caller has checked. It is safe for concurrent use.
type Broker struct {
	// Source supplies the vendors' collateral for the secrets that are Put after
	// it is set. With none, evidence must bring its own.
	Source attest.Source

	key ed25519.PrivateKey
	now func() time.Time

	mu      sync.Mutex // guards both maps
	secrets map[string]secret
	nonces  map[manifest.Bytes32]time.Time // to their expiry
}

type secret struct {
	value    manifest.Opening
	policy   *policies.Policy
	verifier *attest.Verifier
}

// NewBroker returns an empty broker with a fresh identity.
func NewBroker() *Broker {
	seed := make([]byte, ed25519.SeedSize)
	_, _ = rand.Read(seed) // documented never to fail
	return &Broker{
		key:     ed25519.NewKeyFromSeed(seed),
		now:     time.Now,
		secrets: make(map[string]secret),
		nonces:  make(map[manifest.Bytes32]time.Time),
	}
}

// Key is the identity that a manifest names for each of b's secrets.
func (b *Broker) Key() manifest.Bytes32 { return manifest.Bytes32(b.key.Public().(ed25519.PublicKey)) }

// Put stores a secret. Simulated evidence must chain to one of simRoots, or to a
// root that the policy names, and the policy must allow it.
func (b *Broker) Put(name string, value manifest.Opening, policy *policies.Policy, simRoots []*x509.Certificate) {
	b.mu.Lock()
	defer b.mu.Unlock()
	verifier := policy.Verifier(simRoots)
	verifier.Source = b.Source
	b.secrets[name] = secret{value, policy, verifier}
}

// Challenge issues a nonce that is good for one Release.
func (b *Broker) Challenge() wire.Challenge {
	c := wire.Challenge{Broker: b.Key()}
	_, _ = rand.Read(c.Nonce[:])
	b.mu.Lock()
	defer b.mu.Unlock()
	for nonce, expiry := range b.nonces {
		if !b.now().Before(expiry) {
			delete(b.nonces, nonce)
		}
	}
	b.nonces[c.Nonce] = b.now().Add(nonceLife)
	return c
}

// A Request asks for all that a manifest wants of one broker.
type Request struct {
	Nonce manifest.Bytes32
	// Guest and Evidence are the agent's answer to the Challenge.
	Guest    wire.Keys
	Evidence []byte
	Job      policies.Job
}

// Release returns every secret that the manifest wants of b, or none. A policy's
// refusal is a *policies.Refusal. The nonce is spent either way.
func (b *Broker) Release(ctx context.Context, r Request) (*wire.Release, error) {
	if !b.spend(r.Nonce) {
		return nil, ErrStaleNonce
	}
	if r.Job.Manifest == nil {
		return nil, errors.New("the request has no manifest")
	}
	encoded, err := r.Job.Manifest.Encode()
	if err != nil {
		return nil, err
	}
	evidence, err := attest.Parse(r.Evidence)
	if err != nil {
		return nil, err
	}
	reportData := r.Guest.BindRelease(wire.Challenge{Broker: b.Key(), Nonce: r.Nonce})
	expect := policies.Expect{ReportData: reportData[:], Job: &r.Job, Time: b.now()}

	var grants []wire.Grant
	for _, wanted := range r.Job.Manifest.Secrets {
		if wanted.Broker != b.Key() {
			continue
		}
		value, err := b.judge(ctx, wanted.Name, evidence, expect)
		if err != nil {
			return nil, fmt.Errorf("secret %q: %w", wanted.Name, err)
		}
		grants = append(grants, wire.Grant{Name: wanted.Name, Delivery: wire.AsFile, Secret: value})
	}
	// Only an appraised guest gets a signature, even over nothing.
	if len(grants) == 0 {
		return nil, errors.New("the manifest wants no secret of this broker")
	}
	return wire.SealRelease(b.key, manifest.Digest(encoded), r.Nonce, r.Guest, grants)
}

func (b *Broker) spend(nonce manifest.Bytes32) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	expiry, ok := b.nonces[nonce]
	delete(b.nonces, nonce)
	return ok && b.now().Before(expiry)
}

// judge returns a secret's value if its policy accepts the guest and the job.
func (b *Broker) judge(ctx context.Context, name string, evidence *attest.Evidence, expect policies.Expect) (manifest.Opening, error) {
	b.mu.Lock()
	s, ok := b.secrets[name]
	b.mu.Unlock()
	if !ok {
		return manifest.Opening{}, errors.New("the broker has no such secret")
	}
	result, err := s.verifier.Verify(ctx, evidence)
	if err != nil {
		return manifest.Opening{}, err
	}
	if err := s.policy.Appraise(result, expect).Err(); err != nil {
		return manifest.Opening{}, err
	}
	return s.value, nil
}
