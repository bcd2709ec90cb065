package keys

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/keys/internal/store"
)

func TestVersions(t *testing.T) {
	ctx, s := t.Context(), serve(t, newHome(t, ""), Options{})
	c := s.client(t, "", ScopeAdmin)
	putSecret(t, c, "salt", "one", policyText(goodMeasurement, "manifest: any\nrelease: {max: 1}"))
	wantError(t, only(c.Put(ctx, "salt", []byte("x"), anyJob())), Conflict, "exists")
	wantValue(t, c, "salt", "one")
	must(c.Rotate(ctx, "salt", []byte("two")))
	wantValue(t, c, "salt", "two")

	must(c.Revert(ctx, "salt", 1))
	wantError(t, fetchError(c, "salt"), Refused, "as often as its policy allows")
	check(t, c.SetPolicy(ctx, "salt", anyJob()))
	wantValue(t, c, "salt", "one")

	wantError(t, c.RemoveVersion(ctx, "salt", 1), Conflict, "rotate first")
	wantError(t, c.RemoveVersion(ctx, "salt", 0), Invalid, "start at 1")
	check(t, c.RemoveVersion(ctx, "salt", 2))
	wantError(t, only(c.Revert(ctx, "salt", 2)), NotFound, "no version 2")

	check(t, c.Remove(ctx, "salt"))
	wantError(t, fetchError(c, "salt"), NotFound, "no such secret")
	check(t, s.core.view(ctx, func(r reader) error {
		if left := must(r.Scan(valuePrefix, "", 9)); len(left) > 0 {
			t.Errorf("%s is left", left[0].Key)
		}
		return nil
	}))
	if again := must(c.Put(ctx, "salt", []byte("three"), anyJob())); again.Version != 3 {
		t.Errorf("a number was used twice: %+v", again)
	}
}

func TestBadInput(t *testing.T) {
	ctx, c, one := t.Context(), serve(t, newHome(t, ""), Options{}).client(t, "", ScopeAdmin), []byte("1")
	wantError(t, only(c.Put(ctx, "../other/s", one, anyJob())), Invalid, "needs a name")
	wantError(t, only(c.Put(ctx, "s", nil, anyJob())), Invalid, "empty")
	wantError(t, only(c.Put(ctx, "s", make([]byte, MaxValueBytes+1), anyJob())), TooLarge, "larger than 1M")
	wantError(t, only(c.Put(ctx, "s", one, nil)), Invalid, "the policy")
	wantError(t, only(c.Put(ctx, "s", one, policyText(goodMeasurement, "manifest: any\nrelease: {delivery: header}"))), Invalid, `got "header"`)
	wantError(t, only(c.Put(ctx, "s", one, policyText(goodMeasurement, "manifest: any\nrelease: {max: 0}"))), Invalid, "1 or more")
	wantError(t, only(c.Put(ctx, "s", one, policyText(goodMeasurement, "manifest: any\nrelease: {max: }"))), Invalid, "release.max")
	post := func(name, body string) error { return c.link.(*remote).post(ctx, "", name, []byte(body), io.Discard) }
	wantError(t, post("put", `{"name":"s","only_on":"monday"}`), Invalid, "unknown field")
	wantError(t, post("release", `{"manifest":"e30="}`), Invalid, "manifest has version 0")
	wantError(t, post("seize", `{}`), Invalid, "no such operation")

	var names []string
	for i := range 5 {
		names = append(names, fmt.Sprint("large", i))
		putSecret(t, c, names[i], strings.Repeat("x", MaxValueBytes), anyJob())
	}
	wantError(t, only(Disclose(ctx, c, newGuest(c.Key(), names...).job)), TooLarge, "past 4M")
}

