package launcher

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

var written = time.Date(2020, 2, 3, 4, 5, 6, 7, time.UTC)

// save writes entries such as "a/", "a/b" and "a/c -> b" into dir, as a guest's /out.
func save(t *testing.T, dir string, o outputs, entries ...string) (warnings []string, err error) {
	t.Helper()
	o.name, o.warn = ".", func(message string) { warnings = append(warnings, message) }
	check(t, o.open(dir, dir))
	for _, text := range append([]string{"./"}, entries...) {
		e := wire.Entry{Kind: manifest.File, Path: text}
		if name, target, ok := strings.Cut(text, " -> "); ok {
			e = wire.Entry{Kind: manifest.Link, Path: name, Target: target}
		} else if name, ok := strings.CutSuffix(text, "/"); ok {
			e = wire.Entry{Kind: manifest.Folder, Path: name}
		}
		e.Mode, e.ModTime = map[manifest.Kind]fs.FileMode{manifest.File: 0o664, manifest.Folder: 0o755}[e.Kind], written
		check(t, o.write(e, strings.NewReader("from the guest")))
	}
	err = o.finish()
	return warnings, err
}

func list(t *testing.T, dir string) (names []string) {
	t.Helper()
	check(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, _ fs.DirEntry, err error) error {
		names = append(names, name)
		return err
	}))
	return names[1:]
}

func TestLinksStayInside(t *testing.T) {
	for target, kept := range map[string]bool{
		"file": true, "./sub/file": true, "../file": true, "..": true, "../d/../d/file": true,
		"/etc/passwd": false, "../..": false, "../../secret": false,
		"up/../secret":   false, // looks inside, but up is a link
		"../mine/secret": false, // by way of the user's own link
	} {
		dir := t.TempDir()
		check(t, os.Symlink(t.TempDir(), filepath.Join(dir, "mine")))
		warnings, err := save(t, dir, outputs{merge: true}, "d/", "d/up -> ..", "d/z -> "+target)
		check(t, err)
		got, _ := os.Readlink(filepath.Join(dir, "d/z"))
		if (got == target) != kept || (len(warnings) == 0) != kept {
			t.Errorf("a link to %q: saved as %q with warnings %q; want kept = %v", target, got, warnings, kept)
		}
	}
}

func TestNothingIsWrittenThroughALinkAlreadyThere(t *testing.T) {
	dir, outside := t.TempDir(), t.TempDir()
	victim := filepath.Join(outside, "victim")
	check(t, errors.Join(
		os.WriteFile(victim, []byte("untouched"), 0o644), os.Symlink(outside, filepath.Join(dir, "folder")),
		os.Symlink(victim, filepath.Join(dir, "soft")), os.Link(victim, filepath.Join(dir, "hard")),
	))
	_, err := save(t, dir, outputs{merge: true}, "folder/", "folder/sub/", "folder/victim", "hard", "soft")
	if err == nil || !strings.Contains(err.Error(), "is in the way") {
		t.Errorf("got %v", err)
	}
	if data, _ := os.ReadFile(victim); string(data) != "untouched" || len(list(t, outside)) != 1 {
		t.Errorf("outside now has %q, and the victim holds %q", list(t, outside), data)
	}
	for _, name := range []string{"hard", "soft"} {
		if data, _ := os.ReadFile(filepath.Join(dir, name)); string(data) != "from the guest" {
			t.Errorf("%s was lost along with the folder: %q", name, data)
		}
	}
}

func TestAFileCutShortNeverAppears(t *testing.T) {
	dir := t.TempDir()
	check(t, os.WriteFile(filepath.Join(dir, "old"), []byte("yesterday's"), 0o644))
	o := &outputs{name: ".", merge: true}
	check(t, o.open(dir, dir))
	for _, name := range []string{"new", "old"} {
		check(t, o.write(wire.Entry{Kind: manifest.File, Path: name}, io.MultiReader(strings.NewReader("half"), iotest.ErrReader(errGuestGone))))
	}
	data, _ := os.ReadFile(filepath.Join(dir, "old"))
	if err := o.finish(); !errors.Is(err, errGuestGone) || string(data) != "yesterday's" || len(list(t, dir)) != 1 {
		t.Errorf("got %v, files %q, and old holds %q", err, list(t, dir), data)
	}
}

