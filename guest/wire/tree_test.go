//go:build unix

package wire

import (
	"archive/tar"
	"bytes"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cloister/cloister/attest/manifest"
)

// encode sends entries as they are, however wrong.
func encode(t testing.TB, entries ...Entry) *bytes.Buffer {
	t.Helper()
	var buf bytes.Buffer
	err := NewConn(&buf).SendTree(func(send Visitor) error {
		for _, e := range entries {
			if err := send(e, bytes.NewReader(make([]byte, min(max(e.Size, 0), 1<<20)))); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	return &buf
}

func folder(path string) Entry        { return Entry{Kind: manifest.Folder, Path: path} }
func file(path string, n int64) Entry { return Entry{Kind: manifest.File, Path: path, Size: n} }
func link(path, target string) Entry  { return Entry{Kind: manifest.Link, Path: path, Target: target} }

func ignore(Entry, io.Reader) error { return nil }

func TestTreeSurvivesTheTrip(t *testing.T) {
	dir := t.TempDir()
	for _, err := range []error{
		os.MkdirAll(filepath.Join(dir, "a", "empty"), 0o755),
		os.WriteFile(filepath.Join(dir, "a", "ré sumé"), bytes.Repeat([]byte{0, 255}, 100000), 0o644),
		os.WriteFile(filepath.Join(dir, "a.b"), nil, 0o755), // sorts between "a" and "a/"
		os.WriteFile(filepath.Join(dir, "latin\xe9"), []byte("x"), 0o644),
		os.Symlink("/etc/passwd", filepath.Join(dir, "link")),
		syscall.Mkfifo(filepath.Join(dir, "pipe"), 0o644),
	} {
		if err != nil {
			t.Fatal(err)
		}
	}
	var buf bytes.Buffer
	var sent, received manifest.Tree
	if err := NewConn(&buf).SendTree(func(send Visitor) error { return Walk(dir, Digesting(&sent, send)) }); err != nil {
		t.Fatal(err)
	}
	var got []Entry
	err := NewConn(&buf).ReceiveTree(1<<20, Digesting(&received, func(e Entry, _ io.Reader) error {
		e.Mode, e.ModTime = 0, time.Time{}
		got = append(got, e)
		return nil
	}))
	want := []Entry{
		folder("."), folder("a"), folder("a/empty"), file("a/ré sumé", 200000), {Kind: manifest.Executable, Path: "a.b"},
		file("latin\xe9", 1), link("link", "/etc/passwd"), {Kind: Skipped, Path: "pipe", Target: "it is not a file, folder or link"},
	}
	if err != nil || !slices.Equal(got, want) || sent.Sum() != received.Sum() {
		t.Errorf("got %v, %v, digest %s\nwant %v, digest %s", got, err, received.Sum(), want, sent.Sum())
	}
}

func TestModesAndTimesSurviveTheTripAndATar(t *testing.T) {
	dir, when := t.TempDir(), time.Date(1969, 2, 3, 4, 5, 6, 123456789, time.UTC)
	name := filepath.Join(dir, "a")
	for _, err := range []error{
		os.WriteFile(name, nil, 0o600), os.Chmod(name, 0o751|os.ModeSetuid|os.ModeSetgid), os.Chtimes(name, when, when),
		os.Chmod(dir, 0o750|os.ModeSticky), os.Chtimes(dir, when, when),
	} {
		if err != nil {
			t.Fatal(err)
		}
	}
	var buf bytes.Buffer
	if err := NewConn(&buf).SendTree(func(send Visitor) error { return Walk(dir, send) }); err != nil {
		t.Fatal(err)
	}
	var got []Entry
	err := NewConn(&buf).ReceiveTree(1<<20, func(e Entry, _ io.Reader) error {
		var archive bytes.Buffer
		h := TarHeader(e)
		h.Mode |= 0o7000
		err := tar.NewWriter(&archive).WriteHeader(h)
		if err == nil {
			h, err = tar.NewReader(&archive).Next()
			got = append(got, TarEntry(h))
		}
		return err
	})
	want := []Entry{{Kind: manifest.Folder, Path: ".", Mode: 0o750, ModTime: when}, {Kind: manifest.Executable, Path: "a", Mode: 0o751, ModTime: when}}
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v\nwant %v", got, err, want)
	}
}

func TestLinksThatLeave(t *testing.T) {
	var links Links
	for _, e := range []Entry{
		folder("."), folder("a"), folder("a/b"), link("a/b/top", "../.."), link("a/down", "b"), link("etc", "/etc"), link("loop", "loop"),
	} {
		links.Add(e)
	}
	for target, want := range map[string]bool{
		"x": false, ".": false, "..": false, "../x": false, "b/../../x": false, "down/../..": false, "b/top/a//../x": false, "../loop": false, "..x": false,
		"/a": true, "../..": true, "../../a": true, "b/top/..": true, "down/top/../x": true, "missing/../x": true, "../etc/..": true, "../loop/..": true,
	} {
		if got := links.Leaves(link("a/link", target)); got != want {
			t.Errorf("a/link -> %s: leaves is %t", target, got)
		}
	}
}

func TestWalkSkipsWhatReceiveTreeWouldRefuse(t *testing.T) {
	dir := t.TempDir()
	if err := os.MkdirAll(dir+strings.Repeat("/d", maxDepth+5), 0o755); err != nil {
		t.Fatal(err)
	}
	var buf bytes.Buffer
	if err := NewConn(&buf).SendTree(func(send Visitor) error { return Walk(dir, send) }); err != nil {
		t.Fatal(err)
	}
	var last Entry
	err := NewConn(&buf).ReceiveTree(1<<20, func(e Entry, _ io.Reader) error { last = e; return nil })
	if err != nil || last.Kind != Skipped || strings.Count(last.Path, "d") != maxDepth+1 {
		t.Errorf("got %v, ending with %v", err, last)
	}
}

func TestWalkNoticesAFileThatShrinks(t *testing.T) {
	name := filepath.Join(t.TempDir(), "log")
	if err := os.WriteFile(name, []byte("twelve bytes"), 0o644); err != nil {
		t.Fatal(err)
	}
	err := Walk(name, Digesting(new(manifest.Tree), func(Entry, io.Reader) error { return os.Truncate(name, 3) }))
	if err == nil || !strings.Contains(err.Error(), "shrank") {
		t.Errorf("got %v", err)
	}
}

func TestReceiveTreeRefusesHostileTrees(t *testing.T) {
	many := []Entry{folder(".")}
	for i := range 2000 {
		many = append(many, file(strings.Repeat("a", i+1), 0))
	}
	root := folder(".")
	for name, c := range map[string]struct {
		entries []Entry
		want    string
	}{
		"parent":               {[]Entry{root, file("../x", 0)}, "not a plain relative path"},
		"parent later":         {[]Entry{root, folder("a"), file("a/../../x", 0)}, "not a plain relative path"},
		"absolute":             {[]Entry{root, file("/etc/passwd", 0)}, "not a plain relative path"},
		"NUL":                  {[]Entry{root, file("a\x00b", 0)}, "not a plain relative path"},
		"second root":          {[]Entry{root, root}, "not a plain relative path"},
		"through a link":       {[]Entry{root, link("a", "/etc"), file("a/passwd", 0)}, "not inside a folder"},
		"no folder":            {[]Entry{root, file("a/b", 0)}, "not inside a folder"},
		"below a file":         {[]Entry{file(".", 0), file("a", 0)}, "not inside a folder"},
		"link over folder":     {[]Entry{root, folder("a"), link("a", "/")}, "repeated or out of order"},
		"out of order":         {[]Entry{root, file("b", 0), file("a", 0)}, "repeated or out of order"},
		"root is a link":       {[]Entry{link(".", "/")}, "does not start with"},
		"no root":              {[]Entry{file("a", 0)}, "does not start with"},
		"empty":                {nil, "malformed"},
		"device":               {[]Entry{root, {Kind: 'c', Path: "sda"}}, "malformed"},
		"negative size":        {[]Entry{root, file("a", -1)}, "malformed"},
		"folder with data":     {[]Entry{root, {Kind: manifest.Folder, Path: "a", Size: 1}}, "malformed"},
		"set-id":               {[]Entry{root, {Kind: manifest.Executable, Path: "a", Mode: 0o4755}}, "mode that cannot be carried"},
		"mode of another kind": {[]Entry{root, {Kind: manifest.File, Path: "a", Mode: 0o755}}, "mode that cannot be carried"},
		"long path":            {[]Entry{root, file(strings.Repeat("a", maxPath+1), 0)}, "too long"},
		"sparse":               {[]Entry{root, file("a", 1<<40)}, "past the disk limit"},
		"hard links":           {[]Entry{root, file("a", 600<<10), file("b", 600<<10)}, "past the disk limit"},
		"too many":             {many, "more than 1280 files"},
	} {
		if err := NewConn(encode(t, c.entries...)).ReceiveTree(1<<20, ignore); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: got %v, want %q", name, err, c.want)
		}
	}
}

func TestReceiveTreeNoticesACutAnywhere(t *testing.T) {
	whole := encode(t, folder("."), file("a", 20), link("b", "a")).Bytes()
	for n := range whole {
		if err := NewConn(bytes.NewBuffer(whole[:n:n])).ReceiveTree(1<<20, ignore); err == nil {
			t.Errorf("the first %d of %d bytes pass as a tree", n, len(whole))
		}
	}
}
