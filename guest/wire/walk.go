package wire

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"syscall"
	"time"

	"github.com/cloister/cloister/attest/manifest"
)

// Limits of one tree. Beyond them an entry is Skipped.
const (
	maxPath  = 4000
	maxDepth = 128
)

// ownerExecutes is the bit that makes a file's kind manifest.Executable.
const ownerExecutes = 0o100

// Skipped is the kind of an entry that cannot be carried, such as a socket. It
// is sent so that the receiver can say what is missing.
const Skipped manifest.Kind = '-'

// TooLong is the reason for a Skipped entry that may have content.
const TooLong = "its path is too long or too deep"

// An Entry is one file, folder or link of a tree.
type Entry struct {
	Kind manifest.Kind
	// Path is relative to the tree's root, which is ".".
	Path string
	// Size is that of a file.
	Size int64
	// Target is that of a link, or the reason why the entry is Skipped.
	Target string
	// Mode holds the nine permission bits of a file or folder, and no others.
	Mode fs.FileMode
	// ModTime is zero if the tree does not say, as for the root of a sealed folder.
	ModTime time.Time
}

// describe returns the entry of a file, folder or link, without a link's target.
func describe(kind manifest.Kind, at string, info fs.FileInfo) Entry {
	e := Entry{Kind: kind, Path: at, ModTime: settable(info.ModTime())}
	if kind != manifest.Link {
		e.Mode = info.Mode().Perm()
	}
	if kind == manifest.File {
		if e.Size = info.Size(); e.Mode&ownerExecutes != 0 {
			e.Kind = manifest.Executable
		}
	}
	return e
}

// settable returns the nearest time that os.Chtimes can set, from 1678 to 2262.
func settable(t time.Time) time.Time {
	if t.IsZero() {
		return time.Time{}
	}
	return time.Unix(0, int64(t.Sub(time.Unix(0, 0)))).UTC() // Sub saturates
}

// IsFile reports whether content comes with e.
func (e Entry) IsFile() bool { return e.Kind == manifest.File || e.Kind == manifest.Executable }

// A Visitor is given each entry of a tree in the order of manifest.Tree. content
// is nil but for a file, and need not be read to its end.
type Visitor func(e Entry, content io.Reader) error

// Walk visits the file or folder at name. It follows no link but name itself.
func Walk(name string, visit Visitor) error {
	return WalkSome(name, func(string, fs.FileInfo) bool { return true }, visit)
}

// A Filter says whether to visit what is at a path below a tree's root.
type Filter func(at string, info fs.FileInfo) bool

// WalkSome is Walk, less what keep refuses. That is not opened.
func WalkSome(name string, keep Filter, visit Visitor) error {
	info, err := os.Stat(name)
	switch {
	case err != nil:
		return err
	case info.Mode().IsRegular():
		return visitFile(".", func(_ string, flags int, mode fs.FileMode) (*os.File, error) { return os.OpenFile(name, flags, mode) }, visit)
	case !info.IsDir():
		return errors.New("not a regular file or a folder")
	}
	root, err := os.OpenRoot(name + "/.") // which fails at once on a pipe
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	return walkFolder(root, describe(manifest.Folder, ".", info), 0, keep, visit)
}

func walkFolder(dir *os.Root, folder Entry, depth int, keep Filter, visit Visitor) error {
	if err := visit(folder, nil); err != nil {
		return err
	}
	f, err := dir.Open(".")
	if err != nil {
		return err
	}
	names, err := f.Readdirnames(0)
	if err := errors.Join(err, f.Close()); err != nil {
		return err
	}
	slices.Sort(names)
	for _, name := range names {
		if err := walkEntry(dir, path.Join(folder.Path, name), depth+1, keep, visit); err != nil {
			return err
		}
	}
	return nil
}

func walkEntry(dir *os.Root, at string, depth int, keep Filter, visit Visitor) error {
	name := path.Base(at)
	info, err := dir.Lstat(name)
	switch {
	case err != nil:
		return err
	case !keep(at, info):
		return nil
	case len(at) > maxPath || depth > maxDepth:
		return visit(Entry{Kind: Skipped, Path: at, Target: TooLong}, nil)
	case info.Mode().IsRegular():
		return visitFile(at, dir.OpenFile, visit)
	case info.Mode()&fs.ModeSymlink != 0:
		link := describe(manifest.Link, at, info)
		if link.Target, err = dir.Readlink(name); err != nil {
			return err
		}
		return visit(link, nil)
	case !info.IsDir():
		return visit(Entry{Kind: Skipped, Path: at, Target: "it is not a file, folder or link"}, nil)
	}
	sub, err := dir.OpenRoot(name + "/.")
	if err != nil {
		return err
	}
	defer func() { _ = sub.Close() }()
	return walkFolder(sub, describe(manifest.Folder, at, info), depth, keep, visit)
}

func visitFile(at string, open func(string, int, fs.FileMode) (*os.File, error), visit Visitor) error {
	// A live workload can put a pipe in a file's place, whose opening would wait for ever.
	f, err := open(path.Base(at), os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		return fmt.Errorf("%s changed while it was being read", f.Name())
	}
	e := describe(manifest.File, at, info)
	return visit(e, &sized{r: f, left: e.Size, short: fmt.Errorf("%s shrank while it was being read", f.Name())})
}

// sized reads exactly left bytes of r, and fails with short if they are not there.
type sized struct {
	r     io.Reader
	left  int64
	short error
}

func (s *sized) Read(p []byte) (int, error) {
	if s.left == 0 {
		return 0, io.EOF
	}
	n, err := s.r.Read(p[:min(int64(len(p)), s.left)])
	s.left -= int64(n)
	if err == io.EOF && s.left > 0 {
		err = s.short
	}
	return n, err
}
