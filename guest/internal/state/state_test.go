//go:build linux && amd64

package state

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"filippo.io/age"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func sh(t *testing.T, dir, script string) string {
	t.Helper()
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir = dir
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

// newFiles returns a folder that starts as its image is, and a way to make it so again.
func newFiles(t *testing.T) (f Files, dir string, reset func()) {
	root := t.TempDir()
	dir = filepath.Join(root, "files")
	sh(t, root, "mkdir -p image/gone/deep image/swapped; cd image; seq 100000 > same; echo aaaa > edited; touch gone/deep/file swapped/file; chmod 555 gone/deep")
	reset = func() { sh(t, root, "chmod -R u+rwx files || true; rm -rf files; cp -a image files") }
	reset()
	t.Cleanup(func() { sh(t, root, "chmod -R u+rwx .") })
	return Files{Folders: []string{filepath.Join(dir, "nested"), dir}, UID: os.Getuid(), Image: "one", OpenImage: func(name string) *os.File {
		file, _ := os.Open(filepath.Join(root, "image", strings.TrimPrefix(name, dir)))
		return file
	}}, dir, reset
}

func TestFilesComeBackAsTheyWere(t *testing.T) {
	f, dir, reset := newFiles(t)
	sh(t, dir, `chmod -R u+w gone; rm -r gone swapped; ln -s /etc swapped; chmod 600 same
		echo bbbb > edited; touch -r ../image/edited edited
		mkdir nested; echo x > "$(printf 'nested/\377\n名')"; ln edited nested/hard; mkfifo pipe; echo y > closed; chmod 0 closed; chmod 1500 nested
		head -c 5000 same > sparse; truncate -s 200000 sparse; echo z >> sparse; truncate -s 300000 sparse; touch -d '1960-01-01 00:00:00.123456789' sparse`)
	const show = `find . -printf '%p %y %m %n %T@ %l\n' | sort; cksum same edited sparse nested/*`
	before := sh(t, dir, show)
	var saved bytes.Buffer
	check(t, f.Save(&saved, 1<<20))
	if after := sh(t, dir, show); after != before {
		t.Errorf("saving changed\n%s\nto\n%s", before, after)
	}
	if bytes.Contains(saved.Bytes(), []byte("99999\n")) {
		t.Error("a file of the image was saved")
	}
	reset()
	check(t, f.Load(bytes.NewReader(saved.Bytes()), nil))
	if after := sh(t, dir, show); after != before {
		t.Errorf("got\n%s\nwant\n%s", after, before)
	}
}

func TestReadOnlyPathsComeBackUnlessReplaced(t *testing.T) {
	f, dir, reset := newFiles(t)
	sh(t, dir, "mkdir data; touch data/file code free")
	f.ReadOnly = map[string]bool{dir + "/data": true, dir + "/code": true, dir + "/free": false}
	var saved bytes.Buffer
	check(t, f.Save(&saved, 1<<20))
	reset()
	clear(f.ReadOnly)
	check(t, f.Load(&saved, []string{dir + "/code"}))
	if len(f.ReadOnly) != 1 || !f.ReadOnly[dir+"/data"] {
		t.Errorf("got %v", f.ReadOnly)
	}
}

func TestInputsStayAsTheyAre(t *testing.T) {
	f, dir, reset := newFiles(t)
	sh(t, dir, "mkdir code; echo old > code/main; touch code/extra")
	var saved bytes.Buffer
	check(t, f.Save(&saved, 1<<20))
	reset()
	sh(t, dir, "mkdir code more; echo new > code/main; echo data > more/data")
	check(t, f.Load(&saved, []string{dir + "/code", dir + "/more/data"}))
	if got := sh(t, dir, "cat code/* more/*; ls code"); got != "new\ndata\nmain\n" {
		t.Errorf("got %q", got)
	}
}

func TestAForgedArchiveCannotReachAnInput(t *testing.T) {
	f, dir, reset := newFiles(t)
	link := tar.Header{Typeflag: tar.TypeSymlink, Name: "link", Linkname: dir + "/code"}
	for name, entries := range map[string][]tar.Header{
		"a file through a link":    {link, {Name: "link/main"}},
		"a folder through a link":  {link, {Typeflag: tar.TypeDir, Name: "link/main"}},
		"a folder that turns link": {{Typeflag: tar.TypeDir, Name: "link"}, link},
		"a hard link through one":  {link, {Typeflag: tar.TypeLink, Name: "other", Linkname: dir + "/link/main"}},
	} {
		reset()
		sh(t, dir, "mkdir code; echo pinned > code/main")
		var forged bytes.Buffer
		archive := tar.NewWriter(&forged)
		for _, h := range append([]tar.Header{{Typeflag: tar.TypeDir}}, entries...) {
			h.Name, h.Mode = filepath.Join(dir, h.Name), 0o755
			check(t, archive.WriteHeader(&h))
		}
		check(t, archive.Close())
		if err := f.Load(&forged, []string{dir + "/code"}); err == nil || sh(t, dir, "cat code/main") != "pinned\n" {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestRefusals(t *testing.T) {
	f, dir, _ := newFiles(t)
	var saved bytes.Buffer
	check(t, f.Save(&saved, 1<<20))
	other, narrow := f, f
	other.Image, narrow.Folders = "two", f.Folders[:1]
	for want, f := range map[string]Files{"another image": other, "add --writable": narrow} {
		if err := f.Load(bytes.NewReader(saved.Bytes()), nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	sh(t, dir, "truncate -s 100G hole")
	if err := f.Save(io.Discard, 1<<20); !errors.Is(err, errTooLarge) {
		t.Errorf("a huge hole: %v", err)
	}
}

// testdata/v1.age holds /cloister-fixture/note. It must open for as long as version 1 is read.
func TestVersion1OpensOnlyAsDescribed(t *testing.T) {
	fixture, err := os.ReadFile("testdata/v1.age")
	check(t, err)
	type parts struct {
		manifest.Checkpoint
		owner  manifest.Bytes32
		shares map[manifest.Bytes32][]byte
	}
	open := func(change func(*parts)) ([]byte, error) {
		a, b := manifest.Bytes32{0xa}, manifest.Bytes32{0xb}
		p := parts{manifest.Checkpoint{
			Sandbox: manifest.Bytes32{1}, Manifest: manifest.Bytes32{3}, Version: 2, Recipients: []string{"age1reader"},
			Lineage: []manifest.Received{{Broker: a, Name: "salt", Version: 1}, {Broker: b, Name: "patients", Version: 3}},
		}, manifest.Bytes32{2}, map[manifest.Bytes32][]byte{a: []byte("a"), b: []byte("b")}}
		change(&p)
		key, err := wire.NewCheckpointKey(p.Checkpoint, p.owner, p.shares)
		check(t, err)
		plain, err := age.Decrypt(bytes.NewReader(fixture), key)
		if err != nil {
			return nil, err
		}
		return io.ReadAll(plain)
	}
	if plain, err := open(func(*parts) {}); err != nil || !bytes.Contains(plain, []byte("hello\n")) {
		t.Fatalf("got %q, %v", plain, err)
	}
	for name, change := range map[string]func(*parts){
		"sandbox":          func(p *parts) { p.Sandbox[0]++ },
		"version":          func(p *parts) { p.Version++ },
		"recipients":       func(p *parts) { p.Recipients = nil },
		"brokers":          func(p *parts) { p.Lineage = p.Lineage[:1] },
		"secret":           func(p *parts) { p.Lineage[0].Name = "lax" },
		"owner's share":    func(p *parts) { p.owner[0]++ },
		"a broker's share": func(p *parts) { p.shares[manifest.Bytes32{0xb}][0]++ },
	} {
		if _, err := open(change); err == nil {
			t.Errorf("it opens with another %s", name)
		}
	}
}
