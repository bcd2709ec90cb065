package oci

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/klauspost/compress/gzip"

	it "github.com/cloister/cloister/launcher/image/internal/imagetest"
)

func TestIsLocal(t *testing.T) {
	dir := t.TempDir()
	pinned := "app@sha256:" + strings.Repeat("a", 64)
	it.Must(t, os.CopyFS(dir, fstest.MapFS{"build/x": {}, "python:3/x": {}, pinned + "/x": {}}))
	t.Chdir(dir)
	for _, ref := range []string{"./x", "../x", "/x", "~/x", ".", "x/", `C:\x`, "C:/x", "x.tar", "out/X.TAR.GZ", "x.tgz:1", "build", "build/typo"} {
		if !IsLocal(ref) {
			t.Errorf("%q would be sent to a registry", ref)
		}
	}
	for _, ref := range []string{"python", "python:3", pinned, "build:1", "org/app", "localhost:5000/app", "registry.example/app:1.tar"} {
		if IsLocal(ref) {
			t.Errorf("%q is taken for a path", ref)
		}
	}
}

func TestBadReferences(t *testing.T) {
	for _, ref := range []string{"", "Python", "two words", "app@sha256:abc", "docker://app", "https://registry.example/app"} {
		_, err := OpenRemote(ref)
		it.Refused(t, err, "neither an existing path nor a reference")
	}
}

func serve(t *testing.T, handler http.HandlerFunc) *Remote {
	config := t.TempDir()
	it.Must(t, os.WriteFile(filepath.Join(config, "config.json"), []byte("{}"), 0o600))
	t.Setenv("DOCKER_CONFIG", config)
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	r, err := OpenRemote(server.Listener.Addr().String() + "/app:1")
	it.Must(t, err)
	t.Cleanup(r.Close)
	r.backoff.Duration = time.Millisecond
	return r
}

func TestSilentRegistry(t *testing.T) {
	r := serve(t, func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() })
	r.guard.answerLimit = 200 * time.Millisecond
	_, err := r.Resolve(t.Context())
	it.Refused(t, err, "silent for 200ms")
	if !errors.Is(err, ErrUnreachable) {
		t.Errorf("%v does not count as unreachable", err)
	}
}

func TestPlainHTTPOnlyOnLoopback(t *testing.T) {
	r := serve(t, func(_ http.ResponseWriter, r *http.Request) { t.Errorf("%s was sent in the clear", r.URL) })
	r.guard.loopback = false // as for a registry elsewhere, which may not redirect here either
	_, err := r.Resolve(t.Context())
	it.Refused(t, err, "plain HTTP is allowed only", "skopeo copy")

	for host, want := range map[string]bool{"localhost:5000": true, "127.0.0.1:1": true, "[::1]:1": true, "10.0.0.1:5000": false, "localhost.example": false} {
		if got := newGuard(host).loopback; got != want {
			t.Errorf("%s: loopback is %v", host, got)
		}
	}
}

func zeros(t *testing.T, head []byte, n int) []byte {
	var b bytes.Buffer
	w := gzip.NewWriter(&b)
	_, err := w.Write(append(head, make([]byte, n)...))
	it.Must(t, errors.Join(err, w.Close()))
	return b.Bytes()
}

// The manifest's sizes do not enter into it: only the bytes that arrive do.
func TestExpansion(t *testing.T) {
	const size = 4 << 20
	dir := t.TempDir()
	for _, c := range []struct {
		blob     []byte
		repeated bool
		reason   string
	}{
		{make([]byte, size), false, ""},
		{make([]byte, size), true, "bytes unpacked from 0"},
		{zeros(t, nil, size), false, "bytes unpacked from"},
	} {
		it.Must(t, os.WriteFile(filepath.Join(dir, "layer"), c.blob, 0o600))
		l := Layer{
			src: layout{folder(dir)}, blob: descriptor{file: "layer", Size: int64(len(c.blob))},
			diffID: digestOf(make([]byte, size)), repeated: c.repeated, read: &expansion{plain: allowance},
		}
		err := l.Read(t.Context(), io.Discard, func(r io.Reader) error {
			_, err := io.Copy(io.Discard, r)
			return err
		})
		if c.reason == "" {
			it.Must(t, err)
		} else {
			it.Refused(t, err, c.reason)
		}
	}
}

func TestArchiveLimits(t *testing.T) {
	scratch, err := os.Create(filepath.Join(t.TempDir(), "scratch"))
	it.Must(t, err)
	empty := it.Tar(t, it.File("a", ""))[:512]
	_, err = unpack(bytes.NewReader(zeros(t, bytes.Repeat(empty, 10), 1024)), scratch, 2048)
	it.Refused(t, err, "limit of 2048 bytes")
	if !testing.Short() {
		_, err = scan(bytes.NewReader(bytes.Repeat(empty, maxMembers)), scratch, func(int64) error { return nil })
		it.Refused(t, err, "too many for an image archive")
	}
	it.Must(t, scratch.Close())
}
