package keys

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys/internal/store"
	"github.com/cloister/cloister/policies"
)

// An exchange is a guest that wants the secret "salt" of a broker.
type exchange struct {
	*guest
	broker Releaser
	core   *core
	put    func(name string, policy []byte)
}

func embedded(t *testing.T) *exchange {
	b := must(NewBroker())
	return &exchange{broker: b, core: b.core, put: func(name string, text []byte) {
		policy := must(policies.Parse(name, text))
		check(t, b.Put(t.Context(), name, manifest.NewOpening([]byte("value of "+name)), policy, policy.Verifier(nil)))
	}}
}

func served(t *testing.T) *exchange {
	s := serve(t, newHome(t, ""), Options{})
	return &exchange{broker: s.client(t, "", ScopeRelease, ScopeRead), core: s.core, put: func(name string, text []byte) {
		putSecret(t, s.operator, name, "value of "+name, text)
	}}
}

func (x *exchange) want(name string, policy []byte) {
	x.put(name, policy)
	x.job.Manifest.Secrets = append(x.job.Manifest.Secrets, manifest.Secret{Name: name, Broker: x.broker.Key()})
}

// race sends one request many times at once, and requires that one wins.
func race(t *testing.T, r Request, brokers ...Releaser) {
	t.Helper()
	var released, stale atomic.Int32
	var callers sync.WaitGroup
	for i := range 8 {
		callers.Go(func() {
			if _, err := brokers[i%len(brokers)].Release(t.Context(), r); err == nil {
				released.Add(1)
			} else if failed(err, checkNonce) {
				stale.Add(1)
			}
		})
	}
	if callers.Wait(); released.Load() != 1 || stale.Load() != 7 {
		t.Errorf("%d released and %d stale, want 1 and 7", released.Load(), stale.Load())
	}
}

// A brokenStore keeps nothing that is written.
type brokenStore struct{ store.Store }

func (s brokenStore) Update(ctx context.Context, write func(*store.Tx) error) error {
	return s.Store.Update(ctx, func(tx *store.Tx) error { return errors.Join(write(tx), errors.New("disk is full")) })
}

