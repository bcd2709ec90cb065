//go:build linux && amd64

package guest

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

const (
	wrongMode    = "its mode is not the one that the manifest commits to"
	wrongContent = "its content is not what the manifest commits to; did it change while the VM started?"
)

// receiveInputs unpacks the manifest's inputs into dir. The owner may be the
// adversary of whoever approved the manifest, so each is held to its commitment.
func (s *session) receiveInputs(dir string, uid, gid int) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	u := unpacker{root: root, uid: uid, gid: gid, parents: map[string]bool{".": true}}
	for i, input := range s.manifest.Inputs {
		name, err := s.open(input.Name, "an input's name")
		if err != nil {
			return err
		}
		if err := s.receiveInput(u, name, input, s.released.inputKeys[i]); err != nil {
			return fmt.Errorf("input %q: %w", name, err)
		}
	}
	return nil
}

func (s *session) receiveInput(u unpacker, name string, input manifest.Input, key []byte) error {
	want, err := s.open(input.Content, "its digest")
	if err != nil {
		return err
	}
	if !wire.IsLocal(name) {
		return refuse("its name is not a plain relative path")
	}
	if err := u.makeParent(path.Dir(name)); err != nil {
		return err
	}
	if input.IsSealed() {
		return s.receiveSealed(u, name, input, key, want)
	}
	var tree manifest.Tree
	err = s.conn.ReceiveTree(s.manifest.Limits.Disk, wire.Digesting(&tree, func(e wire.Entry, content io.Reader) error {
		if e.Path == "." && (e.Kind == manifest.Executable) != input.Executable {
			return refuse(wrongMode)
		}
		return u.create(path.Join(name, e.Path), e, content)
	}))
	if err == nil && tree.Sum() != want {
		return refuse(wrongContent)
	}
	return err
}

// An unpacker only ever creates, so one input cannot replace or extend another.
type unpacker struct {
	root     *os.Root
	uid, gid int
	parents  map[string]bool // folders made for the sake of an input's name
}

func (u unpacker) makeParent(dir string) error {
	if u.parents[dir] {
		return nil
	}
	if err := u.makeParent(path.Dir(dir)); err != nil {
		return err
	}
	u.parents[dir] = true
	return u.create(dir, wire.Entry{Kind: manifest.Folder}, nil)
}

func (u unpacker) create(name string, e wire.Entry, content io.Reader) (err error) {
	switch e.Kind {
	case manifest.Folder:
		err = u.root.Mkdir(name, 0o755)
	case manifest.Link:
		err = u.root.Symlink(e.Target, name)
	case manifest.File:
		err = writeNew(u.root, name, 0o644, content)
	case manifest.Executable:
		err = writeNew(u.root, name, 0o755, content)
	default:
		return nil
	}
	if err != nil {
		return err
	}
	return u.root.Lchown(name, u.uid, u.gid)
}

func writeNew(root *os.Root, name string, mode fs.FileMode, content io.Reader) error {
	f, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	_, err = io.Copy(f, content)
	return errors.Join(err, f.Close())
}
