package image

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/registry"

	it "github.com/cloister/cloister/launcher/image/internal/imagetest"
)

// gate sees a request first, and reports whether it has answered it.
type gate func(http.ResponseWriter, *http.Request) bool

type testRegistry struct {
	*httptest.Server
	host   string
	config string // Docker's
	gate   atomic.Pointer[gate]
}

var quiet = log.New(io.Discard, "", 0)

func newRegistry(t *testing.T) *testRegistry {
	reg := &testRegistry{config: filepath.Join(t.TempDir(), "config.json")}
	t.Setenv("DOCKER_CONFIG", filepath.Dir(write(t, reg.config, []byte("{}"))))
	serve := registry.New(registry.Logger(quiet))
	reg.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if g := reg.gate.Load(); g == nil || !(*g)(w, r) {
			serve.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(reg.Close)
	reg.host = reg.Listener.Addr().String()
	return reg
}

func (reg *testRegistry) intercept(g gate) { reg.gate.Store(&g) }

// answer makes the registry refuse everything but the greeting.
func (reg *testRegistry) answer(status int) {
	reg.intercept(func(w http.ResponseWriter, r *http.Request) bool {
		if r.URL.Path != "/v2/" {
			w.WriteHeader(status)
		}
		return true
	})
}

func (reg *testRegistry) push(t *testing.T, folder, name string) string {
	skopeo(t, "--all", "--dest-tls-verify=false", "oci:"+folder, "docker://"+reg.host+"/"+name)
	return reg.host + "/" + name
}

func TestCredentials(t *testing.T) {
	for _, scheme := range []string{"Basic", "Bearer"} {
		reg := newRegistry(t)
		ref := reg.push(t, simple(t, "private"), "app:1")
		reg.intercept(func(w http.ResponseWriter, r *http.Request) bool {
			user, password, _ := r.BasicAuth()
			known := user == "ada" && password == "right"
			switch {
			case scheme == "Basic" && known, r.Header.Get("Authorization") == "Bearer ticket":
				return false
			case known && r.URL.Path == "/token" && r.FormValue("scope") == "repository:app:pull":
				_, _ = io.WriteString(w, `{"token":"ticket"}`)
			default:
				w.Header().Set("WWW-Authenticate", fmt.Sprintf(`%s realm="%s/token"`, scheme, reg.URL))
				w.WriteHeader(http.StatusUnauthorized)
			}
			return true
		})
		login := func(password string) {
			write(t, reg.config, fmt.Appendf(nil, `{"auths":{%q:{"auth":%q}}}`, reg.host, base64.StdEncoding.EncodeToString([]byte("ada:"+password))))
		}
		s := newStore(t)
		_, err := s.Get(t.Context(), ref)
		it.Refused(t, err, "no such public image", "docker login "+reg.host)
		login("wrong")
		_, err = s.Get(t.Context(), ref)
		it.Refused(t, err, "refused the credentials", "docker login "+reg.host)
		write(t, reg.config, []byte("{"))
		_, err = s.Get(t.Context(), ref)
		it.Refused(t, err, "read Docker's credentials")
		login("right")
		says(t, get(t, s, ref), "private")
	}
}

func TestTagsAndDigests(t *testing.T) {
	reg, s := newRegistry(t), newStore(t)
	ref := reg.push(t, simple(t, "one"), "app:1")
	one := get(t, s, ref)
	reg.push(t, simple(t, "two"), "app:1")
	two := get(t, s, ref)
	says(t, two, "two")
	_, err := s.Get(t.Context(), reg.host+"/app:2")
	it.Refused(t, err, "not found on "+reg.host, "check the name and the tag")

	reg.intercept(func(_ http.ResponseWriter, r *http.Request) bool {
		if r.URL.Path != "/v2/" && r.Method != http.MethodHead {
			t.Errorf("a cached tag costs %s %s", r.Method, r.URL)
		}
		return false
	})
	hit(t, s, ref)

	var warning string
	lenient := &Store{Dir: s.Dir, Warn: func(message string) { warning = message }}
	for status, reason := range map[int]string{http.StatusNotFound: "not found", http.StatusForbidden: "docker login"} {
		reg.answer(status)
		_, err = lenient.Get(t.Context(), ref)
		it.Refused(t, err, reason)
	}
	reg.answer(http.StatusServiceUnavailable)
	if d := get(t, lenient, ref); *d != *two || !strings.Contains(warning, two.Digest) || !strings.Contains(warning, "503") {
		t.Errorf("got %+v with the warning %q", d, warning)
	}

	reg.Close()
	_, err = s.Get(t.Context(), ref)
	it.Refused(t, err, "cannot reach the registry", "connection refused", "the cached "+ref+"@"+two.Digest)
	says(t, get(t, lenient, ref), "two")
	says(t, hit(t, s, ref+"@"+one.Digest), "one")
}

func TestRegistryThatLies(t *testing.T) {
	reg, s, l := newRegistry(t), newStore(t), newLayout(t)
	m := l.image("amd64", saying(t, "good"))
	top := l.store(m)
	reg.push(t, l.publish(top), "app:1")
	for _, c := range []struct {
		blob   descriptor
		body   []byte
		reason string
	}{
		{top, marshal(t, l.image("amd64", saying(t, "evil"))), "the manifest does not match"},
		{m.Layers[0], gzipped(t, saying(t, "evil")), "layer 1: it "},
	} {
		reg.intercept(func(w http.ResponseWriter, r *http.Request) bool {
			if !strings.HasSuffix(r.URL.Path, c.blob.Digest) {
				return false
			}
			_, _ = w.Write(c.body)
			return true
		})
		_, err := s.Get(t.Context(), reg.host+"/app@"+top.Digest)
		it.Refused(t, err, c.reason)
	}
	reg.gate.Store(nil)
	says(t, get(t, s, reg.host+"/app@"+top.Digest), "good")
}

func TestRedirectCarriesNoCredentials(t *testing.T) {
	reg, l := newRegistry(t), newLayout(t)
	ref := reg.push(t, l.publish(l.store(l.image("amd64", saying(t, "far")))), "app:1")
	write(t, reg.config, fmt.Appendf(nil, `{"auths":{%q:{"username":"ada","password":"right"}}}`, reg.host))
	storage := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "" {
			t.Error("the blob storage was sent the registry's credentials")
		}
		http.ServeFile(w, r, l.path(descriptor{Digest: filepath.Base(r.URL.Path)}))
	}))
	defer storage.Close()
	var redirects atomic.Int32
	reg.intercept(func(w http.ResponseWriter, r *http.Request) bool {
		if _, _, known := r.BasicAuth(); !known || !strings.Contains(r.URL.Path, "/blobs/") {
			return false
		}
		redirects.Add(1)
		http.Redirect(w, r, storage.URL+r.URL.Path, http.StatusTemporaryRedirect)
		return true
	})
	says(t, get(t, newStore(t), ref), "far")
	if redirects.Load() != 2 {
		t.Errorf("%d redirects, want one for the configuration and one for the layer", redirects.Load())
	}
}

