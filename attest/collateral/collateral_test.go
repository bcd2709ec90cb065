package collateral

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
)

var crlRequest = attest.Request{Kind: attest.KindAMDCRL, Product: "Milan", Signer: "vlek"}

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A server calls answer with the number of each request, from 1.
type server struct {
	url      string
	requests atomic.Int32
}

func serve(t *testing.T, answer func(w http.ResponseWriter, r *http.Request, n int32) string) *server {
	s := new(server)
	listening := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = w.Write([]byte(answer(w, r, s.requests.Add(1)))) // a client may hang up
	}))
	t.Cleanup(listening.Close)
	s.url = listening.URL
	return s
}

func (s *server) client(t *testing.T, cacheDir string) *Client {
	c, err := New(Options{KDS: s.url + "/", PCS: s.url, CacheDir: cacheDir})
	ok(t, err)
	c.kds.backoff = time.Millisecond
	return c
}

func (s *server) want(t *testing.T, n int32) {
	t.Helper()
	if got := s.requests.Load(); got != n {
		t.Errorf("%d requests, want %d", got, n)
	}
}

// fetch returns the files, or the error, as text.
func fetch(ctx context.Context, c *Client, r attest.Request) string {
	files, err := c.Fetch(ctx, r, func([][]byte) bool { return true })
	if err != nil {
		return "error: " + err.Error()
	}
	return fmt.Sprintf("%s", files)
}

