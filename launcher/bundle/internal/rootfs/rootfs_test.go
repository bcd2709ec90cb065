package rootfs

import (
	"archive/tar"
	"bytes"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cloister/cloister/launcher/bundle/internal/debian"
	"github.com/cloister/cloister/launcher/bundle/internal/debiantest"
)

var must = debiantest.Must

type files = map[string]string

var certificates = files{"usr/share/ca-certificates/mozilla/b.crt": "B\n", "usr/share/ca-certificates/mozilla/a.crt": "A"}

func assemble(t *testing.T, packages ...files) (Tree, error) {
	deb := filepath.Join(t.TempDir(), "deb")
	spool, err := os.Create(deb + ".spool")
	must(t, err)
	t.Cleanup(func() { must(t, spool.Close()) })
	var trees []Tree
	for _, p := range packages {
		tree := Tree{}
		must(t, os.WriteFile(deb, debiantest.Package{Files: p}.Deb(t), 0o600))
		must(t, debian.Walk(t.Context(), deb, func(h *tar.Header, r io.Reader) error { return tree.Add(h, r, spool) }))
		trees = append(trees, tree)
	}
	return Assemble(trees)
}

func TestAssemble(t *testing.T) {
	tree, err := assemble(t, certificates, files{
		"bin/": "", "bin/dash": "dash", "usr/bin/busybox": "busybox", "usr/bin/xz": "xz", "usr/bin/zz": "=> usr/bin/xz",
		"usr/bin/python3": "-> /bin/../bin/python3.13", "usr/bin/python3.13": "python",
		"usr/lib/python3.13/EXTERNALLY-MANAGED": "x", "usr/share/man/man1/a.1": "x", "usr/share/locale/fr/a.mo": "x",
		"usr/share/doc/a/copyright": "licence", "usr/share/doc/a/README": "x", "usr/share/doc/b": "-> a",
		"../../outside": "inside", "loop": "-> loop",
	})
	must(t, err)
	for name, want := range (files{
		"usr/bin/dash": "dash", "bin/sh": "dash", "bin/python": "python", "bin/wget": "busybox", "bin/xz": "xz", "bin/zz": "xz",
		"usr/share/doc/b/copyright": "licence", "etc/ssl/certs/ca-certificates.crt": "A\nB\n", "outside": "inside",
	}) {
		if got, err := tree.Read(name); err != nil || string(got) != want {
			t.Errorf("%s = %q, %v; want %q", name, got, err, want)
		}
	}
	for _, name := range []string{"usr/lib/python3.13/EXTERNALLY-MANAGED", "usr/share/man/man1/a.1", "usr/share/locale/fr/a.mo", "usr/share/doc/a/README", "bin/awk", "loop"} {
		_, err := tree.Read(name)
		debiantest.WantError(t, err, "no file /"+name)
	}
	if passwd, _ := tree.Read("etc/passwd"); !strings.Contains(string(passwd), "\nsandbox:x:1000:1000:sandbox:/home/sandbox:") {
		t.Errorf("passwd = %q", passwd)
	}

	var stream bytes.Buffer
	must(t, tree.WriteTar(&stream))
	headers := map[string]*tar.Header{}
	for r := tar.NewReader(&stream); ; {
		h, err := r.Next()
		if err == io.EOF {
			break
		}
		must(t, err)
		if headers[h.Name] = h; h.Mode&0o6000 != 0 || h.ModTime.Unix() != 0 {
			t.Errorf("%s has mode %o and time %v", h.Name, h.Mode, h.ModTime)
		}
	}
	if headers["tmp"].Mode != 0o1777 || headers["home/sandbox"].Uid != UID || headers["bin"].Linkname != "usr/bin" {
		t.Errorf("tmp, home, bin = %+v, %+v, %+v", headers["tmp"], headers["home/sandbox"], headers["bin"])
	}
}

func TestAssembleRefuses(t *testing.T) {
	_, err := assemble(t, certificates, files{"bin/ls": "1"}, files{"usr/bin/ls": "2"})
	debiantest.WantError(t, err, "two packages supply /usr/bin/ls")
	_, err = assemble(t, files{"bin/ls": "1"})
	debiantest.WantError(t, err, "no CA certificates")
}
