package manifest

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"hash"
)

// A Kind says what an entry of a Tree is.
type Kind byte

// The kinds of entry. Times and the other permission bits are no part of a Tree.
const (
	File       Kind = 'f'
	Executable Kind = 'x'
	Folder     Kind = 'd'
	Link       Kind = 'l'
)

// A Tree digests a file or a folder. The zero value is ready for use.
type Tree struct {
	entries hash.Hash
	file    string
}

// Add records the next entry: the root first, with path ".", then each folder's
// entries depth first in byte order of their names. content is the SHA-256 of a
// file, the target of a link, or nil for a folder.
func (t *Tree) Add(kind Kind, path string, content []byte) {
	if t.entries == nil {
		t.entries = sha256.New()
		if kind == File || kind == Executable {
			t.file = hex.EncodeToString(content)
		}
	}
	record := binary.BigEndian.AppendUint32([]byte{byte(kind)}, uint32(len(path)))
	record = binary.BigEndian.AppendUint32(append(record, path...), uint32(len(content)))
	t.entries.Write(append(record, content...))
}

// Sum returns "sha256:HEX" for a single file, where HEX is what sha256sum
// prints, and "tree-sha256:HEX" for a folder. It is empty before the first Add.
func (t *Tree) Sum() string {
	switch {
	case t.entries == nil:
		return ""
	case t.file != "":
		return "sha256:" + t.file
	}
	return "tree-sha256:" + hex.EncodeToString(t.entries.Sum(nil))
}
