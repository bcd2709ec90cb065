// Package rootfs stacks hostile layers into one tree of files.
//
// The tree lives in memory and the files' bytes in a single scratch file, so no
// name from a layer ever reaches the host's file system.
package rootfs

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"maps"
	"strings"

	"github.com/cloister/cloister/launcher/image/internal/erofs"
)

// MaxSize bounds the bytes in all layers together, unpacked.
const MaxSize = 32 << 30

// The other limits. Counts run over all layers, deleted entries included.
const (
	maxEntries   = 1_000_000
	maxNameBytes = 128 << 20 // of all paths and link targets
	maxSteps     = 100 * maxEntries
	maxSparse    = 1 << 30  // apparent size of all sparse files
	maxTrailer   = 16 << 20 // after the end of a layer's archive
	maxDepth     = 256
	maxPath      = 4095 // this and the next two are Linux's
	maxName      = 255
	maxSymlinks  = 40
)

// typeDevice marks a device until Finish drops it. Meanwhile it hides a lower
// file of the same name and can be the target of a hard link, like any entry.
const typeDevice = 0o020000

var errNotFolder = errors.New("its path leads through something that is not a folder")

// quota is an amount that can be used up.
type quota struct {
	used, limit int64
	unit        string
}

func (q *quota) take(n int64) error {
	if n > q.limit-q.used {
		return fmt.Errorf("the image exceeds the limit of %d %s", q.limit, q.unit)
	}
	q.used += n
	return nil
}

// Scratch is an empty file for the contents of the tree's files.
type Scratch interface {
	io.Writer
	io.ReaderAt
}

// Tree is the layers applied so far. After any error it is of no further use.
type Tree struct {
	root    *erofs.Node
	scratch Scratch
	spool   *bufio.Writer
	spooled int64

	size, sparse, entries, names, steps quota
}

// New returns an empty tree that accepts layers of up to maxSize bytes in all.
func New(scratch Scratch, maxSize int64) *Tree {
	return &Tree{
		root:    Folder(),
		scratch: scratch,
		spool:   bufio.NewWriterSize(scratch, 256<<10),
		size:    quota{limit: maxSize, unit: "bytes unpacked"},
		sparse:  quota{limit: maxSparse, unit: "bytes in sparse files"},
		entries: quota{limit: maxEntries, unit: "entries"},
		names:   quota{limit: maxNameBytes, unit: "bytes of names"},
		steps:   quota{limit: maxSteps, unit: "steps along paths and links"},
	}
}

// Folder returns an empty folder as it is when no entry describes it.
func Folder() *erofs.Node {
	return &erofs.Node{Mode: erofs.TypeDir | 0o755, Children: map[string]*erofs.Node{}}
}

// Store keeps size bytes from r and returns them as a file outside the tree.
func (t *Tree) Store(r io.Reader, size int64) (*erofs.Node, error) {
	n := &erofs.Node{Mode: erofs.TypeFile | 0o644, Offset: t.spooled, Size: size}
	t.spooled += size
	for size > 0 {
		if t.spool.Available() == 0 {
			if err := t.spool.Flush(); err != nil {
				return nil, err
			}
		}
		chunk := t.spool.AvailableBuffer()[:min(size, int64(t.spool.Available()))]
		if _, err := io.ReadFull(r, chunk); err != nil {
			return nil, err
		}
		if _, err := t.spool.Write(chunk); err != nil {
			return nil, err
		}
		size -= int64(len(chunk))
	}
	return n, nil
}

// Finish returns the root of the tree. Its files' offsets refer to the scratch file.
func (t *Tree) Finish() (*erofs.Node, error) {
	dropDevices(t.root)
	return t.root, t.spool.Flush()
}

func dropDevices(dir *erofs.Node) {
	maps.DeleteFunc(dir.Children, func(_ string, n *erofs.Node) bool {
		dropDevices(n)
		return n.Type() == typeDevice
	})
}

// resolve follows path as the kernel would after a chroot into the image: an
// absolute link starts at the image's root, and ".." stops there. It makes the
// missing folders if create is set, and otherwise returns nil for what is not there.
func (t *Tree) resolve(path string, create bool) (*erofs.Node, error) {
	trail := append(make([]*erofs.Node, 0, 16), t.root)
	for links := 0; path != ""; {
		var name string
		name, path, _ = strings.Cut(path, "/")
		if err := t.steps.take(1); err != nil {
			return nil, err
		}
		dir := trail[len(trail)-1]
		n := dir.Children[name]
		switch {
		case name == "" || name == ".":
			continue
		case name == "..":
			trail = trail[:max(1, len(trail)-1)]
			continue
		case n == nil && !create:
			return nil, nil
		case n == nil:
			n = Folder()
			if err := errors.Join(t.entries.take(1), t.names.take(int64(len(name))), attach(dir, name, n)); err != nil {
				return nil, err
			}
		case n.Type() == erofs.TypeSymlink:
			if links++; links > maxSymlinks {
				return nil, fmt.Errorf("its path leads through more than %d symbolic links", maxSymlinks)
			}
			if n.Target[0] == '/' {
				trail = trail[:1]
			}
			if err := t.steps.take(int64(len(n.Target)+len(path)) / 64); err != nil {
				return nil, err
			}
			path = strings.TrimSuffix(n.Target+"/"+path, "/")
			continue
		case n.Type() != erofs.TypeDir && create:
			return nil, errNotFolder
		case n.Type() != erofs.TypeDir && path != "":
			return nil, nil
		}
		if trail = append(trail, n); len(trail) > maxDepth+1 {
			return nil, fmt.Errorf("it lies more than %d folders deep", maxDepth)
		}
	}
	return trail[len(trail)-1], nil
}

// attach is the only way into the tree, so every name there is fit for a directory.
func attach(dir *erofs.Node, name string, n *erofs.Node) error {
	if len(name) > maxName {
		return fmt.Errorf("a name is longer than %d bytes", maxName)
	}
	dir.Children[strings.Clone(name)] = n // a copy, to let go of the whole path
	return nil
}
