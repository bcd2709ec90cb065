package keys

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"filippo.io/age"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/attest/shared/smallfile"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys/seal"
	"github.com/cloister/cloister/policies"
)

// A Client uses and administers one broker, as far as its token allows. What the
// broker will not do is an *Error. It is safe for concurrent use.
type Client struct {
	// Tenant is the one that an operator's token acts on. Empty means DefaultTenant.
	Tenant string
	// Held is set by [Home.Client] if it opened a store that waits for [Home.Confirm].
	Held Cause

	key  manifest.Bytes32
	link link
}

// A link takes a request to core.perform.
type link interface {
	send(ctx context.Context, tenant, operation string, in []byte, out io.Writer) error
	close() error
}

// ReadToken reads a token from a file, however an editor saved it.
func ReadToken(path string) (string, error) {
	data, err := smallfile.Read(path, 4096)
	if err != nil {
		return "", fmt.Errorf("read token: %w", err)
	}
	return string(smallfile.Text(data)), nil
}

// TokenKey returns the identity of the broker that issued token.
func TokenKey(token string) (manifest.Bytes32, error) {
	key, _, err := TokenIssuer(token)
	return key, err
}

// TokenIssuer is TokenKey, with the token's tenant.
func TokenIssuer(token string) (key manifest.Bytes32, tenant string, err error) {
	c, err := parseCredential(token)
	return c.broker, c.tenant, err
}

// Close frees the connections, or the store.
func (c *Client) Close() error { return c.link.close() }

func call[Out, In any](ctx context.Context, c *Client, operation string, in In) (out Out, err error) {
	body, err := json.Marshal(in)
	if err != nil {
		return out, err
	}
	return ask[Out](ctx, c, operation, body)
}

func ask[Out any](ctx context.Context, c *Client, operation string, body []byte) (out Out, err error) {
	var answer bytes.Buffer
	if err := c.link.send(ctx, c.Tenant, operation, body, &answer); err != nil {
		return out, err
	}
	if err := json.Unmarshal(answer.Bytes(), &out); err != nil {
		return out, fmt.Errorf("the broker's answer is malformed: %w", err)
	}
	return out, nil
}

func only[Out any](_ Out, err error) error { return err }

// Key implements Releaser.
func (c *Client) Key() manifest.Bytes32 { return c.key }

func encodeJob(job policies.Job) (jobRequest, error) {
	if job.Manifest == nil {
		return jobRequest{}, errors.New("the request has no manifest")
	}
	encoded, err := job.Manifest.Encode()
	return jobRequest{Manifest: encoded, Disclosure: job.Disclosure}, err
}

// Needs implements Releaser.
func (c *Client) Needs(ctx context.Context, job policies.Job) ([]manifest.Commitment, error) {
	request, err := encodeJob(job)
	if err != nil {
		return nil, err
	}
	return call[[]manifest.Commitment](ctx, c, "needs", request)
}

// Challenge implements Releaser.
func (c *Client) Challenge(ctx context.Context) (wire.Challenge, error) {
	challenge, err := call[wire.Challenge](ctx, c, "challenge", none{})
	challenge.Broker = c.key // one broker must not get evidence made for another
	return challenge, err
}

// Release implements Releaser.
func (c *Client) Release(ctx context.Context, r Request) (*wire.Release, error) {
	request, err := encodeJob(r.Job)
	if err != nil {
		return nil, err
	}
	request.Nonce, request.Guest, request.Collateral = r.Nonce, r.Guest, r.Collateral
	line, err := json.Marshal(request)
	if err != nil {
		return nil, err
	}
	release, err := ask[wire.Release](ctx, c, "release", slices.Concat(line, []byte("\n"), r.Evidence))
	if err != nil {
		return nil, err
	}
	return &release, nil
}

// Put stores a secret under a new name, with the text of its policy.
func (c *Client) Put(ctx context.Context, name string, value, policy []byte) (Secret, error) {
	return call[Secret](ctx, c, "put", secretRequest{Name: name, Value: value, Policy: policy})
}

// CreateSealingKey stores the age identity given, or if that is nil makes one. With a
// nil policy its files open in no guest, until SetPolicy.
func (c *Client) CreateSealingKey(ctx context.Context, name string, given, policy []byte) (Secret, error) {
	if given != nil && len(given) == 0 {
		return Secret{}, checkValue(given)
	}
	return call[Secret](ctx, c, "create_key", secretRequest{Name: name, Kind: SealingKey, Value: given, Policy: policy})
}

// PublicKey returns the public half of a sealing key's current version.
func (c *Client) PublicKey(ctx context.Context, name string) (seal.Key, error) {
	text, err := call[string](ctx, c, "public_key", secretRequest{Name: name})
	if err != nil {
		return seal.Key{}, err
	}
	return seal.ParseKey(text)
}

