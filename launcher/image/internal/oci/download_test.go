package oci

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	it "github.com/cloister/cloister/launcher/image/internal/imagetest"
)

var blob = func() []byte {
	b := make([]byte, 100_000)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

func whole(w http.ResponseWriter, r *http.Request) {
	http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(blob))
}

// begin sends the header of a right answer to r, and n bytes of it.
func begin(w http.ResponseWriter, r *http.Request, n int) {
	right := httptest.NewRecorder()
	whole(right, r)
	for name, values := range right.Header() {
		w.Header()[name] = values
	}
	w.WriteHeader(right.Code)
	_, _ = w.Write(right.Body.Next(n))
	_ = http.NewResponseController(w).Flush()
}

func busy(w http.ResponseWriter, status int, retryAfter string) {
	w.Header().Set("Retry-After", retryAfter)
	w.WriteHeader(status)
}

func TestDownloadsRetryAndResume(t *testing.T) {
	type handler = func(w http.ResponseWriter, r *http.Request, n int)
	once := func(first http.HandlerFunc, then http.HandlerFunc) handler {
		return func(w http.ResponseWriter, r *http.Request, n int) {
			if n == 1 {
				first(w, r)
			} else {
				then(w, r)
			}
		}
	}
	cut := func(w http.ResponseWriter, r *http.Request) { begin(w, r, 10_000) }
	onRange := func(answer http.HandlerFunc) http.HandlerFunc {
		return func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Range") != "" {
				answer(w, r)
			} else {
				whole(w, r)
			}
		}
	}
	for name, c := range map[string]struct {
		answer   handler
		requests int32
		least    time.Duration
		failure  string
	}{
		"sound": {once(whole, whole), 1, 0, ""},
		"a header slower than a body may be": {once(func(w http.ResponseWriter, r *http.Request) {
			time.Sleep(time.Second)
			whole(w, r)
		}, whole), 1, 0, ""},
		"a body that outlasts the limit, and moves": {func(w http.ResponseWriter, r *http.Request, _ int) {
			for i := range 20 {
				_, _ = w.Write(blob[i*5000:][:5000])
				_ = http.NewResponseController(w).Flush()
				time.Sleep(40 * time.Millisecond)
			}
		}, 1, 0, ""},
		"503": {once(func(w http.ResponseWriter, _ *http.Request) { busy(w, 503, "1") }, whole), 2, time.Second, ""},
		"429 with a date": {once(func(w http.ResponseWriter, _ *http.Request) {
			busy(w, 429, time.Now().Add(2*time.Second).UTC().Format(http.TimeFormat))
		}, whole), 2, time.Second, ""},
		"cut before the header": {once(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }, whole), 2, 0, ""},
		"cut again and again":   {once(cut, cut), 10, 0, ""},
		"stalled": {once(func(w http.ResponseWriter, r *http.Request) {
			cut(w, r)
			<-r.Context().Done()
		}, whole), 2, 0, ""},
		"silent after each header": {func(w http.ResponseWriter, r *http.Request, _ int) {
			begin(w, r, 0)
			time.Sleep(time.Second)
			_, _ = w.Write(blob)
		}, 2, 0, ""},
		"cut with no length": {once(func(w http.ResponseWriter, _ *http.Request) {
			conn, _, _ := http.NewResponseController(w).Hijack()
			_, _ = fmt.Fprintf(conn, "HTTP/1.0 200 OK\r\n\r\n%s", blob[:999])
			_ = conn.Close()
		}, whole), 2, 0, ""},
		"ranges ignored": {once(cut, func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(blob) }), 2, 0, ""},
		"ranges refused": {once(cut, onRange(func(w http.ResponseWriter, _ *http.Request) { busy(w, http.StatusRequestedRangeNotSatisfiable, "") })), 3, 0, ""},
		"another range": {once(cut, onRange(func(w http.ResponseWriter, r *http.Request) {
			r.Header.Set("Range", "bytes=5-")
			whole(w, r)
		})), 3, 0, ""},

		"always busy":                    {func(w http.ResponseWriter, _ *http.Request, _ int) { busy(w, 503, "") }, 5, 0, "503"},
		"busy for an hour":               {func(w http.ResponseWriter, _ *http.Request, _ int) { busy(w, 429, "3600") }, 1, 0, "429"},
		"cut, and then busy for an hour": {once(cut, func(w http.ResponseWriter, _ *http.Request) { busy(w, 429, "3600") }), 2, 0, "429"},
		"always cut at one place": {func(w http.ResponseWriter, r *http.Request, _ int) {
			r.Header.Del("Range")
			cut(w, r)
		}, 6, 0, "broke off"},
		"gone meanwhile": {once(cut, http.NotFound), 2, 0, "not found"},
	} {
		t.Run(name, func(t *testing.T) {
			var requests atomic.Int32
			r := serve(t, func(w http.ResponseWriter, r *http.Request) {
				if r.URL.Path != "/v2/" {
					c.answer(w, r, int(requests.Add(1)))
				}
			})
			if strings.Contains(name, "stall") || strings.Contains(name, "silent") || strings.Contains(name, "body") {
				r.guard.stallLimit = 500 * time.Millisecond
			}
			start := time.Now()
			var got []byte
			body, err := r.open(t.Context(), descriptor{Digest: "x", Size: int64(len(blob))})
			if err == nil {
				got, err = io.ReadAll(body)
				it.Must(t, body.Close())
			}
			if c.failure != "" {
				it.Refused(t, err, c.failure)
			} else if err != nil || !bytes.Equal(got, blob) {
				t.Errorf("got %d bytes, %v", len(got), err)
			}
			if n, took := requests.Load(), time.Since(start); n != c.requests || took < c.least {
				t.Errorf("%d requests in %v, want %d in at least %v", n, took, c.requests, c.least)
			}
		})
	}
}

