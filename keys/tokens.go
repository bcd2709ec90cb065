package keys

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"errors"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/cloister/cloister/attest/manifest"
)

// A Scope is something that a token may do within its tenant.
type Scope string

// The scopes.
const (
	// ScopeRelease asks for secrets on behalf of a guest.
	ScopeRelease Scope = "release"
	// ScopeRead lists secrets, reads policies, and is told a refusal in full.
	ScopeRead Scope = "read"
	// ScopeWrite adds, rotates and removes secrets. It cannot change the policy of
	// a value, and so cannot get at one.
	ScopeWrite Scope = "write"
	// ScopeLog reads the log.
	ScopeLog Scope = "log"
	// ScopeBackup takes backups. Only OperatorTenant has it.
	ScopeBackup Scope = "backup"
	// ScopeAdmin is all of those, and changes policies and tokens.
	ScopeAdmin Scope = "admin"
)

// A Token describes a credential, and is not one.
type Token struct {
	ID string `json:"id"`
	// Name is a note for people.
	Name   string  `json:"name,omitempty"`
	Scopes []Scope `json:"scopes"`
	// Secrets, if any, are the only ones that it is good for. They may hold "*".
	Secrets []string  `json:"secrets,omitempty"`
	Created time.Time `json:"created,omitzero"`
	Expires time.Time `json:"expires,omitzero"`
	// MadeBy has the TENANT/ID of the token that made it, then of the one that made
	// that, and so on to "local". Revoking any of them ends it. The broker fills it in.
	MadeBy []string `json:"made_by,omitzero"`
}

func (t Token) has(s Scope) bool {
	return slices.Contains(t.Scopes, s) || slices.Contains(t.Scopes, ScopeAdmin)
}

func (t Token) covers(name string) bool {
	return len(t.Secrets) == 0 || slices.ContainsFunc(t.Secrets, func(pattern string) bool {
		ok, _ := path.Match(pattern, name) // its only special character is "*"
		return ok
	})
}

var secretPattern = lazyPattern(`^[\pL\p{Nd}_.*-]+$`)

func (t Token) check(tenant string) error {
	if len(t.Scopes) == 0 {
		return fail(Invalid, "a token needs a scope: release, read, write, log or admin")
	}
	allowed := []Scope{ScopeRelease, ScopeRead, ScopeWrite, ScopeLog, ScopeAdmin}
	if tenant == OperatorTenant {
		allowed = []Scope{ScopeLog, ScopeBackup, ScopeAdmin}
	}
	for _, s := range t.Scopes {
		if !slices.Contains(allowed, s) {
			return fail(Invalid, "the tenant %q has no scope %q: choose from %v", tenant, s, allowed)
		}
	}
	if len(t.Secrets) > 0 && (t.has(ScopeLog) || t.has(ScopeBackup)) {
		return fail(Invalid, "the scopes log, backup and admin cannot be limited to some secrets")
	}
	if len(t.Name) > maxNameBytes || len(t.Secrets) > maxWanted {
		return fail(TooLarge, "a token has a name of up to %d bytes, and up to %d secrets", maxNameBytes, maxWanted)
	}
	for _, pattern := range t.Secrets {
		if len(pattern) > maxNameBytes || !secretPattern().MatchString(pattern) {
			return fail(Invalid, `%q is not a secret's name, with or without "*"`, pattern)
		}
	}
	return nil
}

type storedToken struct {
	Token
	// Hash is the SHA-256 of the credential, which is kept nowhere.
	Hash []byte `json:"hash"`
}

// A credential reads cloister1.BROKER.TENANT.ID.SECRET. It names its broker's key,
// so whoever holds one needs no other pin, and never shows it to another server.
type credential struct {
	broker           manifest.Bytes32
	tenant, id, text string
}

const credentialLabel = "cloister1"

func parseCredential(text string) (credential, error) {
	c := credential{text: strings.TrimSpace(text)}
	parts := credentialPattern().FindStringSubmatch(c.text)
	if parts == nil {
		return c, errors.New(`the token is not one that "cloister keys token create" printed, or is cut short`)
	}
	c.tenant, c.id = parts[2], parts[3]
	return c, c.broker.UnmarshalText([]byte(parts[1]))
}

var credentialPattern = lazyPattern(`^` + credentialLabel + `\.([0-9a-f]{64})\.(` + tenantSyntax + `)\.([0-9a-f]{16})\.[0-9a-f]{64}$`)

func (c credential) hash() []byte {
	sum := sha256.Sum256([]byte(c.text))
	return sum[:]
}

// localActor stands in the log for whoever opened the store with its master key.
const localActor = "local"

// A caller is someone who has been authenticated.
type caller struct {
	// tenant is the one acted on, and home the token's. They differ only for an operator.
	tenant, home string
	token        Token
	address      string
}