var behaviours = map[string]func(*testing.T, *exchange){
	"releases to the attested key, with a record": func(t *testing.T, x *exchange) {
		x.put("unwanted", anyJob())
		before := stamp(time.Now())
		value, r, err := x.fetch(x.broker)
		check(t, err)
		if value != "value of salt" || r.Manifest != x.digest() || len(r.Secrets) != 1 || r.Secrets[0].Version != 1 ||
			r.Time.Before(before) || !r.Simulated || r.LogIndex == 0 || r.Guest != (manifest.Bytes32{7}) {
			t.Errorf("got %q, %+v", value, r)
		}
	},
	"signs its record": func(t *testing.T, x *exchange) {
		record := must(x.broker.Release(t.Context(), x.request(x.broker))).Record
		record.Payload = bytes.Replace(record.Payload, []byte(`"simulated":true`), []byte(`"simulated":false`), 1)
		wantText(t, only(record.Open(x.broker.Key())), "not signed by the broker")
	},
	"spends a nonce once": func(t *testing.T, x *exchange) { race(t, x.request(x.broker), x.broker) },
	"spends a nonce on a refusal": func(t *testing.T, x *exchange) {
		r := x.request(x.broker)
		bad := r
		bad.Evidence = []byte("junk")
		wantError(t, only(x.broker.Release(t.Context(), bad)), Refused, "unreadable")
		wantError(t, only(x.broker.Release(t.Context(), r)), Refused, "nonce")
	},
	"forgets expired nonces, and still refuses them if the clock goes back": func(t *testing.T, x *exchange) {
		r := x.request(x.broker)
		must(x.broker.Release(t.Context(), r))
		x.core.now = func() time.Time { return time.Now().Add(nonceLife + time.Second) }
		wantValue(t, x.broker, "salt", "value of salt")
		check(t, x.core.view(t.Context(), func(r reader) error {
			if spent := must(r.Scan(noncePrefix, "", 9)); len(spent) != 1 {
				t.Errorf("%d nonces are kept, want 1", len(spent))
			}
			return nil
		}))
		x.core.now = time.Now
		wantError(t, only(x.broker.Release(t.Context(), r)), Refused, "nonce")
	},
	"works again once a clock that was ahead is put right": func(t *testing.T, x *exchange) {
		at := func(ahead time.Duration) { x.core.now = func() time.Time { return time.Now().Add(ahead) } }
		const year = 365 * 24 * time.Hour
		spent := []Request{x.request(x.broker)}
		must(x.broker.Release(t.Context(), spent[0]))
		at(year)
		spent = append(spent, x.request(x.broker))
		must(x.broker.Release(t.Context(), spent[1]))
		early := x.request(x.broker)
		at(0)
		wantError(t, only(x.broker.Release(t.Context(), early)), Refused, "nonce")
		at(2 * year)
		wantValue(t, x.broker, "salt", "value of salt")

		for i, r := range spent {
			at(time.Duration(i) * year)
			wantValue(t, x.broker, "salt", "value of salt")
			wantError(t, only(x.broker.Release(t.Context(), r)), Refused, "nonce")
		}
	},
	"names a secret that it lacks": func(t *testing.T, x *exchange) {
		x.job.Manifest.Secrets[0].Name = "slat"
		wantError(t, only(Disclose(t.Context(), x.broker, x.job)), NotFound, `"slat": the broker has no such`)
		wantError(t, fetchError(x.broker, "slat"), NotFound, `"slat": the broker has no such`)
	},
	"signs nothing for a manifest that wants nothing": func(t *testing.T, x *exchange) {
		x.job.Manifest.Secrets[0].Broker = manifest.Bytes32{1}
		wantError(t, only(x.broker.Release(t.Context(), x.request(x.broker))), Invalid, "wants no secret")
	},
	"releases nothing that it cannot log": func(t *testing.T, x *exchange) {
		x.core.store = brokenStore{x.core.store}
		if release, err := x.broker.Release(t.Context(), x.request(x.broker)); release != nil || err == nil {
			t.Errorf("got %v, %v", release, err)
		}
	},
	"holds a cap against a crowd": func(t *testing.T, x *exchange) {
		x.want("scarce", policyText(goodMeasurement, "manifest: any\nrelease: {delivery: file, max: 3}"))
		var released, capped atomic.Int32
		var callers sync.WaitGroup
		for range 10 {
			callers.Go(func() {
				if _, _, err := x.fetch(x.broker); err == nil {
					released.Add(1)
				} else if failed(err, checkReleases) {
					capped.Add(1)
				}
			})
		}
		callers.Wait()
		check(t, x.core.view(t.Context(), func(r reader) error {
			salt := must(need[Secret](r, secretPrefix+"default/salt"))
			if released.Load() != 3 || capped.Load() != 7 || salt.Versions[0].Releases != 3 {
				t.Errorf("%d released and %d capped, and salt is %+v", released.Load(), capped.Load(), salt)
			}
			return nil
		}))
	},
	"is shown only what its policies need": func(t *testing.T, x *exchange) {
		m, d, digest := x.job.Manifest, x.job.Disclosure, "sha256:"+strings.Repeat("ab", 32)
		m.Env = []manifest.Variable{{Name: "FREE", Value: d.Commit("private")}, {Name: "MODE", Value: d.Commit("strict")}}
		m.Inputs = []manifest.Input{{Name: d.Commit("a.py"), Content: d.Commit(digest)}, {Name: d.Commit("scans"), Content: d.Commit("tree-sha256:00")}}
		const open = "image: any, command: any, limits: any, secrets: any"
		for i, c := range []struct{ terms, shown string }{
			{"any", ""},
			{"{" + open + ", env: any, inputs: any}", ""},
			{"{" + open + ", env: {FREE: any, MODE: strict}, inputs: [{code: a.py, digest: '" + digest + "'}, {data: scans, folder: true}]}", "a.py scans " + digest + " strict"},
			{"{" + open + `, env: any, inputs: any, rules: {says: x, cel: "'a.py' in manifest.input_names && 'MODE' in manifest.env_names"}}`, "a.py scans"},
			{"{" + open + `, env: any, inputs: any, rules: {says: x, cel: "manifest.env.MODE == 'strict'"}}`, "private strict"},
			{"{" + open + `, env: any, inputs: any, rules: {says: x, cel: "size(.manifest.inputs) == 2"}}`, "a.py scans " + digest + " tree-sha256:00"},
		} {
			m.Secrets = nil
			x.want(fmt.Sprint("s", i), policyText(goodMeasurement, "manifest: "+c.terms))
			r := x.request(x.broker)
			r.Job = must(Disclose(t.Context(), x.broker, x.job))
			var shown []string
			for _, opening := range r.Job.Disclosure {
				shown = append(shown, string(opening.Value))
			}
			slices.Sort(shown)
			if _, err := x.broker.Release(t.Context(), r); err != nil || strings.Join(shown, " ") != c.shown {
				t.Errorf("%s: showed %q, want %q: %v", c.terms, shown, c.shown, err)
			}
		}
	},
}

