package test

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/sim"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/policies"
)

func TestVerifyCannotJudgeInAnOutage(t *testing.T) {
	busy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Retry-After", "600")
		w.WriteHeader(http.StatusTooManyRequests)
	}))
	defer busy.Close()
	for _, c := range loadCaptures(t, "*") {
		if c.Platform == attest.TPM || c.baselineStatus() == 1 || !c.Complete || c.has("vlek.der") {
			continue
		}
		home, policy := t.TempDir(), filepath.Join(t.TempDir(), "policy.yaml")
		text, _, status := review(t, home, append([]string{"policy", "init", "--evidence", c.path("evidence.bin")}, c.flags()...)...)
		args := []string{"verify", c.path("evidence.bin"), "--at", c.At, "--kds-url", busy.URL, "--pcs-url", busy.URL}
		if status == 0 {
			check(t, os.WriteFile(policy, []byte(strings.Replace(text, "# allow:", "allow:", 1)), 0o600))
			args = append(args, "--policy", policy)
		}
		// Some evidence brings all that it needs.
		if stdout, stderr, status := review(t, home, args...); status != 0 && (status != 2 || !strings.Contains(stdout, "rate limited")) {
			t.Errorf("%s: exit status %d\n%s%s", c.dir, status, stdout, stderr)
		}
	}
}

// A bareReports broker gets reports from a host that has no certificates for them.
type bareReports struct{ keys.Releaser }

func (b bareReports) Release(ctx context.Context, r keys.Request) (*wire.Release, error) {
	r.Evidence = r.Evidence[:1184]
	return b.Releaser.Release(ctx, r)
}

func TestABrokerVerifiesWithTheOwnersCollateral(t *testing.T) {
	needVM(t)
	t.Parallel()
	client := newClient(t)
	broker, err := keys.NewBroker()
	check(t, err)
	policy, err := policies.Parse("p", []byte("version: 1\nmanifest: any\nplatforms: {sim-snp: {products: any, measurements: any}}"))
	check(t, err)
	roots, err := sim.Roots(client.Dirs.Simulator())
	check(t, err)
	check(t, broker.Put(t.Context(), "salt", manifest.NewOpening([]byte("secret")), policy, policy.Verifier(roots)))
	var out strings.Builder
	_, err = client.Run(t.Context(), launcher.Job{
		Platform: attest.SimSNP, Command: []string{"cat", "/run/secrets/salt"}, Stdout: &out,
		Secrets: []launcher.Secret{{Name: "salt", Broker: bareReports{broker}}},
	})
	if err != nil || out.String() != "secret" {
		t.Errorf("got %q, %v", &out, err)
	}
}

// The service says nothing until verify has ended.
func TestVerifyEndsAndTheCacheIsRefreshedBehindIt(t *testing.T) {
	c, home := loadCaptures(t, "tdx-v4-uptodate")[0], t.TempDir()
	var requests atomic.Int32
	mirror, err := url.Parse(c.mirror(t, &requests))
	check(t, err)
	verify := func(pcs string) {
		reviewJSON(t, home, 0, "verify", c.path("evidence.bin"), "--at", c.At, "--pcs-url", pcs)
	}
	// entries gives the time of each, after it has moved that.
	entries := func(move time.Duration) (fetched []time.Time) {
		paths, err := filepath.Glob(filepath.Join(home, "cache", "collateral", "*.json"))
		check(t, err)
		for _, path := range paths {
			var e struct {
				Version int
				Fetched time.Time
				Files   [][]byte
			}
			data, err := os.ReadFile(path)
			check(t, err)
			check(t, json.Unmarshal(data, &e))
			if e.Fetched = e.Fetched.Add(move); move != 0 {
				data, err = json.Marshal(e)
				check(t, err)
				check(t, os.WriteFile(path, data, 0o600))
			}
			fetched = append(fetched, e.Fetched)
		}
		return fetched
	}
	verify(mirror.String())
	old := len(entries(-48 * time.Hour))

	ended := make(chan struct{})
	silent := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		<-ended
		httputil.NewSingleHostReverseProxy(mirror).ServeHTTP(w, r)
	}))
	defer silent.Close()
	end := sync.OnceFunc(func() { close(ended) })
	defer end()
	verify(silent.URL)
	end()
	for start := time.Now(); len(entries(0)) < 2*old; time.Sleep(50 * time.Millisecond) {
		if time.Since(start) > time.Minute {
			t.Fatalf("the cache had %d entries, and has %v", old, entries(0))
		}
	}
	before := requests.Load()
	verify(silent.URL)
	now := entries(0)
	if old != 4 || len(now) != old || requests.Load() != before {
		t.Errorf("%d entries became %d, with %d more requests", old, len(now), requests.Load()-before)
	}
	for _, fetched := range now {
		if time.Since(fetched) > time.Hour {
			t.Errorf("an entry is of %v", fetched)
		}
	}
}
