package image

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/guest/wire"
	it "github.com/cloister/cloister/launcher/image/internal/imagetest"
)

func diskOf(t *testing.T, layers ...[]it.Member) *Disk {
	var tars []io.Reader
	for _, members := range layers {
		tars = append(tars, bytes.NewReader(it.Tar(t, members...)))
	}
	d, err := Build(t.Context(), filepath.Join(t.TempDir(), "disk"), wire.ImageConfig{Cmd: []string{"sh"}, UID: 7}, tars...)
	it.Must(t, err)
	return d
}

// oddBase has all that a disk can hold.
func oddBase() []it.Member {
	members := []it.Member{
		it.Dir("usr"), it.Dir("usr/lib"), it.Symlink("lib", "usr/lib"), it.File("usr/lib/old.py", "old"), it.File("empty", ""),
		it.File("big", it.Noise(9000)).With(func(h *tar.Header) { h.Uid, h.Gid, h.Mode, h.ModTime = 3, 4, 0o4750, time.Unix(5, 6) }),
		it.Link("usr/hard", "big"), it.Special("pipe", tar.TypeFifo), it.Symlink("long", strings.Repeat("x", 4090)), it.File("-", "-"),
	}
	for i := range 300 {
		members = append(members, it.File(fmt.Sprintf("many/%040d", i), "x"))
	}
	return members
}

func installing(t *testing.T, members ...it.Member) func(io.Writer) error {
	return func(w io.Writer) error {
		_, err := w.Write(it.Tar(t, members...))
		return err
	}
}

func TestExtendKeepsAllOfItsBase(t *testing.T) {
	base := diskOf(t, oddBase())
	got, err := (&Store{Dir: t.TempDir()}).Extend(t.Context(), base, Extension{})
	if it.Must(t, err); got.RootHash != base.RootHash {
		t.Errorf("got %s, want %s", got.RootHash, base.RootHash)
	}
}

func TestExtendKeepsOnlyContentAndTheRightToExecute(t *testing.T) {
	src := t.TempDir()
	it.Must(t, errors.Join(os.WriteFile(src+"/main.py", []byte("mine"), 0o600), os.Symlink("main.py", src+"/link"), os.Mkdir(src+"/sub", 0o700)))
	got, err := (&Store{Dir: t.TempDir()}).Extend(t.Context(), diskOf(t, oddBase()), Extension{
		Install: installing(t,
			it.Dir("lib"), it.File("lib/.wh.old.py", ""), it.File("app/main.py", "theirs"),
			it.File("lib/tool", "tool").With(func(h *tar.Header) { h.Mode, h.Uid = 0o6777, 1000 }),
		),
		Copies: []Copy{{Path: src}, {Path: src + "/link", To: "/lib/"}},
	})
	it.Must(t, err)
	plain := func(m it.Member, mode int64) it.Member {
		return m.With(func(h *tar.Header) { h.Mode, h.ModTime = mode, time.Unix(0, 0) })
	}
	want := diskOf(t, oddBase(), []it.Member{
		it.File("usr/lib/.wh.old.py", ""), plain(it.File("usr/lib/tool", "tool"), 0o755), plain(it.File("usr/lib/link", "mine"), 0o644),
		plain(it.File("app/main.py", "mine"), 0o644), plain(it.Symlink("app/link", "main.py"), 0o777), plain(it.Dir("app/sub"), 0o755),
	})
	if got.RootHash != want.RootHash {
		t.Errorf("got %s, want %s", got.RootHash, want.RootHash)
	}
}