func TestAKilledWorkloadsFilesAreMarked(t *testing.T) {
	dir := t.TempDir()
	warnings, err := save(t, dir, outputs{partial: true}, "a/", "a/rows.csv", "b -> a/rows.csv.partial")
	if want := []string{"a", "a/rows.csv.partial", "b.partial"}; err != nil || !slices.Equal(list(t, dir), want) || len(warnings) != 1 {
		t.Errorf("got %q, %q, %v; want %q and a warning", list(t, dir), warnings, err, want)
	}
}

func TestWarningsAreBounded(t *testing.T) {
	warnings, err := save(t, t.TempDir(), outputs{}, slices.Repeat([]string{"\x1b[2J -> /"}, 1000)...)
	if err != nil || len(warnings) != maxLeftOut+1 || strings.Contains(warnings[0], "\x1b") || !strings.HasPrefix(warnings[maxLeftOut], "990 more") {
		t.Errorf("got %q, %v", warnings, err)
	}
}

func TestMarkingALinkDoesNotLeadAnotherOutside(t *testing.T) {
	dir := t.TempDir()
	// Once marked, "u" has the name through which "z" climbs.
	_, err := save(t, dir, outputs{partial: true}, "a/", "a/b/", "u -> .", "u.partial -> a/b", "z -> u.partial/../secret")
	if _, statErr := os.Lstat(filepath.Join(dir, "z.partial")); err != nil || statErr == nil {
		t.Errorf("got %q, %v", list(t, dir), err)
	}
}

func TestLongNamesAndPathsAreDelivered(t *testing.T) {
	dir, long := filepath.Join(t.TempDir(), strings.Repeat("o", 200)), strings.Repeat("n", 255)
	check(t, os.Mkdir(dir, 0o700))
	var entries []string
	for depth := 1; depth <= 15; depth++ {
		entries = append(entries, strings.Repeat(long+"/", depth))
	}
	deep := entries[14] + strings.Repeat("f", 150)
	_, err := save(t, dir, outputs{partial: true}, append(entries, deep, "o"+long[1:], "o"+long[2:]+"x")...)
	check(t, err)
	root, err := os.OpenRoot(dir)
	check(t, err)
	defer func() { _ = root.Close() }()
	top, _ := filepath.Glob(filepath.Join(dir, "o*.partial"))
	if _, err := root.Stat(deep + ".partial"); err != nil || len(top) != 2 {
		t.Errorf("the deep file: %v; the long names: %q", withoutPath(err), top)
	}
}

func TestResultsKeepTheirAttributesAndArePrivate(t *testing.T) {
	for folder, want := range map[fs.FileMode][3]fs.FileMode{0o700: {0o755, 0o664, 0o664}, 0o755: {0o700, 0o664, 0o600}} {
		dir := t.TempDir()
		check(t, os.Chmod(dir, folder))
		_, err := save(t, dir, outputs{}, "d/", "d/inner", "top")
		check(t, err)
		for i, name := range []string{"d", "d/inner", "top"} {
			info, err := os.Stat(filepath.Join(dir, name))
			if check(t, err); info.Mode().Perm() != want[i] || !info.ModTime().Equal(written) {
				t.Errorf("in a folder of mode %o, %s has %v and %v", folder, name, info.Mode(), info.ModTime())
			}
		}
	}
}

func TestNothingIsReplacedOrAddedToUnasked(t *testing.T) {
	dir := t.TempDir()
	check(t, errors.Join(os.Mkdir(filepath.Join(dir, ".git"), 0o755), os.WriteFile(filepath.Join(dir, "a"), nil, 0o644), os.WriteFile(filepath.Join(dir, "b"), nil, 0o644)))
	_, err := save(t, dir, outputs{}, ".git/", ".git/hook", "a", "b -> new", "new")
	a, _ := os.ReadFile(filepath.Join(dir, "a"))
	b, _ := os.ReadFile(filepath.Join(dir, "b"))
	if !errors.Is(err, errInTheWay) || len(a)+len(b) > 0 || !slices.Equal(list(t, dir), []string{".git", "a", "b", "new"}) {
		t.Errorf("got %v, and %q with %q and %q", err, list(t, dir), a, b)
	}
}
