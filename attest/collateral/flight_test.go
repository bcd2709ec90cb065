package collateral

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
)

// silent answers only once speak has been called.
func silent(t *testing.T, answer string) (s *server, speak func()) {
	spoken := make(chan struct{})
	s = serve(t, func(http.ResponseWriter, *http.Request, int32) string {
		<-spoken
		return answer
	})
	speak = sync.OnceFunc(func() { close(spoken) })
	t.Cleanup(speak)
	return s, speak
}

// aged returns a cache with a list that was fetched two days ago.
func aged(t *testing.T) string {
	c := cache{dir: t.TempDir()}
	c.store("/vlek/v1/Milan/crl", entry{entryVersion, time.Now().Add(-2 * refreshAfter), [][]byte{[]byte("old")}})
	return c.dir
}

func settle(t *testing.T, c *Client) {
	t.Helper()
	for start, busy := time.Now(), true; busy; time.Sleep(time.Millisecond) {
		busy = false
		c.refreshing.Range(func(_, _ any) bool { busy = true; return false })
		if time.Since(start) > 30*time.Second {
			t.Fatal("a refresh does not end")
		}
	}
}

func TestAnOldEntryIsServedAtOnceAndRefreshedBehind(t *testing.T) {
	for answer, want := range map[string]string{"new": "[new]", "unsound": "[old]"} {
		s, speak := silent(t, answer)
		dir := aged(t)
		c := s.client(t, dir)
		for range 3 {
			wantFetch(t, c, crlRequest, "[old]")
		}
		speak()
		settle(t, c)
		s.want(t, 1)

		next, err := New(Options{CacheDir: dir})
		ok(t, err)
		files, err := next.Fetch(t.Context(), crlRequest, func(files [][]byte) bool { return string(files[0]) != "unsound" })
		kept, _ := next.cache.read("/vlek/v1/Milan/crl")
		if err != nil || fmt.Sprintf("%s", files) != want || fmt.Sprintf("%s", kept.Files) != want {
			t.Errorf("after %q the next process gets %s, %v, and the cache has %s", answer, files, err, kept.Files)
		}
	}
}

func TestARefreshIsHandedOverOnce(t *testing.T) {
	s := serve(t, func(http.ResponseWriter, *http.Request, int32) string { return "new" })
	var handed []Refresh
	options := Options{CacheDir: aged(t), KDS: s.url, HandOver: func(r Refresh) error {
		handed = append(handed, r)
		return nil
	}}
	process := func(want string) *Client {
		c, err := New(options)
		ok(t, err)
		wantFetch(t, c, crlRequest, want)
		return c
	}
	process("[old]")
	process("[old]")
	if s.want(t, 0); len(handed) != 1 {
		t.Fatalf("handed over %d times", len(handed))
	}
	ok(t, handed[0].Run(t.Context()))
	process("[new]")

	options.CacheDir, options.HandOver = aged(t), func(Refresh) error { return os.ErrPermission }
	settle(t, process("[old]"))
	process("[new]")
}

func TestARefreshThatWasCutShortIsWaitedForNextTime(t *testing.T) {
	s := serve(t, func(http.ResponseWriter, *http.Request, int32) string { return "new" })
	dir := aged(t)
	process := func(want string) {
		t.Helper()
		c, err := New(Options{CacheDir: dir, KDS: s.url, HandOver: func(Refresh) error { return nil }})
		ok(t, err)
		c.briefWait = time.Minute
		wantFetch(t, c, crlRequest, want)
	}
	process("[old]")
	process("[old]")
	pending, then := cachePath(dir, s.url+"/vlek/v1/Milan/crl", ".pending"), time.Now().Add(-pendingLife)
	ok(t, os.Chtimes(pending, then, then))
	process("[new]")
	if _, err := os.Stat(pending); err == nil {
		t.Error("the next refresh will be waited for too")
	}
}

func TestSilenceIsPaidForOnce(t *testing.T) {
	s, speak := silent(t, "answer")
	dir, optional := t.TempDir(), crlRequest
	optional.Optional = true
	var clients []*Client
	process := func(briefWait time.Duration, r attest.Request) {
		t.Helper()
		c := s.client(t, dir)
		c.briefWait, clients = briefWait, append(clients, c)
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
		defer cancel()
		_, err := c.Fetch(ctx, r, nil)
		if _, outage := errors.AsType[*attest.Outage](err); !outage || ctx.Err() != nil {
			t.Errorf("%+v: got %v; waited until the deadline: %v", r, err, ctx.Err() != nil)
		}
	}
	process(50*time.Millisecond, optional)
	process(time.Hour, optional)
	process(50*time.Millisecond, crlRequest)

	speak()
	for _, c := range clients {
		settle(t, c)
	}
	c := s.client(t, dir)
	if wantFetch(t, c, optional, "[answer]"); c.kds.silence.running() {
		t.Error("a service that has answered still counts as silent")
	}
}
