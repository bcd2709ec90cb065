package rootfs

import (
	"errors"
	"io"
	"path"
	"slices"

	"github.com/cloister/cloister/launcher/image/internal/erofs"
)

// Adopt makes an empty tree the one under root, whose files' bytes are in contents.
func (t *Tree) Adopt(root *erofs.Node, contents io.ReaderAt) error {
	t.root = root
	copied := map[*erofs.Node]bool{}
	for queue := []*erofs.Node{root}; len(queue) > 0; queue = queue[1:] {
		n := queue[0]
		for _, child := range n.Children {
			queue = append(queue, child)
		}
		if n.Type() != erofs.TypeFile || copied[n] {
			continue
		}
		stored, err := t.Store(io.NewSectionReader(contents, n.Offset, n.Size), n.Size)
		if err != nil {
			return err
		}
		n.Offset, copied[n] = stored.Offset, true
	}
	return nil
}

// Add is Apply for files that are put into an image, rather than for a layer of
// one. Of their owners, modes and times only the right to execute is kept. A
// folder that is already there, or a link to one, stays as it is.
//
// Symbolic links are refused unless links is set, and other special files always.
func (t *Tree) Add(files io.Reader, links bool) error {
	entries, err := t.readLayer(files)
	if err != nil {
		return err
	}
	if err := t.whiteOut(slices.DeleteFunc(slices.Clone(entries), func(e entry) bool { return !e.isWhiteout() })); err != nil {
		return err
	}
	for _, e := range entries {
		switch n := e.node; {
		case e.isWhiteout():
		case is(n, erofs.TypeDir):
			_, err = t.resolve(e.path, true)
		case is(n, erofs.TypeFile) || links && is(n, erofs.TypeSymlink):
			err = t.addPlain(e)
		default:
			err = errors.New("it is neither a plain file nor a folder")
		}
		if err != nil {
			return entryError(e.path, err)
		}
	}
	return nil
}

func (t *Tree) addPlain(e entry) error {
	n := &erofs.Node{Mode: e.node.Mode, Target: e.node.Target, Offset: e.node.Offset, Size: e.node.Size}
	if n.Type() == erofs.TypeFile {
		n.Mode = erofs.TypeFile | 0o644 | n.Mode>>6&1*0o111
	}
	parent, name := path.Split(e.path)
	dir, err := t.resolve(parent, true)
	if err != nil {
		return err
	}
	if is(dir.Children[name], erofs.TypeDir) {
		return errors.New("the image has a folder of that name")
	}
	return attach(dir, name, n)
}