func TestTenantsCannotSeeEachOther(t *testing.T) {
	ctx, s := t.Context(), serve(t, newHome(t, ""), Options{})
	check(t, s.operator.CreateTenant(ctx, "a"))
	check(t, s.operator.CreateTenant(ctx, "a-b"))
	a, b := s.client(t, "a", ScopeAdmin), s.client(t, "a-b", ScopeAdmin)
	putSecret(t, a, "salt", "of a", anyJob())
	putSecret(t, b, "salt", "of b", anyJob())
	putSecret(t, b, "theirs", "of b", anyJob())

	wantValue(t, a, "salt", "of a")
	wantValue(t, b, "salt", "of b")
	wantError(t, fetchError(a, "theirs"), NotFound, "no such secret")
	wantError(t, only(a.Release(ctx, newGuest(a.Key(), "salt").request(b))), Refused, "nonce")
	wantError(t, a.RevokeToken(ctx, must(b.Tokens(ctx))[0].ID), NotFound, "no token")
	wantError(t, fetchError(in(s.operator, "a"), "salt"), Forbidden, "releases nothing")
	for _, other := range []string{"a-b", "absent", OperatorTenant} {
		wantError(t, fetchError(in(a, other), "salt"), Forbidden, `for the tenant "a" alone`)
	}
	lines, _ := readLog(t, a)
	if len(must(a.Secrets(ctx))) != 1 || len(must(a.Tokens(ctx))) != 1 || strings.Contains(strings.Join(lines, ""), `"a-b"`) {
		t.Errorf("a sees more than its own:\n%s", lines)
	}

	check(t, s.operator.RemoveTenant(ctx, "a"))
	wantError(t, fetchError(a, "salt"), Unauthenticated, "revoked")
	wantError(t, s.operator.CreateTenant(ctx, "a"), Conflict, "once had")
	wantError(t, only(in(s.operator, "a").Put(ctx, "s", []byte("1"), anyJob())), NotFound, "was removed")
	wantError(t, only(in(s.operator, "c").Secrets(ctx)), NotFound, `no tenant "c"`)
	wantValue(t, b, "salt", "of b")
	if e := lastEntry(t, in(s.operator, "a")); e.Action != "remove_tenant" || len(must(in(s.operator, "a").Secrets(ctx))) > 0 {
		t.Errorf("the log ends in %+v", e)
	}
}

func TestEachOperationNeedsItsScope(t *testing.T) {
	ctx, s := t.Context(), serve(t, newHome(t, ""), Options{})
	const tenants = "needs challenge release record_checkpoint secrets policy put rotate revert remove remove_version set_policy tokens create_token revoke_token checkpoint log" +
		" create_key public_key unseal jwks files"
	for _, c := range []struct {
		tenant  string
		scope   Scope
		allowed string
	}{
		{DefaultTenant, ScopeRelease, "needs challenge release record_checkpoint"},
		{DefaultTenant, ScopeRead, "secrets policy public_key jwks files"},
		{DefaultTenant, ScopeWrite, "put rotate revert remove remove_version"},
		{DefaultTenant, ScopeLog, "checkpoint log"},
		{DefaultTenant, ScopeAdmin, tenants},
		{OperatorTenant, ScopeLog, "checkpoint log"},
		{OperatorTenant, ScopeBackup, "backup"},
	} {
		client := s.client(t, c.tenant, c.scope)
		for name := range operations {
			e, _ := client.link.send(ctx, "", name, []byte("{}"), io.Discard).(*Error) //nolint:errorlint // never wrapped
			denied := e != nil && e.Code == Forbidden
			if denied == strings.Contains(" "+c.allowed+" ", " "+name+" ") {
				t.Errorf("%s of %s: %s gave %v", c.scope, c.tenant, name, e)
			} else if denied {
				if last := lastEntry(t, in(s.operator, c.tenant)); last.Action != name || last.Outcome != "forbidden" {
					t.Errorf("after %s the log ends in %+v", name, last)
				}
			}
		}
	}
	wantError(t, only(in(s.client(t, OperatorTenant, ScopeLog), DefaultTenant).Checkpoint(ctx)), Forbidden, "alone")
}