func TestImageIDIsNoManifestDigest(t *testing.T) {
	reg, s, layer := newRegistry(t), newStore(t), saying(t, "saved")
	d := get(t, s, write(t, filepath.Join(t.TempDir(), "app.tar"), saved(t, configFor(t, "amd64", layer), layer)))
	_, err := s.Get(t.Context(), reg.host+"/app@"+d.Digest)
	it.Refused(t, err, "not found on "+reg.host)
}

func TestRegistryWithoutHead(t *testing.T) {
	reg := newRegistry(t)
	ref := reg.push(t, simple(t, "one"), "app:1")
	reg.intercept(func(_ http.ResponseWriter, r *http.Request) bool { return r.Method == http.MethodHead })
	says(t, get(t, newStore(t), ref), "one")
}

func TestUntrustedCertificate(t *testing.T) {
	newRegistry(t) // for its empty Docker configuration
	server := httptest.NewUnstartedServer(registry.New())
	server.Config.ErrorLog = quiet
	server.StartTLS()
	defer server.Close()
	_, err := newStore(t).Get(t.Context(), server.Listener.Addr().String()+"/app:1")
	it.Refused(t, err, "is not trusted", "SSL_CERT_FILE")
}

func TestCancelDuringDownload(t *testing.T) {
	reg, s, l := newRegistry(t), newStore(t), newLayout(t)
	m := l.image("amd64", saying(t, "slow"))
	ref := reg.push(t, l.publish(l.store(m)), "app:1")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	reg.intercept(func(_ http.ResponseWriter, r *http.Request) bool {
		if strings.HasSuffix(r.URL.Path, m.Layers[0].Digest) {
			cancel()
			<-r.Context().Done()
		}
		return false
	})
	if _, err := s.Get(ctx, ref); !errors.Is(err, context.Canceled) || len(contents(t, s.Dir)) > 0 {
		t.Errorf("got %v and the files %q", err, contents(t, s.Dir))
	}
}

