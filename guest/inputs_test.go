//go:build linux && amd64

package guest

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

var chosen = time.Date(2011, 2, 3, 4, 5, 6, 789, time.UTC)

// offer commits to one tree and sends another, as a changed client can. Each file holds content.
func offer(t *testing.T, committed, sent []wire.Entry, content []byte) *session {
	s, owner := newSession(t, new(manifest.Manifest))
	walk := func(entries []wire.Entry, visit wire.Visitor) error {
		for _, e := range entries {
			check(t, visit(e, io.LimitReader(bytes.NewReader(content), e.Size)))
		}
		return nil
	}
	var tree manifest.Tree
	var attributes wire.Attributes
	check(t, walk(committed, wire.Digesting(&tree, func(e wire.Entry, _ io.Reader) error { attributes.Add(e); return nil })))
	d := s.job.Disclosure
	s.manifest.Inputs = []manifest.Input{{Name: d.Commit("in"), Content: d.Commit(tree.Sum()), Attributes: d.Commit(attributes.Sum())}}
	check(t, owner.SendTree(func(send wire.Visitor) error { return walk(sent, send) }))
	return s
}

// unpacked returns the mode and the year of each of names, below the input.
func unpacked(t *testing.T, s *session, names ...string) (string, error) {
	dir := t.TempDir()
	t.Cleanup(func() { _ = os.Chmod(dir+"/in", 0o700) })
	if err := s.receiveInputs(dir, os.Getuid(), os.Getgid()); err != nil {
		return "", err
	}
	var all []string
	for _, name := range names {
		info, err := os.Lstat(filepath.Join(dir, "in", name))
		check(t, err)
		at := info.ModTime().UTC()
		all = append(all, fmt.Sprintf("%o %d.%d", info.Mode().Perm(), at.Year(), at.Nanosecond()))
	}
	return strings.Join(all, ", "), nil
}

func TestModesAndTimesAreCommittedToOrFixed(t *testing.T) {
	tree := func(change func(*wire.Entry)) []wire.Entry {
		entries := []wire.Entry{
			{Kind: manifest.Folder, Path: ".", Mode: 0o555, ModTime: chosen}, {Kind: manifest.File, Path: "a", ModTime: chosen},
			{Kind: manifest.Link, Path: "l", Target: "a", ModTime: chosen}, {Kind: manifest.Executable, Path: "x", Mode: 0o510, ModTime: chosen},
		}
		change(&entries[1])
		return entries
	}
	same := tree(func(*wire.Entry) {})
	const fixed = "755 2000.0, 644 2000.0, 777 2000.0, 755 2000.0"
	for name, c := range map[string]struct {
		sent          []wire.Entry
		change        func(*session)
		want, refusal string
	}{
		"carried":            {sent: same, want: "555 2011.789, 0 2011.789, 777 2011.789, 510 2011.789"},
		"another mode":       {sent: tree(func(e *wire.Entry) { e.Mode = 0o400 }), refusal: "permission bits and times are not"},
		"another time":       {sent: tree(func(e *wire.Entry) { e.ModTime = chosen.Add(1) }), refusal: "permission bits and times are not"},
		"no opening":         {sent: same, change: func(s *session) { s.manifest.Inputs[0].Attributes[0]++ }, refusal: "permission bits and times are not"},
		"no commitment":      {sent: same, change: func(s *session) { s.manifest.Inputs[0].Attributes = manifest.Commitment{} }, want: fixed},
		"a broker restricts": {sent: same, change: func(s *session) { s.released.fixedAttributes = true }, want: fixed},
	} {
		s := offer(t, same, c.sent, nil)
		if c.change != nil {
			c.change(s)
		}
		got, err := unpacked(t, s, ".", "a", "l", "x")
		if wantRefusal(t, err, c.refusal); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestOnlyWhatIsInsideASealedFolderEscapesFixing(t *testing.T) {
	archive := archived(t, tar.Header{Name: "scan", Mode: 0o4440, ModTime: chosen, Format: tar.FormatPAX})
	for want, c := range map[string]struct{ folder, fixed bool }{
		"400 2011.789": {}, "644 2000.0": {fixed: true},
		"755 2011.789, 440 2011.789": {folder: true}, "755 2000.0, 440 2011.789": {folder: true, fixed: true},
	} {
		file, key := encrypted(t, archive)
		outer := []wire.Entry{{Kind: manifest.File, Path: ".", Size: int64(len(file)), Mode: 0o400, ModTime: chosen}}
		s, names := offer(t, outer, outer, file), []string{"."}
		s.manifest.Inputs[0].Sealed = manifest.Sealing{Key: "k", Folder: c.folder}
		if s.released = (released{inputKeys: map[int][]byte{0: key}, fixedAttributes: c.fixed}); c.folder {
			names = append(names, "scan")
		}
		if got, err := unpacked(t, s, names...); err != nil || got != want {
			t.Errorf("%+v: got %s, %v, want %s", c, got, err, want)
		}
	}
}

func TestTheAgentRefusesALinkThatLeaves(t *testing.T) {
	const leaves = `the link "b.txt" leads outside`
	for target, want := range map[string]string{"/run/secrets/salt": leaves, "../code.py": leaves, "z/up/../code.py": leaves, "z/up/z/../a": ""} {
		entries := []wire.Entry{
			{Kind: manifest.Folder, Path: ".", Mode: 0o700}, {Kind: manifest.Link, Path: "b.txt", Target: target},
			{Kind: manifest.Folder, Path: "z", Mode: 0o700}, {Kind: manifest.Link, Path: "z/up", Target: ".."},
		}
		_, err := unpacked(t, offer(t, entries, entries, nil))
		wantRefusal(t, err, want)

		m := merger{to: filepath.Join(t.TempDir(), "copy")}
		for _, e := range entries {
			check(t, m.add(e, nil))
		}
		wantRefusal(t, m.placeLinks(), want)
		if _, err := os.Lstat(m.to + "/b.txt"); (err == nil) != (want == "") {
			t.Errorf("%s: after a copy, the link gives %v", target, err)
		}
	}
}
