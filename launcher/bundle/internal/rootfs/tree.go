// Package rootfs lays Debian packages out as a root file system, without root
// and without running their maintainer scripts.
package rootfs

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"time"
)

// Tree is a set of files, by clean path with no leading slash. The host's file
// system never sees its names, links, owners or modes.
type Tree map[string]node

type node struct {
	kind     byte // tar.TypeDir, TypeReg or TypeSymlink
	mode     int64
	uid, gid int
	target   string
	data     *io.SectionReader
}

// Add adds an entry of a package. It appends the contents to spool, which must
// stay open while the tree is in use.
func (t Tree) Add(h *tar.Header, contents io.Reader, spool *os.File) error {
	// Nothing may gain privilege in the guest, so set-id bits go.
	n := node{kind: h.Typeflag, mode: h.Mode & 0o1777, uid: h.Uid, gid: h.Gid}
	switch h.Typeflag {
	case tar.TypeDir:
	case tar.TypeSymlink:
		n.target = h.Linkname
	case tar.TypeLink:
		var ok bool
		if n, ok = t[h.Linkname]; !ok {
			return fmt.Errorf("hard link to missing file %s", h.Linkname)
		}
	case tar.TypeReg:
		start, err := spool.Seek(0, io.SeekEnd)
		if err != nil {
			return err
		}
		size, err := io.Copy(spool, contents)
		if err != nil {
			return err
		}
		n.data = io.NewSectionReader(spool, start, size)
	default:
		return fmt.Errorf("unexpected file type %q", h.Typeflag)
	}
	t[h.Name] = n
	return nil
}

// Paths returns every path, sorted, so that a folder precedes what is in it.
func (t Tree) Paths() []string { return slices.Sorted(maps.Keys(t)) }

// resolve follows symbolic links as the guest would. A loop gives "".
func (t Tree) resolve(name string) string {
	at, rest := "", strings.Split(name, "/")
	for hops := 0; len(rest) > 0; {
		next := path.Join("/", at, rest[0])[1:]
		rest = rest[1:]
		n := t[next]
		if n.kind != tar.TypeSymlink {
			at = next
			continue
		}
		if hops++; hops > 40 {
			return ""
		}
		if path.IsAbs(n.target) {
			at = ""
		}
		rest = append(strings.Split(n.target, "/"), rest...)
	}
	return at
}

func (t Tree) isFile(name string) bool { return t[t.resolve(name)].kind == tar.TypeReg }

// Read returns the contents of a file, following links.
func (t Tree) Read(name string) ([]byte, error) {
	n := t[t.resolve(name)]
	if n.kind != tar.TypeReg {
		return nil, fmt.Errorf("the packages have no file /%s", name)
	}
	data := make([]byte, n.data.Size())
	_, err := io.ReadFull(n.reader(), data)
	return data, err
}

func (n node) reader() io.Reader { return io.NewSectionReader(n.data, 0, n.data.Size()) }

// put adds n, and the folders above it that are missing.
func (t Tree) put(name string, n node) {
	if parent := path.Dir(name); parent != "." && t[parent].kind == 0 {
		t.put(parent, node{kind: tar.TypeDir, mode: 0o755})
	}
	t[name] = n
}

func (t Tree) write(name string, data []byte) {
	t.put(name, node{kind: tar.TypeReg, mode: 0o644, data: io.NewSectionReader(bytes.NewReader(data), 0, int64(len(data)))})
}

// link makes a symbolic link, unless a package supplies name.
func (t Tree) link(name, target string) {
	if t[name].kind == 0 {
		t.put(name, node{kind: tar.TypeSymlink, mode: 0o777, target: target})
	}
}

// WriteTar writes the tree in sorted order, with every time at zero.
func (t Tree) WriteTar(w io.Writer) error {
	out := tar.NewWriter(w)
	for _, name := range t.Paths() {
		n := t[name]
		h := &tar.Header{Name: name, Typeflag: n.kind, Mode: n.mode, Uid: n.uid, Gid: n.gid, Linkname: n.target, ModTime: time.Unix(0, 0)}
		if n.kind == tar.TypeReg {
			h.Size = n.data.Size()
		}
		if err := out.WriteHeader(h); err != nil {
			return err
		}
		if n.kind == tar.TypeReg {
			if _, err := io.Copy(out, n.reader()); err != nil {
				return err
			}
		}
	}
	return out.Close()
}