var refusals = map[string]struct {
	check string
	spoil func(*exchange) Request
}{
	"a nonce that it never issued": {checkNonce, func(x *exchange) Request {
		c := must(x.broker.Challenge(context.Background()))
		c.Nonce[3]++ // a later expiry
		return x.answer(c)
	}},
	"an expired nonce": {checkNonce, func(x *exchange) Request {
		r := x.request(x.broker)
		x.core.now = func() time.Time { return time.Now().Add(nonceLife) }
		return r
	}},
	"old evidence under a new nonce": {"report_data", func(x *exchange) Request {
		r := x.request(x.broker)
		r.Nonce = must(x.broker.Challenge(context.Background())).Nonce
		return r
	}},
	"the owner's key for the guest's": {"report_data", func(x *exchange) Request {
		r := x.request(x.broker)
		r.Guest.Encryption = must(wire.NewEncryptionKey()).PublicKey().Bytes()
		return r
	}},
	"another manifest": {"manifest", func(x *exchange) Request {
		r := x.request(x.broker)
		x.job.Manifest.Command = []string{"sh"}
		return r
	}},
	"a debug guest": {"debug", func(x *exchange) Request {
		x.Debug = true
		return x.request(x.broker)
	}},
	"one secret of two": {"measurement", func(x *exchange) Request {
		x.want("stricter", policyText(bytes.Repeat([]byte{2}, 48), "manifest: any"))
		return x.request(x.broker)
	}},
	"a looser confinement": {"manifest_egress", func(x *exchange) Request {
		x.want("stricter", policyText(goodMeasurement, "manifest: {image: any, command: any, limits: any, secrets: any}"))
		x.job.Manifest.Egress = []manifest.Egress{{Host: "example.com", Port: 443}}
		return x.request(x.broker)
	}},
	"another installation's simulator": {"chain", func(x *exchange) Request {
		x.want("stricter", []byte("version: 1\nplatforms: {sim-snp: {measurements: any, products: any}}\nmanifest: any\nrelease: {allow: any_code}"))
		return x.request(x.broker)
	}},
}

// TestBroker holds an embedded broker and a server to the same behaviour.
func TestBroker(t *testing.T) {
	for form, start := range map[string]func(*testing.T) *exchange{"embedded": embedded, "served": served} {
		run := func(name string, test func(*testing.T, *exchange)) {
			t.Run(form+"/"+name, func(t *testing.T) {
				t.Parallel()
				x := start(t)
				x.guest = newGuest(x.broker.Key())
				x.want("salt", anyJob())
				test(t, x)
			})
		}
		for name, test := range behaviours {
			run(name, test)
		}
		for name, c := range refusals {
			run("refuses "+name, func(t *testing.T, x *exchange) {
				if release, err := x.broker.Release(t.Context(), c.spoil(x)); release != nil || !failed(err, c.check) {
					t.Errorf("got %v, want check %q to fail", err, c.check)
				}
			})
		}
	}
}

func TestAPolicyFixesTheDelivery(t *testing.T) {
	t.Parallel()
	remote, local := served(t), embedded(t)
	for _, x := range []*exchange{remote, local} {
		x.put("file", anyJob())
		x.put("header", policyText(goodMeasurement, "manifest: any\nrelease: {delivery: 'header:API.example'}"))
	}
	for _, c := range []struct {
		secret, host string
		roots        [][]byte
		allowed      bool
	}{
		{"file", "", nil, true},
		{"file", "api.example", nil, false},
		{"header", "api.example", nil, true},
		{"header", "", nil, false},
		{"header", "evil.example", nil, false},
		{"header", "api.example", [][]byte{{1}}, false},
	} {
		for _, x := range []*exchange{remote, local} {
			g, want := newGuest(x.broker.Key(), c.secret), wire.AsFile
			if m := g.job.Manifest; c.host != "" {
				m.Egress, want = []manifest.Egress{{Host: c.host, Port: 443}}, wire.Delivery("header:"+c.host)
				m.Network = manifest.Network{Roots: c.roots, Credentials: []manifest.Credential{{Secret: c.secret, Host: c.host, Header: "authorization"}}}
			}
			challenge := must(x.broker.Challenge(t.Context()))
			release, err := x.broker.Release(t.Context(), g.answer(challenge))
			// The owner of a local secret chooses.
			if !c.allowed && x == remote {
				if !failed(err, "release_delivery") {
					t.Errorf("%+v: got %v", c, err)
				}
			} else if err != nil || must(release.Open(g.digest(), challenge, g.key))[0].Delivery != want {
				t.Errorf("%+v: not delivered as %s: %v", c, want, err)
			}
		}
	}
}
