package keys

import (
	"bytes"
	"crypto/hpke"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/attest/sim"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/policies"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// An exchange is an honest guest asking a broker for the secret "salt".
type exchange struct {
	broker    *Broker
	authority *sim.Authority
	guest     sim.Guest
	key       hpke.PrivateKey
	manifest  *manifest.Manifest
}

func newExchange(t *testing.T, simDir string) *exchange {
	x := &exchange{broker: NewBroker()}
	var err error
	x.authority, err = sim.Open(simDir)
	check(t, err)
	x.key, err = wire.NewEncryptionKey()
	check(t, err)
	x.guest = sim.Guest{Platform: attest.SimSNP, Measurement: bytes.Repeat([]byte{1}, 48)}
	x.manifest = &manifest.Manifest{
		Version: manifest.Version, Image: manifest.Image{RootHash: manifest.Bytes32{1}, Blocks: 1},
		Limits: manifest.Limits{CPUs: 1, Memory: 1, Disk: 1, PIDs: 1}, Owner: manifest.Bytes32{1}, Nonce: manifest.Bytes32{1},
		Secrets: []manifest.Secret{{Name: "salt", Broker: x.broker.Key()}},
	}
	x.put(t, simDir, "salt", x.guest.Measurement)
	return x
}

func (x *exchange) put(t *testing.T, simDir, name string, measurement []byte) {
	policy, err := policies.Pin(attest.SimSNP, measure.Measurement{Digest: measurement})
	check(t, err)
	roots, err := sim.Roots(simDir)
	check(t, err)
	x.broker.Put(name, manifest.NewOpening([]byte("value of "+name)), policy, roots)
}

func (x *exchange) request(t *testing.T) Request {
	encoded, err := x.manifest.Encode()
	check(t, err)
	digest := manifest.Digest(encoded)
	x.guest.HostData = digest[:]
	challenge, keys := x.broker.Challenge(), wire.Keys{Encryption: x.key.PublicKey().Bytes()}
	evidence, err := x.authority.Attest(x.guest, keys.BindRelease(challenge))
	check(t, err)
	return Request{Nonce: challenge.Nonce, Guest: keys, Evidence: evidence, Job: policies.Job{Manifest: x.manifest}}
}

func TestBroker(t *testing.T) {
	simDir := t.TempDir()

	t.Run("releases to the attested key", func(t *testing.T) {
		x := newExchange(t, simDir)
		x.put(t, simDir, "unwanted", x.guest.Measurement)
		r := x.request(t)
		release, err := x.broker.Release(t.Context(), r)
		check(t, err)
		grants, err := release.Open(manifest.Bytes32(x.guest.HostData), wire.Challenge{Broker: x.broker.Key(), Nonce: r.Nonce}, x.key)
		if err != nil || len(grants) != 1 || string(grants[0].Secret.Value) != "value of salt" {
			t.Errorf("got %v, %v", grants, err)
		}
	})

	t.Run("spends a nonce once", func(t *testing.T) {
		x := newExchange(t, simDir)
		r := x.request(t)
		var released, stale atomic.Int32
		var callers sync.WaitGroup
		for range 8 {
			callers.Go(func() {
				if _, err := x.broker.Release(t.Context(), r); err == nil {
					released.Add(1)
				} else if errors.Is(err, ErrStaleNonce) {
					stale.Add(1)
				}
			})
		}
		if callers.Wait(); released.Load() != 1 || stale.Load() != 7 {
			t.Errorf("%d released and %d stale, want 1 and 7", released.Load(), stale.Load())
		}
	})

	t.Run("lets a nonce expire", func(t *testing.T) {
		x := newExchange(t, simDir)
		r := x.request(t)
		x.broker.now = func() time.Time { return time.Now().Add(nonceLife) }
		if _, err := x.broker.Release(t.Context(), r); !errors.Is(err, ErrStaleNonce) {
			t.Errorf("got %v", err)
		}
	})

	t.Run("names a secret that it lacks", func(t *testing.T) {
		x := newExchange(t, simDir)
		x.manifest.Secrets[0].Name = "slat"
		if _, err := x.broker.Release(t.Context(), x.request(t)); err == nil || !strings.Contains(err.Error(), `"slat": the broker has no such`) {
			t.Errorf("got %v", err)
		}
	})

	for name, c := range map[string]struct {
		check string
		spoil func(*testing.T, *exchange) Request
	}{
		"old evidence under a new nonce": {"report_data", func(t *testing.T, x *exchange) Request {
			r := x.request(t)
			r.Nonce = x.broker.Challenge().Nonce
			return r
		}},
		"the owner's key for the guest's": {"report_data", func(t *testing.T, x *exchange) Request {
			r := x.request(t)
			own, err := wire.NewEncryptionKey()
			check(t, err)
			r.Guest.Encryption = own.PublicKey().Bytes()
			return r
		}},
		"another manifest": {"manifest", func(t *testing.T, x *exchange) Request {
			r := x.request(t)
			x.manifest.Command = []string{"sh"}
			return r
		}},
		"a debug guest": {"debug", func(t *testing.T, x *exchange) Request {
			x.guest.Debug = true
			return x.request(t)
		}},
		"one secret of two": {"measurement", func(t *testing.T, x *exchange) Request {
			x.put(t, simDir, "stricter", bytes.Repeat([]byte{2}, 48))
			x.manifest.Secrets = append(x.manifest.Secrets, manifest.Secret{Name: "stricter", Broker: x.broker.Key()})
			return x.request(t)
		}},
	} {
		t.Run("refuses "+name, func(t *testing.T) {
			x := newExchange(t, simDir)
			release, err := x.broker.Release(t.Context(), c.spoil(t, x))
			refusal, ok := errors.AsType[*policies.Refusal](err)
			if release != nil || !ok || !slices.ContainsFunc(refusal.Checks, func(f attest.Check) bool { return f.Name == c.check }) {
				t.Errorf("got %v, want check %q to fail", err, c.check)
			}
		})
	}
}
