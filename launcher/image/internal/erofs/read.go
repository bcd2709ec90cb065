package erofs

import (
	"errors"
	"io"
)

// maxMetadata bounds one directory or link. A million long names take less.
const maxMetadata = 1 << 28

var errForeign = errors.New("the file system is not one that this program wrote")

// Read returns the tree that Write wrote. Its files' offsets refer to disk.
// It knows no other EROFS, so the caller checks the disk's root hash first.
func Read(disk io.ReaderAt) (*Node, error) {
	super := make([]byte, superSize)
	if _, err := disk.ReadAt(super, superOffset); err != nil {
		return nil, err
	}
	if le.Uint32(super) != magic {
		return nil, errForeign
	}
	return reader{disk, map[uint64]*Node{}}.node(uint64(le.Uint16(super[14:])))
}

type reader struct {
	disk io.ReaderAt
	seen map[uint64]*Node
}

func (r reader) node(nid uint64) (*Node, error) {
	if n := r.seen[nid]; n != nil {
		if n.Type() == TypeDir {
			return nil, errForeign
		}
		return n, nil
	}
	b, at := make([]byte, inodeSize), int64(nid)*slotSize
	if _, err := r.disk.ReadAt(b, at); err != nil {
		return nil, err
	}
	n := &Node{
		Mode: le.Uint16(b[4:]), Size: int64(le.Uint64(b[8:])), Offset: int64(le.Uint32(b[16:])) * BlockSize,
		UID: le.Uint32(b[24:]), GID: le.Uint32(b[28:]), Mtime: int64(le.Uint64(b[32:])), Nanos: le.Uint32(b[40:]),
	}
	if r.seen[nid] = n; n.Type() == TypeFile || n.Type() == TypeFIFO {
		return n, nil
	}
	if n.Size < 0 || n.Size > maxMetadata {
		return nil, errForeign
	}
	data, whole := make([]byte, n.Size), n.Size-n.inline()
	if _, err := r.disk.ReadAt(data[:whole], n.Offset); err != nil {
		return nil, err
	}
	if _, err := r.disk.ReadAt(data[whole:], at+inodeSize); err != nil {
		return nil, err
	}
	if n.Type() == TypeSymlink {
		n.Target = string(data)
		return n, nil
	}
	n.Children = map[string]*Node{}
	for ; len(data) > 0; data = data[min(len(data), BlockSize):] {
		if err := r.children(n, data[:min(len(data), BlockSize)]); err != nil {
			return nil, err
		}
	}
	return n, nil
}

// children reads one block of a directory.
func (r reader) children(dir *Node, block []byte) (err error) {
	if len(block) < direntSize || int(le.Uint16(block[8:])) > len(block) {
		return errForeign
	}
	end := len(block)
	for end > 0 && block[end-1] == 0 {
		end--
	}
	// Backwards, since each name ends where the next begins.
	for i := int(le.Uint16(block[8:]))/direntSize - 1; i >= 0; i-- {
		dirent := block[i*direntSize:]
		start := int(le.Uint16(dirent[8:]))
		if start >= end {
			return errForeign
		}
		if name := string(block[start:end]); name != "." && name != ".." {
			if dir.Children[name], err = r.node(le.Uint64(dirent)); err != nil {
				return err
			}
		}
		end = start
	}
	return nil
}
