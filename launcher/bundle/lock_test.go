package bundle

import (
	"bytes"
	"encoding/hex"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/launcher/bundle/internal/debian"
	"github.com/cloister/cloister/launcher/bundle/internal/debiantest"
)

func TestLockRebuildsFromTheMirror(t *testing.T) {
	f := newFixture(t)
	original := f.open()
	f.update("6.12.2", published)

	g := f.elsewhere()
	latest := g.updating().setup()
	// As a Windows editor would save it.
	saved, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().Bytes(bytes.ReplaceAll(readFile(t, original.LockFile), []byte("\n"), []byte("\r\n")))
	must(t, err)
	g.Lock = writeFile(t, saved)
	rebuilt := g.open()
	if !bytes.Equal(readFile(t, rebuilt.LockFile), readFile(t, original.LockFile)) {
		t.Error("the rebuilt bundle differs")
	}
	if g.Lock = ""; g.open().LockFile != latest.LockFile {
		t.Error("Open with a lock changed the bundle in use")
	}
	g.Lock = original.LockFile
	g.setup()
	if g.Lock = ""; g.open().LockFile != rebuilt.LockFile {
		t.Error("Setup with a lock did not change the bundle in use")
	}
}

func TestLockRebuildsFromSavedPackages(t *testing.T) {
	f := newFixture(t)
	f.pins = pins{} // so that only the saved index vouches for a package
	f.Packages = filepath.Join(t.TempDir(), "saved")
	original := f.updating().setup()
	f.Lock = original.LockFile
	f.mirror.Close()
	one := func(pattern string) string {
		files, _ := filepath.Glob(filepath.Join(f.Packages, pattern))
		if len(files) != 1 {
			t.Fatalf("%s = %v", pattern, files)
		}
		return files[0]
	}
	must(t, os.Rename(one("bash_*"), filepath.Join(f.Packages, "bash_1%3a1.deb")))
	if b := f.elsewhere().setup(); !bytes.Equal(readFile(t, b.LockFile), readFile(t, f.Lock)) {
		t.Error("the rebuilt bundle differs")
	}

	// Whoever hands over both lock and folder cannot slip in a package of their own.
	forged, deb := original.record, debiantest.Package{Name: "forged"}.Deb(t)
	must(t, os.WriteFile(filepath.Join(f.Packages, "forged.deb"), deb, 0o644))
	forged.Packages.Image[0].Blob = debian.Sum(deb)
	g := f.elsewhere()
	g.Lock = writeFile(t, forged.encode())
	g.wantRefusal("cannot download", forged.Packages.Image[0].Name)
	g.wantWarnings("no signed index there lists them")

	release := one("trixie_*InRelease")
	must(t, os.WriteFile(release, bytes.Replace(readFile(t, release), []byte("yes"), []byte("no"), 1), 0o644))
	f.elsewhere().wantRefusal(release, "signature is not Debian's")
}

func TestRefusedLocks(t *testing.T) {
	f := newFixture(t)
	b := f.open()
	l, zeros := b.record, strings.Repeat("0", 64)
	for _, c := range []struct{ from, to, reason string }{
		{`"version": 1`, `"version": 2`, "format is version 2"},
		{`"version": 1,`, ``, "it has no version"},
		{`"version": 1`, `"version": 1, "extra": 1`, `unknown field "extra"`},
		{`{`, `[`, "not a bundle's lock file"},
		{`{`, `{` + strings.Repeat(" ", maxLockSize), "larger than"},
		{`Z"`, `+24:00"`, "timezone"},
		{`"pool/main/bash`, `"pool/../../bash`, "not a path in the archive's pool"},
		{`"name": "bash"`, `"name": "\u001b[2J"`, `"\x1b[2J" has a malformed name`},
		{`"version": "1:1+b1"`, `"version": "2"`, "not the file of version 2"},
		{l.Recipe, "other", "builds bundles differently"},
		{l.Agent.SHA256, zeros, "another guest agent"},
		{l.Packages.Kernel.SHA256, zeros, "refusing pool/main/linux-image"},
		{l.Kernel.SHA256, zeros, "rebuilt kernel differs"},
		{l.Image.SHA256, zeros, "rebuilt image differs"},
		{l.Initrd.SHA256, zeros, "rebuilt initrd differs"},
		{amdSEV.File.SHA256, zeros, "digests are not those of the files"},
		{l.Digests.FirmwarePages, zeros, "digests are not those of the files"},
		{l.Digests.InitrdSHA384, zeros, "digests are not those of the files"},
		{hex.EncodeToString(l.ImageRootHash[:]), zeros, "digests are not those of the files"},
	} {
		f.Lock = writeFile(t, bytes.Replace(l.encode(), []byte(c.from), []byte(c.to), 1))
		f.wantRefusal(c.reason)
		if f.store().ready() != nil {
			t.Errorf("Open accepts the lock that fails with %q", c.reason)
		}
	}
}

func TestLockVersion1(t *testing.T) {
	data := readFile(t, "testdata/v1.lock")
	l, err := parseLock(data)
	must(t, err)
	if !bytes.Equal(l.encode(), data) {
		t.Error("the file does not survive a round trip")
	}
	m, err := measure.SimulatedSNP(measure.Boot{Cmdline: "console=null quiet panic=-1 reboot=t cloister.platform=sim-snp", CPUs: 2, Recorded: &l.Digests})
	if want := "78786dc9c5e0203b307513134682e3fae1bda90d9e71877969b8055c663c4c0cea4ae566516a396496d2d80639abd957"; err != nil || hex.EncodeToString(m.Digest) != want {
		t.Errorf("measurement = %x, %v; want %s", m.Digest, err, want)
	}
}

func FuzzParseLock(f *testing.F) {
	data, err := os.ReadFile("testdata/v1.lock")
	must(f, err)
	l, err := parseLock(data)
	must(f, err)
	l.Packages.Image = l.Packages.Image[:1]
	f.Add(l.encode())
	f.Fuzz(func(t *testing.T, data []byte) {
		if l, err := parseLock(data); err == nil {
			again, err := parseLock(l.encode())
			must(t, err)
			must(t, l.difference(again))
		}
	})
}
