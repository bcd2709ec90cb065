package debian

import (
	"bytes"
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

func TestMirrorURLs(t *testing.T) {
	for spec, want := range map[string][2]string{
		"https://m.example":                          {"https://m.example/debian/a%2Bb", "https://m.example/debian-security/a%2Bb"},
		" http://m.example:8080/x/debian/\n":         {"http://m.example:8080/x/debian/a%2Bb", "http://m.example:8080/x/debian-security/a%2Bb"},
		"https://m.example/d, https://s.example/s/1": {"https://m.example/d/a%2Bb", "https://s.example/s/1/a%2Bb"},
	} {
		m, err := NewMirror(spec)
		must(t, err)
		if got := [2]string{m.url("trixie", "a+b").String(), m.url("trixie-security", "a+b").String()}; got != want {
			t.Errorf("%q: URLs = %v, want %v", spec, got, want)
		}
	}
	for _, spec := range []string{"m.example", "file:///srv", "https://", "http://a,http://b,http://c"} {
		_, err := NewMirror(spec)
		wantError(t, err, "must be a URL")
	}
}

func TestDownload(t *testing.T) {
	content := bytes.Repeat([]byte("0123456789"), 1000)
	whole := func(w http.ResponseWriter, r *http.Request) {
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(content))
	}
	half := func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", strconv.Itoa(len(content)))
		_, _ = w.Write(content[:5000])
		w.(http.Flusher).Flush()
	}
	silent := func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }
	status := func(code int) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(code) }
	}
	rest := func(w http.ResponseWriter, r *http.Request) {
		if got := r.Header.Get("Range"); got != "bytes=5000-" {
			t.Errorf("Range = %q", got)
		}
		whole(w, r)
	}
	type answers = []http.HandlerFunc
	for name, c := range map[string]struct {
		answers answers
		refusal string
	}{
		"busy, then well":  {answers{status(503), status(429), whole}, ""},
		"resumes":          {answers{half, rest}, ""},
		"stalls":           {answers{func(w http.ResponseWriter, r *http.Request) { half(w, r); silent(w, r) }, rest}, ""},
		"ignores a range":  {answers{half, func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(content) }}, ""},
		"always busy":      {answers{status(503), status(503), status(503)}, "HTTP status 503"},
		"forbidden":        {answers{status(403)}, "HTTP status 403"},
		"never answers":    {answers{silent}, "fallen silent"},
		"sends other data": {answers{func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(bytes.Repeat([]byte("x"), 10000)) }}, "expected SHA-256"},
		"never ends": {answers{func(w http.ResponseWriter, _ *http.Request) {
			for err := error(nil); err == nil; {
				_, err = w.Write(content)
			}
		}}, "(10001 bytes)"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var requests atomic.Int32
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				c.answers[min(int(requests.Add(1)), len(c.answers))-1](w, r)
			}))
			defer server.Close()
			m, err := NewMirror(strings.Replace(server.URL, "://", "://user:hunter2@", 1))
			must(t, err)
			m.Stall, m.Backoff = time.Second, time.Millisecond
			a := &Archive{Mirror: m, Dir: t.TempDir()}
			file := filepath.Join(a.Dir, "file")
			var progress int64
			err = a.fetch(t.Context(), "trixie", "file", Sum(content), file, func(n int64) { progress += n })

			if got := int(requests.Load()); got != len(c.answers) {
				t.Errorf("%d requests, want %d", got, len(c.answers))
			}
			if c.refusal == "" {
				must(t, errors.Join(err, Sum(content).Check(file)))
				if progress != int64(len(content)) {
					t.Errorf("progress = %d", progress)
				}
				return
			}
			wantError(t, err, c.refusal, "CLOISTER_DEBIAN_MIRROR")
			if left, _ := os.ReadDir(a.Dir); len(left) > 0 || err != nil && strings.Contains(err.Error(), "hunter2") {
				t.Errorf("left %v, or showed the password: %v", left, err)
			}
		})
	}
}

func TestCancelIsNotAnOutage(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		cancel()
		<-r.Context().Done()
	}))
	defer server.Close()
	m, err := NewMirror(server.URL)
	must(t, err)
	_, _, err = (&Archive{Mirror: m, Dir: t.TempDir()}).release(ctx, "trixie")
	if outage := (*UnavailableError)(nil); !errors.Is(err, context.Canceled) || errors.As(err, &outage) {
		t.Errorf("error = %v", err)
	}
}
