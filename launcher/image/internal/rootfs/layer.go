package rootfs

import (
	"cmp"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/cloister/cloister/launcher/image/internal/erofs"
)

// Apply reads an uncompressed tar to its end and lays it over the tree.
func (t *Tree) Apply(layer io.Reader) error {
	entries, err := t.readLayer(layer)
	if err != nil {
		return err
	}
	if err := t.whiteOut(entries); err != nil {
		return err
	}
	for _, e := range entries {
		if e.isWhiteout() {
			continue
		}
		if err := t.add(e); err != nil {
			return entryError(e.path, err)
		}
	}
	return nil
}

// whiteOut removes what a layer hides. It runs before anything is added, because
// a whiteout applies to lower layers only, wherever it stands in its own.
//
// A link that becomes a folder goes too, and shallow paths go first. Otherwise a
// layer that turns the link lib into an opaque folder would empty usr/lib.
func (t *Tree) whiteOut(entries []entry) error {
	if !slices.ContainsFunc(entries, entry.isWhiteout) {
		return nil
	}
	byDepth := slices.SortedStableFunc(slices.Values(entries), func(a, b entry) int {
		return cmp.Compare(strings.Count(a.path, "/"), strings.Count(b.path, "/"))
	})
	for _, e := range byDepth {
		parent, name := path.Split(e.path)
		dir, err := t.resolve(parent, false)
		switch {
		case err != nil:
			return entryError(e.path, err)
		case dir == nil:
		case name == opaqueMarker:
			if len(dir.Children) > 0 {
				dir.Children = map[string]*erofs.Node{}
			}
		case e.isWhiteout():
			delete(dir.Children, strings.TrimPrefix(name, whiteoutPrefix))
		case is(e.node, erofs.TypeDir) && is(dir.Children[name], erofs.TypeSymlink):
			delete(dir.Children, name)
		}
	}
	return nil
}

func is(n *erofs.Node, kind uint16) bool { return n != nil && n.Type() == kind }

// add puts e in the tree. A folder over a folder keeps the contents; anything
// else replaces what was there, and never writes through it.
func (t *Tree) add(e entry) error {
	parent, name := path.Split(e.path)
	dir, err := t.resolve(parent, true)
	if err != nil {
		return err
	}
	n := e.node
	if n == nil {
		if n, err = t.linkTarget(e.link); err != nil {
			return err
		}
	}
	if old := dir.Children[name]; is(old, erofs.TypeDir) && is(n, erofs.TypeDir) {
		n.Children = old.Children
	}
	return attach(dir, name, n)
}

func (t *Tree) linkTarget(target string) (*erofs.Node, error) {
	parent, name := path.Split(target)
	dir, err := t.resolve(parent, false)
	if err != nil {
		return nil, err
	}
	if dir == nil || dir.Children[name] == nil {
		return nil, fmt.Errorf("hard link to %.200q, which is not in the image", target)
	}
	if dir.Children[name].Type() == erofs.TypeDir {
		return nil, fmt.Errorf("hard link to the folder %.200q", target)
	}
	return dir.Children[name], nil
}
