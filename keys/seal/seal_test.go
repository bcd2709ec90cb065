package seal

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"filippo.io/age"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

var (
	identity = must(age.GenerateX25519Identity())
	sealer   = Sealer{Key: Key{KeyID{manifest.Bytes32{1}, "données", 7}, identity.Recipient()}}
)

func open(file []byte) *Plain { return must(must(Read(bytes.NewReader(file))).Open(identity)) }

func digest(tb testing.TB, walk func(wire.Visitor) error) string {
	var tree manifest.Tree
	check(tb, walk(wire.Digesting(&tree, func(wire.Entry, io.Reader) error { return nil })))
	return tree.Sum()
}

func digestOf(tb testing.TB, path string) string {
	return digest(tb, func(v wire.Visitor) error { return wire.Walk(path, v) })
}

func TestAFileKeepsItsLabelAndSize(t *testing.T) {
	for _, size := range []int{0, 1, 64 << 10, 64<<10 + 1, 640 << 10} {
		var file bytes.Buffer
		plain := bytes.Repeat([]byte{'x'}, size)
		check(t, sealer.Stream(&file, bytes.NewReader(plain)))
		h := must(ParseHeader(file.Bytes()))
		if h.Key != sealer.Key.KeyID || h.Folder || h.PlainSize(int64(file.Len())) != int64(size) || !bytes.Equal(must(io.ReadAll(open(file.Bytes()))), plain) {
			t.Errorf("%d bytes: the label is %+v and the size %d", size, h.Label, h.PlainSize(int64(file.Len())))
		}
	}
}

func TestAFolderArrivesAsItWas(t *testing.T) {
	t.Chdir(t.TempDir())
	long := "in/" + strings.Repeat("long", 50)
	check(t, errors.Join(
		os.MkdirAll("in/a/empty", 0o755), os.WriteFile("in/a/tool", []byte("#!"), 0o755), os.WriteFile("in/a.txt", []byte("x"), 0o644),
		os.WriteFile("in/\xff\n-", nil, 0o644), os.WriteFile(long, nil, 0o644), os.Symlink("../a.txt", "in/a/link"),
	))
	for i := range 300 {
		check(t, os.WriteFile(filepath.Join("in/a", string(rune(0x100+i))), []byte("x"), 0o644))
	}
	when := time.Unix(1e9, 123456789)
	check(t, errors.Join(os.Symlink("a/../a.txt", "in/via"), os.Chtimes("in/a/tool", when, when), os.Chtimes("in/a/empty", when, when), os.Chmod("in/a/empty", 0o550)))
	var file bytes.Buffer
	check(t, sealer.Path(&file, "in"))
	check(t, open(file.Bytes()).Save("out", func(m string) { t.Error(m) }))
	inGuest := digest(t, func(v wire.Visitor) error { return wire.ReadTar(open(file.Bytes()), 1<<20, v) })
	if want := digestOf(t, "in"); digestOf(t, "out") != want || inGuest != want {
		t.Error("the folder changed on its way")
	}
	for _, name := range []string{"/a/tool", "/a/empty"} {
		if info := must(os.Stat("out" + name)); info.Mode() != must(os.Stat("in"+name)).Mode() || !info.ModTime().Equal(when) {
			t.Errorf("%s is %v, of %v", name, info.Mode(), info.ModTime())
		}
	}
	// Each small file takes a page.
	if room := must(ParseHeader(file.Bytes())).PlainSize(int64(file.Len())); room != 2<<20 {
		t.Errorf("it is said to need %d bytes", room)
	}
	if mode := must(os.Stat("out")).Mode(); mode.Perm() != 0o700 {
		t.Errorf("the plaintext is %v", mode)
	}
}

func TestHalfASourceNeverOpens(t *testing.T) {
	var file bytes.Buffer
	broken := errors.New("broken")
	if err := sealer.Stream(&file, io.MultiReader(bytes.NewReader(make([]byte, mib)), iotest.ErrReader(broken))); !errors.Is(err, broken) {
		t.Fatal(err)
	}
	dir := t.TempDir()
	if err := open(file.Bytes()).Save(filepath.Join(dir, "out"), nil); err == nil || len(must(os.ReadDir(dir))) > 0 {
		t.Errorf("got %v, and %v", err, must(os.ReadDir(dir)))
	}
}