func TestExtendRefuses(t *testing.T) {
	store, base, src := &Store{Dir: t.TempDir()}, diskOf(t, oddBase()), t.TempDir()
	it.Must(t, os.WriteFile(src+"/.wh.big", nil, 0o600))
	for _, c := range []struct {
		x    Extension
		want string
	}{
		{Extension{Install: installing(t, it.Symlink("app", "/sandbox"))}, "neither a plain file nor a folder"},
		{Extension{Install: installing(t, it.Link("app", "big"))}, "neither a plain file nor a folder"},
		{Extension{Install: installing(t, it.Special("null", tar.TypeChar))}, "neither a plain file nor a folder"},
		{Extension{Install: installing(t, it.File("../config.json", "{}"), it.File("more", it.Noise(1<<20)))}, "leads out of the image"},
		{Extension{Install: installing(t, it.File("usr", ""))}, "has a folder of that name"},
		{Extension{Install: installing(t, it.File("huge", "").With(func(h *tar.Header) { h.Size = 1 << 40 }))}, "exceeds the limit"},
		{Extension{Install: func(w io.Writer) error { _, _ = w.Write([]byte("half")); return errors.New("pip failed") }}, "pip failed"},
		{Extension{Copies: []Copy{{Path: src}}}, "can begin with .wh"},
		{Extension{Copies: []Copy{{Path: src + "/absent"}}}, "no such file"},
		{Extension{Copies: []Copy{{Path: src, To: "/app/../sandbox/code"}}}, "/sandbox of its own"},
		{Extension{Copies: []Copy{{Path: src, To: "app"}}}, "not an absolute path"},
		{Extension{Name: "./app"}, "cannot name"},
		{Extension{Name: "app.tar"}, "cannot name"},
		{Extension{Name: base.RootHash.String()}, "cannot name"},
	} {
		_, err := store.Extend(t.Context(), base, c.x)
		it.Refused(t, err, c.want)
	}
	data, err := os.ReadFile(base.Path)
	it.Must(t, errors.Join(err, os.WriteFile(base.Path, bytes.Replace(data, []byte("old.py"), []byte("odd.py"), 1), 0o600)))
	_, err = store.Extend(t.Context(), base, Extension{})
	it.Refused(t, err, "is damaged")
	if entries, err := store.List(); len(entries) > 0 || err != nil {
		t.Errorf("the store has %v, %v", entries, err)
	}
}

func TestBuiltImagesAreFound(t *testing.T) {
	t.Chdir(t.TempDir())
	// So that a miss would be a local error, and the folder must not hide the image.
	it.Must(t, os.Mkdir("app", 0o700))
	store, base := &Store{Dir: t.TempDir()}, diskOf(t, oddBase())
	var disks []*Disk
	for _, text := range []string{"first", "second"} {
		d, err := store.Extend(t.Context(), base, Extension{Name: "app", Install: installing(t, it.File("v", text))})
		it.Must(t, err)
		disks = append(disks, d)
	}
	for ref, want := range map[string]*Disk{"app": disks[1], disks[0].RootHash.String(): disks[0]} {
		if got, err := store.Get(t.Context(), ref); err != nil || *got != *want || got.Check(t.Context()) != nil {
			t.Errorf("%s: got %+v, %v", ref, got, err)
		}
	}
	it.Must(t, os.Remove(disks[1].Path))
	_, err := store.Get(t.Context(), "app")
	it.Refused(t, err, "makes it again")
	if removed, err := store.Remove(t.Context(), "app"); len(removed) != 1 || err != nil {
		t.Errorf("removed %v, %v", removed, err)
	}
}

func TestABuiltImageGoesWithItsLastName(t *testing.T) {
	store, base := &Store{Dir: t.TempDir()}, diskOf(t, oddBase())
	for _, name := range []string{"app:v1", "app:stable"} {
		_, err := store.Extend(t.Context(), base, Extension{Name: name, Install: installing(t, it.File("v", "1"))})
		it.Must(t, err)
	}
	_, err := store.Remove(t.Context(), "app:v1")
	it.Must(t, err)
	listed, err := store.List()
	if err != nil || len(listed) != 1 || listed[0].Name != "app:stable" {
		t.Fatalf("the store has %+v, %v", listed, err)
	}
	_, err = store.Remove(t.Context(), "app:stable")
	if it.Must(t, err); listed[0].checkSize() == nil {
		t.Error("the disk outlasts its last name")
	}
}
