//go:build linux && amd64

package guest

import (
	"fmt"
	"io"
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
	u := &unpacker{root: root, uid: uid, gid: gid, parents: map[string]bool{".": true}}
	for i, input := range s.manifest.Inputs {
		name, err := s.open(input.Name, "an input's name")
		if err != nil {
			return err
		}
		if err := s.receiveInput(u, name, input, s.released.inputKeys[i]); err != nil {
			return fmt.Errorf("input %q: %w", name, err)
		}
	}
	return u.finish()
}

func (s *session) receiveInput(u *unpacker, name string, input manifest.Input, key []byte) error {
	if !wire.IsLocal(name) {
		return refuse("its name is not a plain relative path")
	}
	if err := u.makeParent(path.Dir(name)); err != nil {
		return err
	}
	if input.IsSealed() {
		return s.receiveSealed(u, name, input, key)
	}
	var links wire.Links
	err := s.receiveTree(input, s.manifest.Limits.Disk, func(e wire.Entry, content io.Reader) error {
		if e.Path == "." && (e.Kind == manifest.Executable) != input.Executable {
			return refuse(wrongMode)
		}
		links.Add(e)
		return u.create(name, e, content)
	})
	if err != nil {
		return err
	}
	return refuseLeaving(&links)
}

// receiveTree holds what the owner sends to input's commitments. visit sees the modes
// and times that are to be set.
func (s *session) receiveTree(input manifest.Input, most int64, visit wire.Visitor) error {
	want, err := s.open(input.Content, "its digest")
	if err != nil {
		return err
	}
	var tree manifest.Tree
	var attributes wire.Attributes
	carried := input.Attributes != manifest.Commitment{} && !s.released.fixedAttributes
	err = s.conn.ReceiveTree(most, wire.Digesting(&tree, func(e wire.Entry, content io.Reader) error {
		if attributes.Add(e); !carried {
			e = e.Fixed()
		}
		return visit(e, content)
	}))
	switch committed, _ := s.job.Disclosure.Open(input.Attributes); {
	case err != nil:
		return err
	case tree.Sum() != want:
		return refuse(wrongContent)
	case carried && attributes.Sum() != committed:
		return refuse("its permission bits and times are not those that the manifest commits to")
	}
	return nil
}

// refuseLeaving keeps a link from pointing approved code at a secret or at another input.
func refuseLeaving(links *wire.Links) error {
	if leaving := links.Leaving(); len(leaving) > 0 {
		return refuse(fmt.Sprintf("the link %.200q leads outside the folder: put a copy in its place", leaving[0].Path))
	}
	return nil
}