func TestTokens(t *testing.T) {
	ctx, s := t.Context(), serve(t, newHome(t, ""), Options{})
	create := func(c *Client, t Token) (Token, error) { _, made, err := c.CreateToken(ctx, t); return made, err }
	putSecret(t, s.operator, "dev-salt", "dev", anyJob())
	putSecret(t, s.operator, "prod-salt", "prod", anyJob())

	text := issue(t, s.operator, Token{Scopes: []Scope{ScopeRelease, ScopeRead, ScopeWrite}, Secrets: []string{"dev-*"}})
	dev := connect(t, s.url, text)
	wantValue(t, dev, "dev-salt", "dev")
	for _, name := range []string{"prod-salt", "prod-absent"} {
		wantError(t, fetchError(dev, name), Forbidden, "not for the secret")
		wantError(t, dev.Remove(ctx, name), Forbidden, "not for the secret")
		wantError(t, only(dev.Policy(ctx, name)), Forbidden, "not for the secret")
		wantError(t, only(dev.Put(ctx, name, []byte("1"), anyJob())), Forbidden, "not for the secret")
	}
	if listed := must(dev.Secrets(ctx)); len(listed) != 1 {
		t.Errorf("listed %+v", listed)
	}
	wantError(t, fetchError(connect(t, s.url, text[:len(text)-8]+"00000000"), "dev-salt"), Unauthenticated, "unknown")

	// A request that was authenticated before the revocation.
	who := must(s.core.authenticate(ctx, text))
	check(t, s.operator.RevokeToken(ctx, who.token.ID))
	wantError(t, fetchError(&Broker{s.core, who}, "dev-salt"), Unauthenticated, "revoked")
	wantError(t, only(dev.Secrets(ctx)), Unauthenticated, "revoked")

	wantError(t, only(create(s.operator, Token{})), Invalid, "needs a scope")
	wantError(t, only(create(s.operator, Token{Scopes: []Scope{ScopeBackup}})), Invalid, `no scope "backup"`)
	wantError(t, only(create(s.operator, Token{Scopes: []Scope{ScopeAdmin}, Secrets: []string{"a"}})), Invalid, "cannot be limited")

	end := stamp(time.Now().Add(time.Hour))
	brief := connect(t, s.url, issue(t, s.operator, Token{Scopes: []Scope{ScopeAdmin}, Expires: end}))
	if child := must(create(brief, Token{Scopes: []Scope{ScopeAdmin}})); !child.Expires.Equal(end) {
		t.Errorf("a token outlives its maker: %+v", child)
	}
	s.core.now = func() time.Time { return end }
	wantError(t, only(brief.Secrets(ctx)), Unauthenticated, "expired")
}

func TestARefusalShowsThePolicyOnlyToItsReaders(t *testing.T) {
	s := serve(t, newHome(t, ""), Options{})
	putSecret(t, s.operator, "salt", "1", policyText(goodMeasurement, "manifest: {image: any, command: [project-kestrel], limits: any, secrets: any}"))
	for scope, entitled := range map[Scope]bool{ScopeRead: true, ScopeWrite: false} {
		err := fetchError(s.client(t, "", ScopeRelease, scope), "salt")
		if told := string(must(json.Marshal(err))); !failed(err, "manifest_command") || strings.Contains(told, "kestrel") != entitled {
			t.Errorf("with %s: %s", scope, told)
		}
		if e := lastEntry(t, s.operator); e.Outcome != "refused" || e.Checks[0] != "manifest_command" || e.Secrets[0].Version != 1 {
			t.Errorf("logged %+v", e)
		}
	}
}

// An interruptedStore calls before ahead of its next Update.
type interruptedStore struct {
	store.Store
	before func()
}

func (s *interruptedStore) Update(ctx context.Context, write func(*store.Tx) error) error {
	if before := s.before; before != nil {
		s.before = nil
		before()
	}
	return s.Store.Update(ctx, write)
}

func TestAChangeHoldsForReleasesUnderWay(t *testing.T) {
	ctx, s := t.Context(), serve(t, newHome(t, ""), Options{})
	c, interrupted := s.client(t, "", ScopeAdmin), &interruptedStore{Store: s.core.store}
	putSecret(t, c, "salt", "one", anyJob())
	s.core.store = interrupted
	interrupted.before = func() { must(c.Rotate(ctx, "salt", []byte("two"))) }
	wantValue(t, c, "salt", "two")
	interrupted.before = func() { must(0, c.SetPolicy(ctx, "salt", policyText(bytes.Repeat([]byte{2}, 48), "manifest: any"))) }
	wantError(t, fetchError(c, "salt"), Refused, "measurement")
}

func TestAStopFinishesRequestsUnderWay(t *testing.T) {
	s := serve(t, newHome(t, ""), Options{})
	c, stopped := s.client(t, "", ScopeAdmin), make(chan struct{})
	putSecret(t, c, "salt", "one", anyJob())
	s.core.store = &interruptedStore{s.core.store, func() {
		go func() { s.stop(); close(stopped) }()
		time.Sleep(200 * time.Millisecond)
	}}
	wantValue(t, c, "salt", "one")
	<-stopped
	wantText(t, fetchError(c, "salt"), "reach the broker")
}

func TestTheClientPinsTheBroker(t *testing.T) {
	ours, other := serve(t, newHome(t, ""), Options{}), serve(t, newHome(t, ""), Options{})
	token := issue(t, ours.operator, Token{Scopes: []Scope{ScopeRead}})
	wantText(t, only(connect(t, other.url, token).Secrets(t.Context())), "is not the token's broker")
	wantText(t, only(Connect("http://"+ours.url, token)), "https://HOST:PORT")
	if _, page := httpGet(t, other.monitor+"/metrics"); strings.Contains(page, "operation=") {
		t.Errorf("the other server got a request:\n%s", page)
	}
}

