// Package imagetest makes layers for tests, and holds their few assertions.
package imagetest

import (
	"archive/tar"
	"bytes"
	"math/rand/v2"
	"os/exec"
	"strings"
	"testing"
	"time"
)

// Member is an entry of a tar.
type Member struct {
	tar.Header
	Body string
}

func member(kind byte, name, link string, mode int64) Member {
	return Member{Header: tar.Header{Typeflag: kind, Name: name, Linkname: link, Mode: mode, ModTime: time.Unix(1700000000, 0), Format: tar.FormatPAX}}
}

// File returns a regular file.
func File(name, body string) Member {
	m := member(tar.TypeReg, name, "", 0o644)
	m.Body, m.Size = body, int64(len(body))
	return m
}

// Dir returns a folder.
func Dir(name string) Member { return member(tar.TypeDir, name+"/", "", 0o755) }

// Symlink returns a symbolic link.
func Symlink(name, target string) Member { return member(tar.TypeSymlink, name, target, 0o777) }

// Link returns a hard link.
func Link(name, target string) Member { return member(tar.TypeLink, name, target, 0o644) }

// Special returns a member of any other type.
func Special(name string, kind byte) Member { return member(kind, name, "", 0o600) }

// With returns m with its header changed.
func (m Member) With(change func(*tar.Header)) Member {
	change(&m.Header)
	return m
}

// Tar packs members. It stops short at one whose Size promises more than its Body.
func Tar(t testing.TB, members ...Member) []byte {
	t.Helper()
	var b bytes.Buffer
	w := tar.NewWriter(&b)
	for _, m := range members {
		Must(t, w.WriteHeader(&m.Header))
		_, err := w.Write([]byte(m.Body))
		Must(t, err)
		if m.Size > int64(len(m.Body)) {
			return b.Bytes()
		}
	}
	Must(t, w.Close())
	return b.Bytes()
}

// Noise returns n bytes that do not compress, the same on every call.
func Noise(n int) string {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(n)}).Read(b) // it cannot fail
	return string(b)
}

// Must ends the test if err is not nil.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Refused ends the test unless err gives every one of the reasons.
func Refused(t testing.TB, err error, reasons ...string) {
	t.Helper()
	for _, reason := range reasons {
		if err == nil || !strings.Contains(err.Error(), reason) {
			t.Fatalf("got error %v, want one with %q", err, reason)
		}
	}
}

// Program finds a tool, also in /usr/sbin, which Debian leaves out of a user's PATH.
func Program(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		path, err = exec.LookPath("/usr/sbin/" + name)
	}
	Must(t, err)
	return path
}
