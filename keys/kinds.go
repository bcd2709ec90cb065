package keys

import (
	"context"

	"github.com/cloister/cloister/attest/manifest"
)

// A Kind says what a release makes of a secret. The empty Kind is a value that is
// released as it is.
type Kind string

// The kinds of secret that never leave the broker.
const (
	// SealingKey releases the key of one sealed file, to the agent alone.
	SealingKey Kind = "sealing"
	// Identity releases a short-lived JWT.
	Identity Kind = "identity"
)

// newValue returns what to store as a version of a secret, given what the caller sent.
func (b *Broker) newValue(kind Kind, given []byte) ([]byte, error) {
	switch {
	case kind == "" && given == nil:
		return nil, fail(Invalid, "the value is empty, and the broker makes one only for a sealing key or an identity")
	case kind == "":
		return given, checkValue(given)
	case kind == Identity && given != nil:
		return nil, fail(Invalid, "an identity takes no value: the broker makes its keys")
	case kind == Identity:
		return newSigningKeys()
	case kind != SealingKey:
		return nil, fail(Invalid, "the broker has no such kind of secret; it may be older than this client")
	case given != nil && !b.caller.token.has(ScopeAdmin):
		return nil, fail(Forbidden, "choosing a sealing key gives its files away, and so needs the scope %q", ScopeAdmin)
	}
	return newSealingKey(given)
}

// createKey needs more than putSecret does. Others trust such a key by its name, so
// whoever could make it anew under another policy would get their files, or their trust.
func (b *Broker) createKey(ctx context.Context, r secretRequest) (Secret, error) {
	s := Secret{Name: r.Name, Kind: r.Kind}
	if r.Kind == "" {
		return s, fail(Invalid, "the request names no kind of key")
	}
	value, err := b.newValue(r.Kind, r.Value)
	if err == nil && r.Kind == Identity {
		s.Identity, err = b.completeTerms(r.Name, r.Identity)
	}
	if err == nil && r.Policy != nil {
		s.Policy, err = policyID(r.Policy), checkPolicy(r.Policy, r.Kind)
	}
	if err != nil {
		return Secret{}, err
	}
	return b.create(ctx, s, manifest.NewOpening(value), r.Policy)
}
