// Package erofs writes uncompressed EROFS file systems.
//
// It exists because the bytes are a promise: policies pin their hash, so they
// must not move with a library's release. And go-erofs stores each hard link as
// a copy, which turns the 400 names of busybox into 400 programs.
//
// The superblock comes first, then every inode, then the long directories, then
// the files, so that a lookup touches few blocks. The structures are those of
// fs/erofs/erofs_fs.h in Linux; no optional feature is used.
package erofs

import (
	"encoding/binary"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
)

// BlockSize is the size of a block in bytes.
const BlockSize = 1 << blockBits

// The file types in Node.Mode, as in stat(2).
const (
	TypeMask    = 0o170000
	TypeFIFO    = 0o010000
	TypeDir     = 0o040000
	TypeFile    = 0o100000
	TypeSymlink = 0o120000
)

const (
	blockBits   = 12
	magic       = 0xe0f5e1e2
	superOffset = 1024
	superSize   = 128
	slotSize    = 32 // an inode's number is its offset in slots
	inodeSize   = 64 // the extended form, the only one with a time of its own

	formatPlain  = 1 | 0<<1 // extended; all data in consecutive blocks
	formatInline = 1 | 2<<1 // extended; the last, partial block follows the inode
)

var le = binary.LittleEndian

// Node is an inode. One that is not a directory may be the child of several
// directories, or of one under several names: those are its hard links.
type Node struct {
	Children map[string]*Node // of a directory; names have 1 to 255 bytes
	Target   string           // of a symbolic link; shorter than a block
	Offset   int64            // of a file's bytes in the contents given to Write
	Size     int64            // of a file; Plan sets it for other types
	Mtime    int64
	Nanos    uint32
	UID, GID uint32
	Mode     uint16

	parent *Node // of a directory
	nid    uint64
	links  uint32
	block  uint32
}

// Type returns one of the Type constants.
func (n *Node) Type() uint16 { return n.Mode & TypeMask }

// inline is how many of n's last bytes lie beside its inode.
// Files keep none there, which would spread the inodes out.
func (n *Node) inline() int64 {
	if tail := n.Size % BlockSize; n.Type() != TypeFile && inodeSize+tail <= BlockSize {
		return tail
	}
	return 0
}

// Layout gives every node of a tree its place.
type Layout struct {
	// Blocks is the size of the file system.
	Blocks int64

	inodes  []*Node // in the order of their numbers, the root first
	extents []*Node // those that own blocks, in the order of the blocks
}

// Plan lays out the tree under root, which can be planned only once.
// The layout depends on the tree alone, not on the order in which it grew.
func Plan(root *Node) (*Layout, error) {
	l := &Layout{inodes: []*Node{root}}
	root.parent, root.links = root, 1
	l.collect(root)

	pos := int64(superOffset + superSize)
	for _, n := range l.inodes {
		size := inodeSize + n.inline()
		if pos%BlockSize+size > BlockSize {
			pos = roundUp(pos, BlockSize)
		}
		n.nid = uint64(pos / slotSize)
		pos = roundUp(pos+size, slotSize)
	}
	l.Blocks = roundUp(pos, BlockSize) / BlockSize
	for _, files := range []bool{false, true} {
		for _, n := range l.inodes {
			if size := n.Size - n.inline(); size > 0 && (n.Type() == TypeFile) == files {
				n.block = uint32(l.Blocks)
				l.Blocks += roundUp(size, BlockSize) / BlockSize
				l.extents = append(l.extents, n)
			}
		}
	}
	if l.Blocks > math.MaxUint32 {
		return nil, fmt.Errorf("%d blocks are more than EROFS can address", l.Blocks)
	}
	return l, nil
}

// collect lists the inodes under dir, siblings together, and counts their links.
func (l *Layout) collect(dir *Node) {
	dir.links++ // its "."
	var subdirs []*Node
	for _, name := range slices.Sorted(maps.Keys(dir.Children)) {
		n := dir.Children[name]
		if n.links++; n.links == 1 {
			l.inodes = append(l.inodes, n)
		}
		switch n.Type() {
		case TypeDir:
			n.parent = dir
			dir.links++ // the child's ".."
			subdirs = append(subdirs, n)
		case TypeSymlink:
			n.Size = int64(len(n.Target))
		}
	}
	dir.Size = int64(len(directory(dir)))
	for _, n := range subdirs {
		l.collect(n)
	}
}

// Write writes the file system to w, in order, taking the files' bytes from contents.
func (l *Layout) Write(w io.Writer, contents io.ReaderAt) error {
	out := &output{w: w}
	out.put(superOffset, l.superblock())
	for i, n := range l.inodes {
		b := inode(n, uint32(i+1))
		if tail := n.inline(); tail > 0 {
			b = append(b, metadata(n)[n.Size-tail:]...)
		}
		out.put(int64(n.nid)*slotSize, b)
	}
	buf := make([]byte, 256<<10)
	for _, n := range l.extents {
		start := int64(n.block) * BlockSize
		if n.Type() != TypeFile {
			out.put(start, metadata(n)[:n.Size-n.inline()])
			continue
		}
		for done := int64(0); done < n.Size && out.err == nil; done += int64(len(buf)) {
			chunk := buf[:min(int64(len(buf)), n.Size-done)]
			if got, err := contents.ReadAt(chunk, n.Offset+done); got < len(chunk) {
				return fmt.Errorf("read a file's contents: %w", err)
			}
			out.put(start+done, chunk)
		}
	}
	out.put(l.Blocks*BlockSize, nil)
	return out.err
}

func (l *Layout) superblock() []byte {
	b := make([]byte, superSize)
	le.PutUint32(b[0:], magic)
	b[12] = blockBits
	le.PutUint16(b[14:], uint16(l.inodes[0].nid))
	le.PutUint64(b[16:], uint64(len(l.inodes)))
	le.PutUint32(b[36:], uint32(l.Blocks))
	return b
}

func inode(n *Node, serial uint32) []byte {
	b := make([]byte, inodeSize)
	le.PutUint16(b[0:], formatPlain)
	if n.inline() > 0 {
		le.PutUint16(b[0:], formatInline)
	}
	le.PutUint16(b[4:], n.Mode)
	le.PutUint64(b[8:], uint64(n.Size))
	le.PutUint32(b[16:], n.block)
	le.PutUint32(b[20:], serial)
	le.PutUint32(b[24:], n.UID)
	le.PutUint32(b[28:], n.GID)
	le.PutUint64(b[32:], uint64(n.Mtime))
	le.PutUint32(b[40:], n.Nanos)
	le.PutUint32(b[44:], n.links)
	return b
}

// metadata returns the contents of a directory or a symbolic link.
func metadata(n *Node) []byte {
	if n.Type() == TypeDir {
		return directory(n)
	}
	return []byte(n.Target)
}

// output writes at rising offsets, fills the gaps with zeros and keeps the first error.
type output struct {
	w   io.Writer
	pos int64
	err error
}

var zeros [BlockSize]byte

func (o *output) put(offset int64, b []byte) {
	for _, part := range [][]byte{zeros[:offset-o.pos], b} {
		if o.err == nil {
			_, o.err = o.w.Write(part)
		}
	}
	o.pos = offset + int64(len(b))
}

func roundUp(n, unit int64) int64 { return (n + unit - 1) / unit * unit }
