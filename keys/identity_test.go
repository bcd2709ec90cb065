package keys

import (
	"io"
	"net/http"
	"testing"
	"time"

	"github.com/lestrrat-go/jwx/v2/jwk"
	"github.com/lestrrat-go/jwx/v2/jwt"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
)

const audience = "https://storage.example"

func (s *site) fetchPage(t *testing.T, path string) (int, string) {
	response, err := http.DefaultClient.Do(must(http.NewRequestWithContext(t.Context(), http.MethodGet, s.monitor+path, nil)))
	check(t, err)
	defer func() { check(t, response.Body.Close()) }()
	return response.StatusCode, string(must(io.ReadAll(response.Body)))
}

// authorise is a storage service that trusts one key set, and reads no claim of ours.
func (s *site) authorise(t *testing.T, set, token string, options ...jwt.ParseOption) (jwt.Token, error) {
	_, text := s.fetchPage(t, "/identity/"+set+"/jwks.json")
	return jwt.ParseString(token, append(options, jwt.WithKeySet(must(jwk.ParseString(text))), jwt.WithAudience(audience))...)
}

func TestAnIdentityAuthorisesOneTenantsSandbox(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), serve(t, newHome(t, ""), Options{})
	g, tokens := newGuest(s.Key(), "storage"), map[string]string{}
	for _, tenant := range []string{"clinic", "rival"} {
		check(t, s.operator.CreateTenant(ctx, tenant))
		// The rival copies all that it can.
		must(in(s.operator, tenant).CreateIdentity(ctx, "storage", IdentityTerms{Audience: audience, Issuer: "https://clinic.example"}, anyJob()))
		var err error
		tokens[tenant], _, err = g.fetch(s.client(t, tenant, ScopeRelease))
		check(t, err)
	}
	const set = "clinic/storage/simulated"
	token, err := s.authorise(t, set, tokens["clinic"])
	check(t, err)
	claims := token.PrivateClaims()
	if claims["tenant"] != "clinic" || claims["manifest"] != g.digest().String() || claims["measurement"] != attest.Hex(goodMeasurement).String() ||
		claims["simulated"] != true || token.Issuer() != "https://clinic.example/simulated" || token.Subject() != "clinic/storage" {
		t.Errorf("the token from %s claims %v", token.Issuer(), claims)
	}
	wantText(t, only(s.authorise(t, set, tokens["rival"])), "failed to find key")
	wantText(t, only(s.authorise(t, "clinic/storage", tokens["clinic"])), "failed to find key")
	later := jwt.WithClock(jwt.ClockFunc(func() time.Time { return time.Now().Add(601 * time.Second) }))
	wantText(t, only(s.authorise(t, set, tokens["clinic"], later)), `"exp" not satisfied`)

	clinic := in(s.operator, "clinic")
	g.Measurement = make([]byte, 48)
	if _, _, err := g.fetch(s.client(t, "clinic", ScopeRelease)); !failed(err, "measurement") {
		t.Errorf("another guest got a token: %v", err)
	}
	must(clinic.Rotate(ctx, "storage", nil))
	check(t, only(s.authorise(t, set, tokens["clinic"])))
	check(t, clinic.RemoveVersion(ctx, "storage", 1))
	wantText(t, only(s.authorise(t, set, tokens["clinic"])), "failed to find key")
}

// No hardware is at hand, so this starts from what the verifier would return.
func TestOnlyHardwareGetsTheRealKey(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), serve(t, newHome(t, ""), Options{})
	must(s.operator.CreateIdentity(ctx, "storage", IdentityTerms{Audience: audience}, anyJob()))
	b, job := &Broker{s.core, caller{tenant: DefaultTenant}}, newGuest(s.Key(), "storage").job
	h := must(b.hold(ctx, job, new(Entry)))[0]
	for platform, protected := range map[attest.Platform]bool{attest.SNP: true, attest.TDX: true, attest.TPM: false, attest.SimSNP: false, attest.SimTDX: false} {
		token := string(must(b.mint(h, &attest.Result{Platform: platform, Simulated: platform.Simulated()}, Request{Job: job}, manifest.Bytes32{1})))
		_, asReal := s.authorise(t, "default/storage", token)
		_, asSimulated := s.authorise(t, "default/storage/simulated", token)
		if (asReal == nil) != protected || (asSimulated == nil) == protected {
			t.Errorf("%s: as real %v, as simulated %v", platform, asReal, asSimulated)
		}
	}
}

func TestStrangersSeeOnlyPublicKeys(t *testing.T) {
	t.Parallel()
	ctx, s := t.Context(), serve(t, newHome(t, ""), Options{})
	terms := IdentityTerms{Audience: audience}
	wantError(t, only(s.client(t, "", ScopeWrite).CreateIdentity(ctx, "storage", terms, anyJob())), Forbidden, "admin")
	wantError(t, only(s.operator.CreateIdentity(ctx, "storage", IdentityTerms{}, nil)), Invalid, "audience")
	wantError(t, only(s.operator.CreateIdentity(ctx, "storage", IdentityTerms{Audience: audience, Seconds: maxLifetime + 1}, nil)), Invalid, "lifetime")
	must(s.operator.CreateIdentity(ctx, "storage", terms, nil))
	wantError(t, only(s.operator.Rotate(ctx, "storage", make([]byte, 2*scalarSize))), Invalid, "takes no value")
	putSecret(t, s.operator, "salt", string(random(2*scalarSize)), anyJob())

	_, text := s.fetchPage(t, "/identity/default/storage/jwks.json")
	if key, _ := must(jwk.ParseString(text)).Key(0); must(jwk.IsPrivateKey(key)) {
		t.Error("the key set has a private key")
	}
	_, absent := s.fetchPage(t, "/nothing")
	for _, path := range []string{"default/salt", "default/other", "nobody/storage", "default%2Fstorage/1"} {
		if status, text := s.fetchPage(t, "/identity/"+path+"/jwks.json"); status != http.StatusNotFound || text != absent {
			t.Errorf("%s: %d %s", path, status, text)
		}
	}
}
