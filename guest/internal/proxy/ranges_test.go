//go:build linux && amd64

package proxy

import (
	"cmp"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"
)

func serveText(w http.ResponseWriter, r *http.Request, text string) {
	http.ServeContent(w, r, "", time.Time{}, strings.NewReader(text))
}

func fetchRange(t *testing.T, client *http.Client, url, ranges string) string {
	r := must(http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil))
	r.Header.Set("Range", ranges)
	response, err := client.Do(r)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = response.Body.Close() }()
	body := must(io.ReadAll(response.Body))
	if response.StatusCode == http.StatusRequestedRangeNotSatisfiable {
		body = nil
	}
	return fmt.Sprint(response.StatusCode, " ", response.Header.Get("Content-Range"), " ", string(body))
}

// FuzzRange lets the upstream answer for another range than it was asked, as one that caps its parts does.
func FuzzRange(f *testing.F) {
	f.Add("bytes=3-9", "", uint8(5), uint8(40))
	f.Add("bytes=-7", "bytes=20-", uint8(30), uint8(0))
	f.Fuzz(func(t *testing.T, asked, served string, before, after uint8) {
		text := strings.Repeat("<", int(before)) + secret + strings.Repeat(">", int(after))
		masked := strings.Replace(text, secret, strings.Repeat("*", len(secret)), 1)
		sent := &request{method: http.MethodGet, fields: fields{{name: "Range", value: asked}}}
		part := widen(sent, int64(len(secret)))
		r, w := httptest.NewRequest(http.MethodGet, "/", nil), httptest.NewRecorder()
		r.Header.Set("Range", cmp.Or(served, sent.fields.get("Range")))
		serveText(w, r, text)
		head := &response{fields: fields{{name: "Content-Range", value: w.Header().Get("Content-Range")}}}
		kept := part.narrow(head)
		if w.Code != http.StatusPartialContent || kept == nil {
			return
		}
		var got strings.Builder
		body := &masker{mask: &mask{[]string{secret}, func() {}}, to: kept.of(&got)}
		must(body.Write(w.Body.Bytes()))
		body.flush()
		var first, end int
		if n, _ := fmt.Sscanf(head.fields.get("Content-Range"), "bytes %d-%d", &first, &end); n == 2 {
			end++
		}
		if got.String() != masked[first:end] {
			t.Fatalf("%s reads %q, want %q", head.fields.get("Content-Range"), &got, masked[first:end])
		}
	})
}

// Each range must read as it would from a server that held stars in the credential's place.
func TestACredentialCannotBeReadInPieces(t *testing.T) {
	t.Run("HTTP/1", func(t *testing.T) { readInPieces(t, false) })
	t.Run("HTTP/2", func(t *testing.T) { readInPieces(t, true) })
}

func readInPieces(t *testing.T, h2 bool) {
	const text = "0123456789abcdefghijklmnopqrstuvwxyz" + secret + "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
	masked := strings.Replace(text, secret, strings.Repeat("*", len(secret)), 1)
	client, _ := start(t, h2, func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/unasked":
			r.Header.Set("Range", "bytes=36-40")
		case "/capped":
			r.Header.Set("Range", "bytes=0-44")
		}
		serveText(w, r, text)
	})
	for at := range len(text) + 20 {
		for _, ranges := range []string{fmt.Sprintf("bytes=%d-%[1]d", at), fmt.Sprintf("bytes=%d-%d", at, at+5), fmt.Sprintf("bytes=%d-", at), fmt.Sprint("bytes=-", at+1)} {
			r, w := httptest.NewRequest(http.MethodGet, "/", nil), httptest.NewRecorder()
			r.Header.Set("Range", ranges)
			if serveText(w, r, masked); w.Code == http.StatusRequestedRangeNotSatisfiable {
				w.Body.Reset()
			}
			want := fmt.Sprint(w.Code, " ", w.Header().Get("Content-Range"), " ", w.Body)
			if got := fetchRange(t, client, "https://example.com/", ranges); got != want {
				t.Errorf("%s: got %q, want %q", ranges, got, want)
			}
		}
	}
	for _, c := range [][3]string{
		{"example.com/", "bytes=36-38,39-41", "200  " + masked},
		{"example.com/unasked", "", "502 "},
		{"example.com/unasked", "bytes=36-40", "502 "},
		{"example.com/capped", "bytes=0-", "206 bytes 0-"},
		{"www.example.com/", "bytes=36-38", "206 bytes 36-38/76 sk-"}, // the control
	} {
		if got := fetchRange(t, client, "https://"+c[0], c[1]); !strings.HasPrefix(got, c[2]) || strings.Contains(got, "sk-") != strings.HasPrefix(c[0], "www") {
			t.Errorf("%s, %q: got %q", c[0], c[1], got)
		}
	}
}