func localCaller() caller {
	return caller{home: OperatorTenant, token: Token{ID: localActor, Scopes: []Scope{ScopeAdmin}}}
}

func (c caller) actor() string {
	if c.token.ID == localActor {
		return localActor
	}
	return c.home + "/" + c.token.ID
}

func (c caller) isOperator() bool { return c.home == OperatorTenant && c.token.has(ScopeAdmin) }

var errUnauthenticated = fail(Unauthenticated, "the broker does not accept the token: it is unknown, revoked or expired")

func (c *core) authenticate(ctx context.Context, text string) (caller, error) {
	given, err := parseCredential(text)
	if err != nil {
		return caller{}, errUnauthenticated
	}
	var stored storedToken
	if err := c.view(ctx, func(r reader) (err error) {
		stored, _, err = get[storedToken](r, keyOf(tokenPrefix, given.tenant, given.id))
		return err
	}); err != nil {
		return caller{}, err
	}
	if subtle.ConstantTimeCompare(stored.Hash, given.hash()) != 1 || !stored.Expires.IsZero() && !c.now().Before(stored.Expires) {
		return caller{}, errUnauthenticated
	}
	return caller{tenant: given.tenant, home: given.tenant, token: stored.Token}, nil
}

// stillValid makes a revocation hold for requests that were already under way.
func (c caller) stillValid(r reader) error {
	if c.token.ID == localActor {
		return nil
	}
	sealed, err := r.Get(keyOf(tokenPrefix, c.home, c.token.ID))
	if err == nil && sealed == nil {
		return errUnauthenticated
	}
	return err
}

// actIn chooses the tenant. Only an operator has a choice.
func (c caller) actIn(tenant string) (caller, error) {
	if c.isOperator() {
		c.tenant = cmp.Or(tenant, DefaultTenant)
		return c, checkTenantName(c.tenant)
	}
	if tenant != "" && tenant != c.home {
		return c, fail(Forbidden, "the token is for the tenant %q alone", c.home)
	}
	return c, nil
}

type issuedToken struct {
	Token      Token  `json:"token"`
	Credential string `json:"credential"`
}

func (b *Broker) createToken(ctx context.Context, t Token) (issuedToken, error) {
	if err := t.check(b.caller.tenant); err != nil {
		return issuedToken{}, err
	}
	t.ID, t.Created, t.Expires = newID(), stamp(b.now()), stamp(t.Expires)
	if t.MadeBy = append([]string{b.caller.actor()}, b.caller.token.MadeBy...); len(t.MadeBy) > maxMakers {
		return issuedToken{}, fail(TooLarge, "the token descends from %d others, and can make no more", maxMakers-1)
	}
	t.Scopes = slices.Compact(slices.Sorted(slices.Values(t.Scopes)))
	if !t.Expires.IsZero() && !t.Expires.After(t.Created) {
		return issuedToken{}, fail(Invalid, "the token would have expired already")
	}
	// A token does not outlive the one that made it.
	if limit := b.caller.token.Expires; !limit.IsZero() && (t.Expires.IsZero() || t.Expires.After(limit)) {
		t.Expires = limit
	}
	c := credential{text: strings.Join([]string{credentialLabel, b.Key().String(), b.caller.tenant, t.ID, hex.EncodeToString(random(32))}, ".")}
	_, err := b.change(ctx, "create_token", func(w writer, e *Entry) error {
		e.Token = &t
		return put(w, keyOf(tokenPrefix, b.caller.tenant, t.ID), storedToken{t, c.hash()})
	})
	return issuedToken{t, c.text}, err
}

var tokenID = lazyPattern(`^[0-9a-f]{16}$`)

// A revocation lists the further tokens that ended, as TENANT/ID.
type revocation struct {
	Ended []string `json:"ended,omitempty"`
}

func (b *Broker) revokeToken(ctx context.Context, id string) (r revocation, err error) {
	if !tokenID().MatchString(id) {
		return r, fail(Invalid, `a token's id is 16 hex digits, as "cloister keys token ls" shows it`)
	}
	_, err = b.change(ctx, "revoke_token", func(w writer, e *Entry) error {
		t, ok, err := get[Token](w.reader, keyOf(tokenPrefix, b.caller.tenant, id))
		if err != nil {
			return err
		} else if !ok {
			return fail(NotFound, "the tenant %q has no token %s", b.caller.tenant, id)
		}
		e.Token = &t
		r.Ended, err = endTokens(w, b.caller.tenant, id, *e)
		return err
	})
	return r, err
}

func (b *Broker) tokens(ctx context.Context, _ none) (all []Token, err error) {
	err = b.view(ctx, func(r reader) (err error) {
		all, err = list[Token](r, keyOf(tokenPrefix, b.caller.tenant, ""))
		return err
	})
	return all, err
}
