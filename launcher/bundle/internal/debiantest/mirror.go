// Package debiantest serves a small signed Debian archive on loopback.
// It needs the xz program.
package debiantest

import (
	"bytes"
	"crypto/sha1"
	"crypto/sha256"
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ProtonMail/go-crypto/openpgp"
	"github.com/ProtonMail/go-crypto/openpgp/clearsign"
	"github.com/ProtonMail/go-crypto/openpgp/packet"
)

// Mirror is an archive under /debian, with its security archive beside it. Under
// /snapshot it keeps the packages that were dropped, as snapshot.debian.org does.
type Mirror struct {
	*httptest.Server
	Key *openpgp.Entity

	t        testing.TB
	mu       sync.Mutex
	files    map[string][]byte
	requests []string
}

// NewKey returns a signing key.
func NewKey(t testing.TB) *openpgp.Entity {
	key, err := openpgp.NewEntity("archive", "", "", &packet.Config{Algorithm: packet.PubKeyAlgoEdDSA})
	Must(t, err)
	return key
}

// NewMirror starts an empty mirror, which stops with the test.
func NewMirror(t testing.TB) *Mirror {
	m := &Mirror{Key: NewKey(t), t: t, files: map[string][]byte{}}
	m.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		m.mu.Lock()
		data, ok := m.files[r.URL.Path]
		m.requests = append(m.requests, r.URL.Path)
		m.mu.Unlock()
		if !ok {
			http.NotFound(w, r)
			return
		}
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(data))
	}))
	t.Cleanup(m.Close)
	return m
}

// Requests returns the paths asked for since the last call.
func (m *Mirror) Requests() []string {
	m.mu.Lock()
	defer m.mu.Unlock()
	requests := m.requests
	m.requests = nil
	return requests
}

// Change edits each file whose path contains part. A nil result removes the file.
func (m *Mirror) Change(part string, edit func([]byte) []byte) {
	m.mu.Lock()
	defer m.mu.Unlock()
	changed := false
	for _, path := range slices.Collect(maps.Keys(m.files)) {
		if strings.Contains(path, part) {
			if changed, m.files[path] = true, edit(slices.Clone(m.files[path])); m.files[path] == nil {
				delete(m.files, path)
			}
		}
	}
	if !changed {
		m.t.Errorf("the mirror has no file like %q", part)
	}
}

// Drop moves a package from the pool to the snapshot archive.
func (m *Mirror) Drop(name, version string) {
	var deb []byte
	m.Change("/"+name+"_"+version[strings.Index(version, ":")+1:]+"_", func(data []byte) []byte { deb = data; return nil })
	m.mu.Lock()
	defer m.mu.Unlock()
	m.files[fmt.Sprintf("/snapshot/file/%x", sha1.Sum(deb))] = deb
	m.files["/snapshot/mr/binary/"+name+"/"+version+"/binfiles"] = fmt.Appendf(nil,
		`{"_comment": "foo", "binary": %q, "binary_version": %q, "result": [{"architecture": "arm64", "hash": "%040d"}, {"architecture": "amd64", "hash": "%x"}]}`,
		name, version, 0, sha1.Sum(deb))
}

// Publish makes the packages the contents of a suite. Its index expires a week after date.
func (m *Mirror) Publish(suite string, date time.Time, packages ...Package) {
	m.mu.Lock()
	defer m.mu.Unlock()
	root := "/debian/"
	if strings.HasSuffix(suite, "-security") {
		root = "/debian-security/"
	}
	var list []byte
	for _, p := range packages {
		deb, path := p.Deb(m.t), fmt.Sprintf("pool/main/%s_%s_amd64.deb", p.Name, p.Version[strings.Index(p.Version, ":")+1:])
		m.files[root+path] = deb
		list = fmt.Appendf(list, "Package: %s\nVersion: %s\nDescription: text\n Package: not a field\n%sFilename: %s\nSize: %d\nSHA256: %x\n\n",
			p.Name, p.Version, p.Fields, path, len(deb), sha256.Sum256(deb))
	}
	index, dir := XZ(m.t, list), root+"dists/"+suite+"/"
	sum := fmt.Sprintf("%x", sha256.Sum256(index))
	m.files[dir+"main/binary-amd64/Packages.xz"] = index
	m.files[dir+"main/binary-amd64/by-hash/SHA256/"+sum] = index
	m.files[dir+"InRelease"] = Sign(m.t, m.Key, fmt.Sprintf(
		"Codename: %s\nDate: %s\nValid-Until: %s\nAcquire-By-Hash: yes\nSHA256:\n %s %d main/binary-amd64/Packages.xz\n",
		suite, date.UTC().Format(time.RFC1123), date.UTC().AddDate(0, 0, 7).Format(time.RFC1123), sum, len(index)))
}

// Sign returns text with a cleartext signature.
func Sign(t testing.TB, key *openpgp.Entity, text string) []byte {
	var signed bytes.Buffer
	w, err := clearsign.Encode(&signed, key.PrivateKey, nil)
	Must(t, err)
	_, err = w.Write([]byte(text))
	Must(t, err)
	Must(t, w.Close())
	return append(signed.Bytes(), '\n')
}

// Must ends the test if there is an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// WantError fails the test unless err gives every one of the reasons.
func WantError(t testing.TB, err error, reasons ...string) {
	t.Helper()
	for _, reason := range reasons {
		if err == nil || !strings.Contains(err.Error(), reason) {
			t.Errorf("error = %v, want one that says %q", err, reason)
		}
	}
}