func TestTheNextPullGoesOn(t *testing.T) {
	const cut = 40
	for name, c := range map[string]struct {
		damaged int // the layer whose file is, counted from 1
		want    string
	}{
		"sound":             {0, "2 from 40"},
		"a whole one isn't": {1, "1 from 0, 2 from 40"},
		"the cut one isn't": {2, "2 from 40, 2 from 0"},
	} {
		reg, s, l := newRegistry(t), newStore(t), newLayout(t)
		m := l.image("amd64", saying(t, "one"), saying(t, "two"))
		ref := reg.push(t, l.publish(l.store(m)), "app:1")
		last := gzipped(t, saying(t, "two"))
		reg.intercept(func(w http.ResponseWriter, r *http.Request) bool {
			if !strings.HasSuffix(r.URL.Path, m.Layers[1].Digest) {
				return false
			} else if r.Header.Get("Range") == "" {
				w.Header().Set("Content-Length", fmt.Sprint(len(last)))
				_, _ = w.Write(last[:cut])
			} else {
				w.Header().Set("Retry-After", "3600")
				w.WriteHeader(http.StatusTooManyRequests)
			}
			return true
		})
		_, err := s.Get(t.Context(), ref)
		it.Refused(t, err, "layer 2", "429")

		asked := make(chan string, 10)
		reg.intercept(func(_ http.ResponseWriter, r *http.Request) bool {
			for i, layer := range m.Layers {
				if from := 0; strings.HasSuffix(r.URL.Path, layer.Digest) {
					_, _ = fmt.Sscanf(r.Header.Get("Range"), "bytes=%d-", &from)
					asked <- fmt.Sprint(i+1, " from ", from)
				}
			}
			return false
		})
		if c.damaged > 0 {
			path := keptLayers(t, s, strings.TrimPrefix(m.Layers[c.damaged-1].Digest, "sha256:"))[0]
			info, err := os.Stat(path)
			it.Must(t, err)
			write(t, path, make([]byte, info.Size()))
		}
		says(t, get(t, s, ref), "two")
		var got []string
		for len(asked) > 0 {
			got = append(got, <-asked)
		}
		if left := keptLayers(t, s, "*"); strings.Join(got, ", ") != c.want || left != nil {
			t.Errorf("%s: asked for the layers %q, want %q; left: %q", name, got, c.want, left)
		}
	}
}

func TestAPullThatCannotSucceedKeepsNothing(t *testing.T) {
	reg, s, l := newRegistry(t), newStore(t), newLayout(t)
	m := l.image("amd64", saying(t, "one"), saying(t, "two"))
	ref := reg.push(t, l.publish(l.store(m)), "app:1")
	reg.intercept(func(w http.ResponseWriter, r *http.Request) bool {
		if strings.HasSuffix(r.URL.Path, m.Layers[1].Digest) {
			http.NotFound(w, r)
			return true
		}
		return false
	})
	_, err := s.Get(t.Context(), ref)
	if it.Refused(t, err, "layer 2", "not found"); keptLayers(t, s, "*") != nil {
		t.Errorf("left: %q", keptLayers(t, s, "*"))
	}
}

func keptLayers(t *testing.T, s *Store, pattern string) []string {
	paths, err := filepath.Glob(filepath.Join(s.root(), "work", "*", "layers", pattern))
	it.Must(t, err)
	return paths
}