func TestHostileArchives(t *testing.T) {
	link := func(name, target string) tar.Header {
		return tar.Header{Name: name, Typeflag: tar.TypeSymlink, Linkname: target}
	}
	for name, c := range map[string]struct {
		entries []tar.Header
		// want is an error, or else the last entry is kept or left out.
		want string
		kept bool
	}{
		"a file":             {entries: []tar.Header{{Name: "out/f", Mode: 0o6777}}, kept: true},
		"a link inside":      {entries: []tar.Header{link("out/l", "../stdout")}, kept: true},
		"a parent":           {entries: []tar.Header{{Name: "../f"}}, want: "plain relative path"},
		"an absolute path":   {entries: []tar.Header{{Name: "/f"}}, want: "plain relative path"},
		"through a link":     {entries: []tar.Header{link("l", "out"), {Name: "l/f"}}, want: "not inside a folder"},
		"over a link":        {entries: []tar.Header{link("l", "f"), {Name: "l"}}, want: "exists"},
		"twice":              {entries: []tar.Header{{Name: "f"}, {Name: "f"}}, want: "exists"},
		"a link outside":     {entries: []tar.Header{link("out/l", "../../f")}},
		"an absolute link":   {entries: []tar.Header{link("l", "/f")}},
		"a link over a link": {entries: []tar.Header{link("out/up", ".."), link("out/l", "up/../f")}},
		"a hard link":        {entries: []tar.Header{{Name: "l", Typeflag: tar.TypeLink, Linkname: "../f"}}},
		"a pipe":             {entries: []tar.Header{{Name: "p", Typeflag: tar.TypeFifo}}},
		"a false size":       {entries: []tar.Header{{Name: "f", Size: 1 << 50}}, want: "unexpected EOF"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			// This is the form of a run's output.
			var file bytes.Buffer
			sealed := must(age.Encrypt(&file, identity.Recipient()))
			w := tar.NewWriter(sealed)
			check(t, w.WriteHeader(&tar.Header{Name: "out/", Typeflag: tar.TypeDir, Mode: 0o700, PAXRecords: map[string]string{"comment": "cloister output v1"}}))
			for _, h := range c.entries {
				check(t, w.WriteHeader(&h))
			}
			must(sealed.Write(make([]byte, 100<<10)))
			check(t, sealed.Close())

			warned := false
			err := open(file.Bytes()).Save("result", func(string) { warned = true })
			if c.want != "" {
				if left := must(os.ReadDir(".")); err == nil || !strings.Contains(err.Error(), c.want) || len(left) > 0 {
					t.Errorf("got %v and %v, want %q", err, left, c.want)
				}
				return
			}
			info, absent := os.Lstat("result/" + c.entries[len(c.entries)-1].Name)
			if (err == nil) != c.kept || errors.Is(err, ErrIncomplete) == c.kept || (absent == nil) != c.kept || warned == c.kept || c.kept && info.Mode()&os.ModeSetuid != 0 {
				t.Errorf("got %v; warned %v; %v", err, warned, absent)
			}
			if err := open(file.Bytes()[:file.Len()-1]).Save("cut", func(string) {}); err == nil || errors.Is(err, ErrIncomplete) {
				t.Error("a file that is cut in its padding was opened")
			}
		})
	}
}

func TestASparseFileIsNoFile(t *testing.T) {
	h := &tar.Header{Typeflag: tar.TypeReg, Name: "f", Size: 1 << 50, PAXRecords: map[string]string{"GNU.sparse.major": "1"}}
	if e := wire.TarEntry(h); e.Kind != wire.Skipped {
		t.Errorf("got %+v", e)
	}
}

func TestHeaders(t *testing.T) {
	var file bytes.Buffer
	check(t, sealer.Stream(&file, strings.NewReader("x")))
	text := file.String()
	label := "-> cloister/v1 " + strings.Join(sealer.Key.words(), " ") + " file\n\n"
	for want, text := range map[string]string{
		"not written by":    strings.Replace(text, label, "", 1) + "\n" + label,
		"two labels":        strings.Replace(text, label, label+label, 1),
		"reads cloister/v1": strings.Replace(text, "cloister/v1", "cloister/v2", 1),
		"is damaged":        strings.Replace(text, " file\n", " folder -1\n", 1),
		"cut short":         text[:strings.Index(text, "\n---")],
	} {
		if _, err := ParseHeader([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestKeysAsEditorsSaveThem(t *testing.T) {
	path := filepath.Join(t.TempDir(), "key")
	for _, save := range []func(string) string{
		func(line string) string { return "\ufeff" + line + " \r\n\r\n" },
		func(line string) string {
			return "\xff\xfe" + strings.Join(strings.Split(line+"\r\n", ""), "\x00") + "\x00"
		},
	} {
		check(t, os.WriteFile(path, []byte(save(sealer.Key.String())), 0o600))
		if key := must(ReadKey(path)); key.KeyID != sealer.Key.KeyID {
			t.Errorf("got %v", key)
		}
		check(t, os.WriteFile(path, []byte(save("# created\r\n"+identity.String())), 0o600))
		must(ReadIdentities(path))
	}
}

func TestVersion1StillOpens(t *testing.T) {
	const dir = "testdata/v1/"
	f := must(Read(bytes.NewReader(must(os.ReadFile(dir + "folder.age")))))
	out := filepath.Join(t.TempDir(), "out")
	check(t, must(f.Open(must(ReadIdentities(dir+"identity.txt"))...)).Save(out, nil))
	if text := must(os.ReadFile(filepath.Join(out, "hello.txt"))); string(text) != "hello\n" || f.Header.Key != must(ReadKey(dir+"key.pub")).KeyID {
		t.Errorf("got %q under %+v", text, f.Header.Key)
	}
}

type zeros struct{}

func (zeros) Read(p []byte) (int, error) { return len(p), nil }

func TestSealingHoldsNoFileInMemory(t *testing.T) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	check(t, sealer.Stream(io.Discard, io.LimitReader(zeros{}, 64*mib)))
	if runtime.ReadMemStats(&after); after.TotalAlloc-before.TotalAlloc > 4*mib {
		t.Errorf("sealing 64M took %d bytes", after.TotalAlloc-before.TotalAlloc)
	}
}
