package keys

import (
	"cmp"
	"context"
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"
	"unicode"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
)

const (
	defaultLifetime = 10 * 60
	maxLifetime     = 12 * 60 * 60
	maxClaimBytes   = 1024
	scalarSize      = 32
	simulatedSuffix = "/simulated"
)

// IdentityTerms say what the tokens of a workload identity claim.
type IdentityTerms struct {
	Audience string `json:"audience"`
	// Issuer, if empty, becomes "cloister:BROKER/TENANT/NAME".
	Issuer string `json:"issuer"`
	// Seconds is how long a token lasts. Zero becomes 600.
	Seconds int64 `json:"seconds"`
}

func (b *Broker) completeTerms(name string, t IdentityTerms) (IdentityTerms, error) {
	t.Issuer = cmp.Or(t.Issuer, fmt.Sprintf("cloister:%s/%s/%s", b.Key(), b.caller.tenant, name))
	t.Seconds = cmp.Or(t.Seconds, defaultLifetime)
	switch text := t.Audience + t.Issuer; {
	case t.Audience == "":
		return t, fail(Invalid, "an identity needs an audience: the service that is to accept its tokens")
	case len(text) > maxClaimBytes || strings.ContainsFunc(text, func(r rune) bool { return unicode.IsSpace(r) || !unicode.IsGraphic(r) }):
		return t, fail(Invalid, "an audience and an issuer have no spaces, and up to %d bytes together", maxClaimBytes)
	case t.Seconds < 1 || t.Seconds > maxLifetime:
		return t, fail(Invalid, "a token's lifetime is from 1s to 12h")
	}
	return t, nil
}

// newSigningKeys returns two P-256 scalars: one for guests that hardware protects, and
// one for the rest. So a service that reads no claim still cannot mistake them.
func newSigningKeys() ([]byte, error) {
	var value []byte
	for range 2 {
		key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
		if err != nil {
			return nil, err
		}
		scalar, err := key.Bytes()
		if err != nil {
			return nil, err
		}
		value = append(value, scalar...)
	}
	return value, nil
}

// signingKey's ID is its thumbprint, by RFC 7638.
func signingKey(value []byte, simulated bool) (*jose.JSONWebKey, error) {
	if len(value) != 2*scalarSize {
		return nil, errors.New("a stored identity is malformed")
	} else if simulated {
		value = value[scalarSize:]
	}
	raw, err := ecdsa.ParseRawPrivateKey(elliptic.P256(), value[:scalarSize])
	if err != nil {
		return nil, err
	}
	key := &jose.JSONWebKey{Key: raw, Algorithm: string(jose.ES256), Use: "sig"}
	id, err := key.Thumbprint(crypto.SHA256)
	key.KeyID = base64.RawURLEncoding.EncodeToString(id)
	return key, err
}

// tokenClaims holds nothing that the job's owner says and no check has proved.
type tokenClaims struct {
	Issuer   string           `json:"iss"`
	Subject  string           `json:"sub"`
	Audience string           `json:"aud"`
	Issued   int64            `json:"iat"`
	Expires  int64            `json:"exp"`
	ID       manifest.Bytes32 `json:"jti"`

	Tenant      string           `json:"tenant"`
	Platform    attest.Platform  `json:"platform"`
	Simulated   bool             `json:"simulated"`
	Measurement attest.Hex       `json:"measurement"`
	RTMRs       []attest.Hex     `json:"rtmrs,omitempty"`
	Manifest    manifest.Bytes32 `json:"manifest"`
	Image       manifest.Bytes32 `json:"image"`
	Policy      string           `json:"policy"`
}

// mint signs a token for the guest that the policy of h has accepted.
func (b *Broker) mint(h held, guest *attest.Result, r Request, digest manifest.Bytes32) ([]byte, error) {
	now := b.now().Unix()
	claims := tokenClaims{
		Issuer: h.identity.Issuer, Subject: b.caller.tenant + "/" + h.Name, Audience: h.identity.Audience,
		Issued: now, Expires: now + h.identity.Seconds, ID: r.Nonce,
		Tenant: b.caller.tenant, Platform: guest.Platform, Simulated: guest.Simulated || !guest.Platform.Confidential(),
		Measurement: guest.Claims.Measurement, RTMRs: guest.Claims.RTMRs, Manifest: digest, Image: r.Job.Manifest.Image.RootHash, Policy: h.Policy,
	}
	if claims.Simulated {
		claims.Issuer += simulatedSuffix
	}
	key, err := signingKey(h.value.Value, claims.Simulated)
	if err != nil {
		return nil, err
	}
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: jose.ES256, Key: key}, new(jose.SignerOptions).WithType("JWT"))
	if err != nil {
		return nil, err
	}
	token, err := jwt.Signed(signer).Claims(claims).Serialize()
	return []byte(token), err
}

type jwksRequest struct {
	Name      string `json:"name"`
	Simulated bool   `json:"simulated,omitempty"`
}

// jwks has the key of every kept version, so that a rotation ends no token early.
func (b *Broker) jwks(ctx context.Context, request jwksRequest) (set jose.JSONWebKeySet, err error) {
	err = b.view(ctx, func(r reader) error {
		set.Keys = nil
		s, err := b.secret(r, request.Name)
		if err != nil {
			return err
		} else if s.Kind != Identity {
			return fail(Invalid, "secret %q is not an identity", s.Name)
		} else if err := b.refuseRetired(r, s.Name, s.Versions[0].Number); err != nil {
			return err
		}
		for _, v := range s.Versions {
			value, err := need[manifest.Opening](r, b.valueKey(s.Name, v.Number))
			if err != nil {
				return err
			}
			key, err := signingKey(value.Value, request.Simulated)
			if err != nil {
				return err
			}
			set.Keys = append(set.Keys, key.Public())
		}
		return nil
	})
	return set, err
}

// serveJWKS needs no token. It answers alike for all that is not an identity, so
// that a stranger learns of no other tenant or secret.
func (s *Server) serveJWKS(simulated bool) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if !s.strangers.Allow() {
			http.Error(w, "too many requests", http.StatusTooManyRequests)
			return
		}
		ctx, cancel := context.WithTimeout(r.Context(), 5*time.Second)
		defer cancel()
		tenant := r.PathValue("tenant")
		var set jose.JSONWebKeySet
		b, err := &Broker{s.core, caller{tenant: tenant}}, checkTenantName(tenant)
		if err == nil {
			err = b.guard(ctx) // an old store may have keys that were removed
		}
		if err == nil {
			set, err = b.jwks(ctx, jwksRequest{r.PathValue("name"), simulated})
		}
		if _, told := errors.AsType[*Error](err); told && !errors.Is(err, errHeld) {
			http.NotFound(w, r)
		} else if err != nil {
			http.Error(w, "the store cannot be read", http.StatusServiceUnavailable)
		} else {
			w.Header().Set("Content-Type", "application/jwk-set+json")
			w.Header().Set("Cache-Control", "max-age=60")
			_ = json.NewEncoder(w).Encode(set)
		}
	}
}