func TestABodyThatStaysSilentIsGivenUp(t *testing.T) {
	r := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/v2/" {
			begin(w, r, 0)
			<-r.Context().Done()
		}
	})
	r.guard.stallLimit, r.guard.answerLimit = 50*time.Millisecond, 2*time.Second
	body, err := r.open(t.Context(), descriptor{Digest: "x", Size: int64(len(blob))})
	it.Must(t, err)
	_, err = io.ReadAll(body)
	it.Refused(t, err, "broke off", "silent for 2s")
}

func TestAResetStreamIsTriedAgain(t *testing.T) {
	var requests atomic.Int32
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/v2/" || r.ProtoMajor != 2 {
			return
		}
		switch requests.Add(1) {
		case 2:
			begin(w, r, 10_000)
		case 3:
			whole(w, r)
			return
		}
		panic(http.ErrAbortHandler)
	}))
	server.EnableHTTP2 = true
	server.StartTLS()
	defer server.Close()
	r, err := OpenRemote(server.Listener.Addr().String() + "/app:1")
	it.Must(t, err)
	defer r.Close()
	r.guard.next.TLSClientConfig = server.Client().Transport.(*http.Transport).TLSClientConfig
	body, err := r.open(t.Context(), descriptor{Digest: "x", Size: int64(len(blob))})
	it.Must(t, err)
	if got, err := io.ReadAll(body); err != nil || !bytes.Equal(got, blob) {
		t.Errorf("got %d bytes, %v", len(got), err)
	}
}

func TestABusyGreetingIsTriedAgain(t *testing.T) {
	var requests atomic.Int32
	r := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		if w.Header().Set("Docker-Content-Digest", digestOf(nil)); requests.Add(1) == 1 {
			busy(w, http.StatusServiceUnavailable, "0")
		}
	})
	if digest, err := r.Resolve(t.Context()); err != nil || digest != digestOf(nil) {
		t.Errorf("got %q, %v", digest, err)
	}
}

func TestAnUnreachableRegistryIsNotWaitedFor(t *testing.T) {
	silent := serve(t, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	server := httptest.NewServer(nil)
	server.Close()
	closed, err := OpenRemote(server.Listener.Addr().String() + "/app:1")
	it.Must(t, err)
	start := time.Now()
	_, refused := closed.Resolve(t.Context())
	_, late := silent.ResolveWithin(t.Context(), 100*time.Millisecond)
	if took := time.Since(start); !errors.Is(refused, ErrUnreachable) || !errors.Is(late, ErrUnreachable) || took > 3*time.Second {
		t.Errorf("after %v: %v; %v", took, refused, late)
	}
}
