package wire

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"strings"
	"time"

	"github.com/cloister/cloister/attest/manifest"
)

// A tree travels outside frames. Each entry is a kind byte, the lengths of path
// and target (16 bits each), the size (64), the mode (16), the time in seconds (64)
// and nanoseconds (32), then path, target and content. A header of zeros ends it.
const entryHeader = 1 + 2 + 2 + 8 + 2 + 8 + 4

// MaxEntries is how many files, folders and links a disk of that size holds.
func MaxEntries(disk int64) int64 { return disk/4096 + 1024 }

// Digesting returns a Visitor that adds each entry to tree while visit sees it.
func Digesting(tree *manifest.Tree, visit Visitor) Visitor {
	hash := sha256.New()
	return func(e Entry, content io.Reader) error {
		if !e.IsFile() {
			if e.Kind != Skipped {
				tree.Add(e.Kind, e.Path, []byte(e.Target))
			}
			return visit(e, nil)
		}
		hash.Reset()
		content = io.TeeReader(content, hash)
		if err := visit(e, content); err != nil {
			return err
		}
		if _, err := io.Copy(io.Discard, content); err != nil {
			return err
		}
		tree.Add(e.Kind, e.Path, hash.Sum(nil))
		return nil
	}
}

// SendTree sends the entries that walk gives to its Visitor. After an error the
// connection is of no further use.
func (c *Conn) SendTree(walk func(Visitor) error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.widen()
	buf := make([]byte, ChunkSize)
	err := walk(func(e Entry, content io.Reader) error {
		header := binary.BigEndian.AppendUint16([]byte{byte(e.Kind)}, uint16(len(e.Path)))
		header = binary.BigEndian.AppendUint16(header, uint16(len(e.Target)))
		header = binary.BigEndian.AppendUint64(header, uint64(e.Size))
		header = appendAttributes(header, e)
		if _, err := c.w.Write(append(header, e.Path+e.Target...)); err != nil || content == nil {
			return err
		}
		// Hidden from io.CopyBuffer, ReadFrom would allocate for every file.
		_, err := io.CopyBuffer(struct{ io.Writer }{c.w}, content, buf)
		return err
	})
	if err != nil {
		return err
	}
	_, _ = c.w.Write(make([]byte, entryHeader))
	return c.w.Flush()
}

// ReceiveTree visits a tree from a hostile peer. visit sees only clean relative
// paths, each once, each directly inside a folder that it has seen before, and
// no more than a disk of the given size could hold. No mode has a set-id or sticky
// bit. Links may lead anywhere: see Links.
func (c *Conn) ReceiveTree(disk int64, visit Visitor) error {
	return readTree(disk, visit, func() (Entry, io.Reader, error) {
		e, err := c.readEntry()
		return e, c.r, err
	})
}

// readTree's next returns an entry and where its content starts, or at the end a zero Entry.
func readTree(disk int64, visit Visitor, next func() (Entry, io.Reader, error)) error {
	var order treeOrder
	for entries, left := int64(0), disk; ; entries++ {
		e, r, err := next()
		switch {
		case err != nil:
			return err
		case e == Entry{} && entries > 0:
			return nil
		case entries > MaxEntries(disk):
			return fmt.Errorf("more than %d files, which is all that the disk limit allows", MaxEntries(disk))
		case e.Size > left:
			return fmt.Errorf("%q takes the total size past the disk limit of %d bytes", e.Path, disk)
		}
		left -= e.Size
		if err := order.admit(e); err != nil {
			return err
		}
		content := &sized{r: r, left: e.Size, short: io.ErrUnexpectedEOF}
		if e.IsFile() {
			err = visit(e, content)
		} else {
			err = visit(e, nil)
		}
		if err != nil {
			return err
		}
		if _, err := io.Copy(io.Discard, content); err != nil {
			return err
		}
	}
}

func (c *Conn) readEntry() (Entry, error) {
	var header [entryHeader]byte
	if _, err := io.ReadFull(c.r, header[:]); err != nil || header == [entryHeader]byte{} {
		return Entry{}, err
	}
	pathLen := int(binary.BigEndian.Uint16(header[1:]))
	text := make([]byte, pathLen+int(binary.BigEndian.Uint16(header[3:])))
	if _, err := io.ReadFull(c.r, text); err != nil {
		return Entry{}, err
	}
	e := Entry{
		Kind:    manifest.Kind(header[0]),
		Path:    string(text[:pathLen]),
		Target:  string(text[pathLen:]),
		Size:    int64(binary.BigEndian.Uint64(header[5:])),
		Mode:    fs.FileMode(binary.BigEndian.Uint16(header[13:])),
		ModTime: settable(time.Unix(int64(binary.BigEndian.Uint64(header[15:])), int64(binary.BigEndian.Uint32(header[23:])))),
	}
	if !bytes.Equal(appendAttributes(nil, e), header[13:]) {
		return Entry{}, fmt.Errorf("entry %q has a time that cannot be carried", e.Path)
	}
	return e, nil
}

// treeOrder holds the folders from the root down to the latest entry.
type treeOrder struct {
	started bool
	open    []openFolder
}

type openFolder struct{ path, lastChild string }

// admit requires the order of manifest.Tree. That order is what keeps an entry
// from being written through a link, or over an earlier entry.
func (o *treeOrder) admit(e Entry) error {
	hasTarget := e.Kind == manifest.Link || e.Kind == Skipped
	known := e.IsFile() || e.Kind == manifest.Folder || hasTarget
	if !known || e.Size < 0 || e.Size > 0 && !e.IsFile() || hasTarget != (e.Target != "") {
		return fmt.Errorf("entry %q is malformed", e.Path)
	}
	if e.Mode != e.Mode.Perm() || e.IsFile() && (e.Mode&ownerExecutes != 0) != (e.Kind == manifest.Executable) {
		return fmt.Errorf("entry %q has a mode that cannot be carried", e.Path)
	}
	if !o.started {
		o.started = true
		if e.Path != "." || hasTarget {
			return errors.New("tree does not start with a file or folder")
		}
	} else if err := o.admitChild(e); err != nil {
		return err
	}
	if e.Kind == manifest.Folder {
		o.open = append(o.open, openFolder{path: e.Path})
	}
	return nil
}

func (o *treeOrder) admitChild(e Entry) error {
	if !IsLocal(e.Path) {
		return fmt.Errorf("path %q is not a plain relative path", e.Path)
	}
	for len(o.open) > 0 && o.open[len(o.open)-1].path != path.Dir(e.Path) {
		o.open = o.open[:len(o.open)-1]
	}
	if len(o.open) == 0 {
		return fmt.Errorf("path %q is not inside a folder of the tree", e.Path)
	}
	if e.Kind != Skipped && (len(e.Path) > maxPath || len(o.open) > maxDepth) {
		return fmt.Errorf("path %q is too long or too deep", e.Path)
	}
	parent := &o.open[len(o.open)-1]
	if e.Path <= parent.lastChild {
		return fmt.Errorf("path %q is repeated or out of order", e.Path)
	}
	parent.lastChild = e.Path
	return nil
}

// IsLocal reports whether name is a clean path to something below a folder.
// Unlike fs.ValidPath it allows names that are not UTF-8, as Linux does.
func IsLocal(name string) bool {
	for part := range strings.SplitSeq(name, "/") {
		if part == "" || part == "." || part == ".." || strings.Contains(part, "\x00") {
			return false
		}
	}
	return true
}