func wantFetch(t *testing.T, c *Client, r attest.Request, want string) {
	t.Helper()
	if got := fetch(t.Context(), c, r); !strings.Contains(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func refuse(w http.ResponseWriter, status int, retryAfter string) string {
	w.Header().Set("Retry-After", retryAfter)
	w.WriteHeader(status)
	return ""
}

func TestRetryAfterIsWaitedOut(t *testing.T) {
	t.Parallel()
	var refused atomic.Pointer[time.Time]
	s := serve(t, func(w http.ResponseWriter, r *http.Request, n int32) string {
		if n == 1 {
			refused.Store(new(time.Now()))
			return refuse(w, http.StatusTooManyRequests, "1")
		}
		return fmt.Sprint(r.URL, " waited ", time.Since(*refused.Load()) >= time.Second)
	})
	wantFetch(t, s.client(t, ""), crlRequest, "[/vlek/v1/Milan/crl waited true]")
	s.want(t, 2)
}

func TestALongRetryAfterHoldsBackEveryRequestAndProcess(t *testing.T) {
	for _, header := range []string{"600", "99999999999999", time.Now().Add(10 * time.Minute).UTC().Format(http.TimeFormat)} {
		s := serve(t, func(w http.ResponseWriter, _ *http.Request, _ int32) string {
			return refuse(w, http.StatusTooManyRequests, header)
		})
		dir := t.TempDir()
		c := s.client(t, dir)
		wantFetch(t, c, crlRequest, "rate limited: try again in")
		wantFetch(t, c, attest.Request{Kind: attest.KindVCEK}, "rate limited")
		wantFetch(t, s.client(t, dir), crlRequest, "rate limited")
		s.want(t, 1)
	}
}

func TestVCEKRequestsArePaced(t *testing.T) {
	if c, err := New(Options{KDS: AMDKDS}); err != nil || c.kds.interval != 10*time.Second {
		t.Errorf("AMD's own service is not paced: %v", err)
	}
	s := serve(t, func(http.ResponseWriter, *http.Request, int32) string { return "answer" })
	c := s.client(t, "")
	c.kds.interval = time.Hour
	wantFetch(t, c, attest.Request{Kind: attest.KindVCEK, Product: "Milan", HWID: []byte{1}}, "[answer]")
	wantFetch(t, c, attest.Request{Kind: attest.KindVCEK, Product: "Milan", HWID: []byte{2}}, "rate limited")
	_, err := c.Fetch(t.Context(), attest.Request{Kind: attest.KindVCEK, Product: "Milan", HWID: []byte{3}}, nil)
	if outage, ok := errors.AsType[*attest.Outage](err); !ok || outage.RetryAfter < 59*time.Minute || c.kds.silence.running() {
		t.Errorf("a chip that must wait its turn gives %#v", err)
	}
	wantFetch(t, c, crlRequest, "[answer]")
	s.want(t, 2)
}

func TestFailures(t *testing.T) {
	elsewhere := serve(t, func(http.ResponseWriter, *http.Request, int32) string { return "" })
	for _, tc := range []struct {
		want     string
		requests int32
		answer   func(http.ResponseWriter, *http.Request, int32) string
	}{
		{"[at last]", 3, func(w http.ResponseWriter, _ *http.Request, n int32) string {
			if n < 3 {
				return refuse(w, http.StatusServiceUnavailable, "")
			}
			return "at last"
		}},
		{"status 500", maxAttempts, func(w http.ResponseWriter, _ *http.Request, _ int32) string { return refuse(w, 500, "soon") }},
		{"status 403", 1, func(w http.ResponseWriter, _ *http.Request, _ int32) string { return refuse(w, 403, "") }},
		{"not found (status 410", 1, func(w http.ResponseWriter, _ *http.Request, _ int32) string { return refuse(w, 410, "") }},
		{"larger than 1 MiB", 1, func(http.ResponseWriter, *http.Request, int32) string { return strings.Repeat("x", maxBody+1) }},
		{"redirects to another host", 1, func(w http.ResponseWriter, r *http.Request, _ int32) string {
			http.Redirect(w, r, elsewhere.url, http.StatusFound)
			return ""
		}},
	} {
		s := serve(t, tc.answer)
		c := s.client(t, "")
		wantFetch(t, c, crlRequest, tc.want)
		wantFetch(t, c, crlRequest, tc.want) // the answer is remembered
		s.want(t, tc.requests)
		_, err := c.Fetch(t.Context(), crlRequest, func([][]byte) bool { return true })
		if _, outage := errors.AsType[*attest.Outage](err); outage != (err != nil && !errors.Is(err, errNotFound)) {
			t.Errorf("%v: an outage: %v", err, outage)
		}
	}
	elsewhere.want(t, 0)
}

func TestOneCallersLeavingDoesNotFailTheOthers(t *testing.T) {
	arrived, release := make(chan struct{}), make(chan struct{})
	s := serve(t, func(http.ResponseWriter, *http.Request, int32) string {
		close(arrived)
		<-release
		return "answer"
	})
	c := s.client(t, "")
	ctx, cancel := context.WithCancel(t.Context())
	left := make(chan string)
	go func() { left <- fetch(ctx, c, crlRequest) }()
	<-arrived
	var others sync.WaitGroup
	for range 8 {
		others.Go(func() { wantFetch(t, c, crlRequest, "[answer]") })
	}
	cancel()
	if got := <-left; got != "error: context canceled" {
		t.Errorf("got %q", got)
	}
	close(release)
	others.Wait()
	s.want(t, 1)
}

func TestAListIsRefreshedDailyAndKeptIfThatFails(t *testing.T) {
	s := serve(t, func(w http.ResponseWriter, _ *http.Request, n int32) string {
		if n > 3 {
			return refuse(w, http.StatusForbidden, "")
		}
		return fmt.Sprint("answer ", n)
	})
	c, now := s.client(t, t.TempDir()), time.Now()
	c.options.Patient = true
	c.now = func() time.Time { return now }
	vcek := attest.Request{Kind: attest.KindVCEK, Product: "Genoa"}
	wantFetch(t, c, vcek, "answer 1")
	for _, step := range []struct {
		after time.Duration
		want  string
	}{{0, "answer 2"}, {23 * time.Hour, "answer 2"}, {time.Hour, "answer 3"}, {24 * time.Hour, "answer 3"}} {
		now = now.Add(step.after)
		wantFetch(t, c, crlRequest, step.want)
	}
	wantFetch(t, c, vcek, "answer 1")
	s.want(t, 4)
}

func TestCacheFiles(t *testing.T) {
	offline, err := New(Options{CacheDir: "testdata/v1"})
	ok(t, err)
	wantFetch(t, offline, crlRequest, "[a list]")
	wantFetch(t, offline, attest.Request{Kind: attest.KindRootCRL}, "none is cached, and fetching is off")

	s := serve(t, func(http.ResponseWriter, *http.Request, int32) string { return "answer" })
	dir := t.TempDir()
	path := cachePath(dir, "/vlek/v1/Milan/crl", ".json")
	for _, content := range []string{"{", `{"version":2,"fetched":"` + time.Now().Format(time.RFC3339) + `","files":["AAAA"]}`} {
		ok(t, os.WriteFile(path, []byte(content), 0o600))
		wantFetch(t, s.client(t, dir), crlRequest, "[answer]")
	}
	wantFetch(t, s.client(t, filepath.Join(path, "cannot be made")), crlRequest, "[answer]")
}

func TestBadOptionsAndRequests(t *testing.T) {
	for _, address := range []string{"mirror.example", "file:///etc", "https://", "https://mirror.example/?x", "%"} {
		if _, err := New(Options{PCS: address}); err == nil || !strings.Contains(err.Error(), "Intel's PCS is not of the form") {
			t.Errorf("%q: %v", address, err)
		}
	}
	s := serve(t, func(http.ResponseWriter, *http.Request, int32) string { return "" })
	for _, r := range []attest.Request{{}, {Kind: attest.KindVCEK, Product: "../x"}, {Kind: attest.KindAMDCRL, Product: "Milan"}, {Kind: attest.KindPCKCRL, CA: "x&y"}} {
		wantFetch(t, s.client(t, ""), r, "no service answers")
	}
	s.want(t, 0)

	c, err := New(Options{PCS: IntelPCS})
	ok(t, err)
	if routes, err := c.routes(attest.Request{Kind: attest.KindRootCRL}); err != nil || len(routes) != 1 || routes[0].url != intelRootCRL {
		t.Errorf("%v, %v", routes, err)
	}
}

func TestAddressesAsTheVendorsToolsHaveThem(t *testing.T) {
	s := serve(t, func(_ http.ResponseWriter, r *http.Request, _ int32) string { return r.URL.String() })
	c, err := New(Options{KDS: s.url + "/amd/vcek/v1", PCS: s.url + "/sgx/certification/v4/"})
	ok(t, err)
	wantFetch(t, c, crlRequest, "[/amd/vlek/v1/Milan/crl]")
	wantFetch(t, c, attest.Request{Kind: attest.KindQEIdentity}, "[/tdx/certification/v4/qe/identity]")
}

func TestEarlyDocumentsAreAskedForAndCachedApart(t *testing.T) {
	s := serve(t, func(_ http.ResponseWriter, r *http.Request, _ int32) string { return r.URL.RawQuery })
	dir, info := t.TempDir(), attest.Request{Kind: attest.KindTCBInfo, FMSPC: []byte{1}}
	wantFetch(t, s.client(t, dir), info, "[fmspc=01]")
	c, err := New(Options{PCS: s.url + "/?update=early", CacheDir: dir})
	ok(t, err)
	wantFetch(t, c, info, "[fmspc=01&update=early]")
	wantFetch(t, c, attest.Request{Kind: attest.KindQEIdentity}, "[update=early]")
	wantFetch(t, c, attest.Request{Kind: attest.KindPCKCRL, CA: "platform"}, "[ca=platform&encoding=der]")

	offline, err := New(Options{CacheDir: dir})
	ok(t, err)
	wantFetch(t, offline, info, "[fmspc=01&update=early]")
	wantFetch(t, s.client(t, dir), info, "[fmspc=01]")
}

func TestSaveLosesNothing(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new")
	for _, content := range []string{"one", "two", "one", "two"} {
		ok(t, Save(dir, []attest.File{{Name: "vcek.der", Data: []byte(content)}}))
	}
	entries, err := os.ReadDir(dir)
	ok(t, err)
	var got []string
	for _, e := range entries {
		data, err := os.ReadFile(filepath.Join(dir, e.Name()))
		ok(t, err)
		got = append(got, e.Name()+"="+string(data))
	}
	if want := []string{"vcek-3fc4ccfe745870e2.der=two", "vcek.der=one"}; !slices.Equal(got, want) {
		t.Errorf("got %v", got)
	}

	if err := Save(dir, []attest.File{{Name: "../out"}}); err == nil || !strings.Contains(err.Error(), "not a plain file name") {
		t.Errorf("got %v", err)
	}
	if _, err := os.Stat(filepath.Join(dir, "../out")); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("wrote outside the folder: %v", err)
	}
}