func httpGet(t *testing.T, url string) (int, string) {
	response, err := http.Get(url)
	check(t, err)
	defer func() { check(t, response.Body.Close()) }()
	return response.StatusCode, string(must(io.ReadAll(response.Body)))
}

func TestLimits(t *testing.T) {
	ctx, s := t.Context(), serve(t, newHome(t, ""), Options{Rate: 5})
	greedy, modest := s.client(t, "", ScopeRead), s.client(t, "", ScopeRead)
	var err error
	for i := 0; i < 1000 && err == nil; i++ {
		err = greedy.link.(*remote).post(ctx, "", "secrets", []byte("{}"), io.Discard)
	}
	wantError(t, err, RateLimited, "5 requests a second")
	check(t, modest.link.(*remote).post(ctx, "", "secrets", []byte("{}"), io.Discard))
	check(t, only(greedy.Secrets(ctx))) // which waits

	who := caller{home: "busy"}
	for _, length := range []int64{maxRequest + 1, -1} {
		r := &http.Request{ContentLength: length, Body: io.NopCloser(bytes.NewReader(make([]byte, maxRequest+1)))}
		wantError(t, s.admit(ctx, who, "put", r, new(response)), TooLarge, "larger than 8M")
	}
	s.mu.Lock()
	s.quotas["busy"].inFlight = maxInFlight
	s.mu.Unlock()
	wantError(t, only(s.enter(who)), RateLimited, "under way")
	for i, err := 0, error(nil); err == nil; i++ {
		var leave func()
		if leave, err = s.enter(caller{home: "many", token: Token{ID: fmt.Sprint(i)}}); err == nil && i < 1e5 {
			leave()
		} else {
			wantError(t, err, RateLimited, "the tenant is over")
		}
	}
}

func TestNothingWrittenHoldsASecret(t *testing.T) {
	const canary = "canary-canary-canary"
	home, journal := newHome(t, ""), must(os.Create(filepath.Join(t.TempDir(), "journal")))
	s := serve(t, home, Options{Logger: slog.New(slog.NewJSONHandler(journal, nil))})
	token := issue(t, s.operator, Token{Scopes: []Scope{ScopeAdmin}})
	c := connect(t, s.url, token)
	putSecret(t, c, "salt", canary, anyJob())
	wantValue(t, c, "salt", canary)
	wantError(t, fetchError(c, "slat"), NotFound, "no such")
	check(t, s.operator.Backup(t.Context(), home.path("backup")))
	lines, _ := readLog(t, c)
	_, page := httpGet(t, s.monitor+"/metrics")
	if status, _ := httpGet(t, s.monitor+"/healthz"); status != http.StatusOK ||
		!strings.Contains(page, `cloister_broker_requests_total{operation="release",outcome="ok"} 1`) {
		t.Errorf("health is %d, and the metrics are:\n%s", status, page)
	}
	s.stop()
	check(t, journal.Close())

	written := map[string]string{"log": strings.Join(lines, ""), "metrics": page}
	for _, path := range []string{home.path(boltFile), home.path("backup"), home.path(configFile), journal.Name()} {
		written[path] = string(must(os.ReadFile(path)))
	}
	encoded := strings.Trim(string(must(json.Marshal([]byte(canary)))), `"=`)
	for name, text := range written {
		if text == "" || strings.Contains(text, canary) || strings.Contains(text, encoded) || strings.Contains(text, token[len(token)-64:]) {
			t.Errorf("%s is empty, or holds a secret", name)
		}
	}
}

func TestItsOwnSimulatorIsKnownOnceItExists(t *testing.T) {
	dir := t.TempDir()
	c := serve(t, newHome(t, ""), Options{Simulator: dir}).client(t, "", ScopeAdmin)
	putSecret(t, c, "salt", "one", []byte("version: 1\nplatforms: {sim-snp: {measurements: any, products: any}}\nmanifest: any\nrelease: {allow: any_code}"))
	wantError(t, fetchError(c, "salt"), Refused, "chain")
	check(t, os.WriteFile(filepath.Join(dir, "roots.pem"), must(os.ReadFile(filepath.Join(simDir, "roots.pem"))), 0o600))
	wantValue(t, c, "salt", "one")
}