// Unseal returns the key of the one file that h starts. It needs ScopeAdmin, and is logged.
func (c *Client) Unseal(ctx context.Context, h *seal.Header) (age.Identity, error) {
	key, err := call[[]byte](ctx, c, "unseal", h.Text)
	if err != nil {
		return nil, err
	}
	return age.NewInjectedFileKeyIdentity(key), nil
}

// CreateIdentity makes a workload identity. With a nil policy no guest gets it, until SetPolicy.
func (c *Client) CreateIdentity(ctx context.Context, name string, terms IdentityTerms, policy []byte) (Secret, error) {
	return call[Secret](ctx, c, "create_key", secretRequest{Name: name, Kind: Identity, Identity: terms, Policy: policy})
}

// JWKS returns the keys that sign an identity's tokens for guests on SEV-SNP and TDX,
// or else those for simulated guests.
func (c *Client) JWKS(ctx context.Context, name string, simulated bool) (json.RawMessage, error) {
	return call[json.RawMessage](ctx, c, "jwks", jwksRequest{name, simulated})
}

// Rotate adds a version, which is released from now on. For a sealing key or an
// identity a nil value has the broker make one.
func (c *Client) Rotate(ctx context.Context, name string, value []byte) (Secret, error) {
	if value != nil && len(value) == 0 {
		return Secret{}, checkValue(value)
	}
	return call[Secret](ctx, c, "rotate", secretRequest{Name: name, Value: value})
}

// Revert releases a kept version from now on.
func (c *Client) Revert(ctx context.Context, name string, version int) (Secret, error) {
	return call[Secret](ctx, c, "revert", secretRequest{Name: name, Version: version})
}

// Remove deletes a secret with all its versions.
func (c *Client) Remove(ctx context.Context, name string) error {
	return only(call[Secret](ctx, c, "remove", secretRequest{Name: name}))
}

// RemoveVersion deletes a version other than the one that is released.
func (c *Client) RemoveVersion(ctx context.Context, name string, version int) error {
	return only(call[Secret](ctx, c, "remove_version", secretRequest{Name: name, Version: version}))
}

// Secrets lists the secrets by name.
func (c *Client) Secrets(ctx context.Context) ([]Secret, error) {
	return call[[]Secret](ctx, c, "secrets", none{})
}

// Policy returns the text of a secret's policy.
func (c *Client) Policy(ctx context.Context, name string) ([]byte, error) {
	return call[[]byte](ctx, c, "policy", secretRequest{Name: name})
}

// SetPolicy replaces the policy of every version of a secret.
func (c *Client) SetPolicy(ctx context.Context, name string, policy []byte) error {
	return only(call[Secret](ctx, c, "set_policy", secretRequest{Name: name, Policy: policy}))
}

// CreateToken returns a new token's text, which cannot be had again, and t filled in.
func (c *Client) CreateToken(ctx context.Context, t Token) (string, Token, error) {
	issued, err := call[issuedToken](ctx, c, "create_token", t)
	return issued.Credential, issued.Token, err
}

// RevokeToken ends a token and all that descend from it, also for requests that are under way.
func (c *Client) RevokeToken(ctx context.Context, id string) error {
	return only(c.RevokeTokens(ctx, id))
}

// RevokeTokens is RevokeToken, and returns the TENANT/ID of each further token that ended.
func (c *Client) RevokeTokens(ctx context.Context, id string) ([]string, error) {
	r, err := call[revocation](ctx, c, "revoke_token", id)
	return r.Ended, err
}

// Tokens lists the tenant's tokens.
func (c *Client) Tokens(ctx context.Context) ([]Token, error) {
	return call[[]Token](ctx, c, "tokens", none{})
}

// CreateTenant adds a tenant with no secret and no token.
func (c *Client) CreateTenant(ctx context.Context, name string) error {
	return only(call[none](ctx, c, "create_tenant", name))
}

// RemoveTenant deletes a tenant's secrets and tokens. Its log stays.
func (c *Client) RemoveTenant(ctx context.Context, name string) error {
	return only(call[none](ctx, c, "remove_tenant", name))
}

// Tenants lists the tenants by name.
func (c *Client) Tenants(ctx context.Context) ([]Tenant, error) {
	return call[[]Tenant](ctx, c, "tenants", none{})
}

// Checkpoint returns the broker's signed word for what the tenant's log holds now.
func (c *Client) Checkpoint(ctx context.Context) (string, error) {
	return call[string](ctx, c, "checkpoint", none{})
}

// ExportLog writes JSON Lines: each Entry, and last {"checkpoint": TEXT}.
func (c *Client) ExportLog(ctx context.Context, w io.Writer) error {
	return c.link.send(ctx, c.Tenant, "log", nil, w)
}

// Backup writes a snapshot of the whole broker to a new file, or writes nothing.
func (c *Client) Backup(ctx context.Context, path string) error {
	return atomicfile.WriteNew(path, func(w io.Writer) error { return c.link.send(ctx, "", "backup", nil, w) })
}
