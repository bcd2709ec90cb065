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

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// save writes entries such as "a/", "a/b" and "a/c -> b" as a guest's /out.
func save(t *testing.T, o *outputs, entries ...string) (warnings []string, err error) {
	t.Helper()
	o.warn = func(message string) { warnings = append(warnings, message) }
	for _, text := range append([]string{"./"}, entries...) {
		e := wire.Entry{Kind: manifest.File, Path: text}
		if name, target, ok := strings.Cut(text, " -> "); ok {
			e = wire.Entry{Kind: manifest.Link, Path: name, Target: target}
		} else if name, ok := strings.CutSuffix(text, "/"); ok {
			e = wire.Entry{Kind: manifest.Folder, Path: name}
		}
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
		"file": true, "./sub/file": true, "../file": true, "..": true, "../d/../d/file": false,
		"/etc/passwd": false, "../..": false, "../../secret": false,
		"up/../secret":   false, // looks inside, but up is a link
		"../mine/secret": false, // by way of the user's own link
	} {
		dir := t.TempDir()
		check(t, os.Symlink(t.TempDir(), filepath.Join(dir, "mine")))
		warnings, err := save(t, &outputs{dir: dir}, "d/", "d/up -> ..", "d/z -> "+target)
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
	_, err := save(t, &outputs{dir: dir}, "folder/", "folder/sub/", "folder/victim", "hard", "soft")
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
	o := &outputs{dir: dir}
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
	warnings, err := save(t, &outputs{dir: dir, partial: true}, "a/", "a/rows.csv", "b -> a/rows.csv.partial")
	if want := []string{"a", "a/rows.csv.partial", "b.partial"}; err != nil || !slices.Equal(list(t, dir), want) || len(warnings) != 1 {
		t.Errorf("got %q, %q, %v; want %q and a warning", list(t, dir), warnings, err, want)
	}
}

func TestWarningsAreBounded(t *testing.T) {
	warnings, err := save(t, &outputs{dir: t.TempDir()}, slices.Repeat([]string{"\x1b[2J -> /"}, 1000)...)
	if err != nil || len(warnings) != maxWarnings+1 || strings.Contains(warnings[0], "\x1b") || !strings.HasPrefix(warnings[maxWarnings], "990 more") {
		t.Errorf("got %q, %v", warnings, err)
	}
}
