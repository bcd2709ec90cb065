//go:build linux && amd64

package guest

import (
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// A merger adds a tree to what the workload has at to. It must be used as the workload.
type merger struct {
	to      string
	tree    wire.Links
	links   []wire.Entry
	folders []func() error // each gives one its mode and time
}

func (m *merger) add(e wire.Entry, content io.Reader) error {
	switch m.tree.Add(e); e.Kind {
	case manifest.Folder:
		return m.openFolder(e)
	case manifest.Link:
		m.links = append(m.links, e)
	case manifest.File, manifest.Executable:
		return m.place(e, func(draft string) error { return writeDraft(draft, content) })
	}
	return nil
}

// openFolder leaves a folder writable until closeFolders, whatever its mode is to be.
func (m *merger) openFolder(e wire.Entry) error {
	name := path.Join(m.to, e.Path) + "/" // which follows a link of the workload's
	var old unix.Stat_t
	if unix.Stat(name, &old) != nil {
		m.folders = append(m.folders, func() error { return setAttributes(unix.AT_FDCWD, name, e) })
		return os.Mkdir(name, 0o700)
	}
	if unix.Chmod(name, old.Mode|0o700) != nil {
		return nil //nolint:nilerr // it is not the workload's own, and stays as it is
	}
	m.folders = append(m.folders, func() error {
		if e.Path == "." { // the destination itself, such as /tmp
			return unix.Chmod(name, old.Mode)
		}
		return setAttributes(unix.AT_FDCWD, name, e)
	})
	return nil
}

func (m *merger) closeFolders() (err error) {
	for _, set := range slices.Backward(m.folders) {
		err = errors.Join(err, set())
	}
	return err
}

// placeLinks needs the whole tree, since one link can lead outside by way of a later one.
func (m *merger) placeLinks() error {
	if err := refuseLeaving(&m.tree); err != nil {
		return err
	}
	for _, e := range m.links {
		if err := m.place(e, func(draft string) error { return os.Symlink(e.Target, draft) }); err != nil {
			return err
		}
	}
	return nil
}

// place replaces a file only once all of the new one is there.
func (m *merger) place(e wire.Entry, write func(draft string) error) error {
	name := path.Join(m.to, e.Path)
	draft := path.Join(path.Dir(name), ".cloister-"+rand.Text())
	err := write(draft)
	if err == nil {
		err = setAttributes(unix.AT_FDCWD, draft, e)
	}
	if err == nil {
		err = os.Rename(draft, name)
	}
	if err == nil {
		return nil
	}
	_ = os.Remove(draft)
	if cause := errors.Unwrap(err); cause != nil {
		err = cause // without the draft's name
	}
	return &fs.PathError{Op: "write", Path: name, Err: err}
}

func writeDraft(name string, content io.Reader) error {
	f, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if _, err := io.Copy(f, content); err != nil {
		_ = f.Close()
		return err
	}
	return f.Close()
}
