// Package verity computes dm-verity hash trees: format 1, SHA-256, blocks of
// 4096 bytes, no salt and no superblock. It keeps one block for each level in
// memory, whatever the size of the data.
package verity

import (
	"crypto/sha256"
	"errors"
)

// BlockSize is the size of a data block and of a hash block.
const BlockSize = 4096

const fanOut = BlockSize / sha256.Size

// levelSizes returns the number of blocks in each level, from the leaves up.
func levelSizes(dataBlocks int64) []int64 {
	var sizes []int64
	for n := dataBlocks; n > 1; {
		n = (n + fanOut - 1) / fanOut
		sizes = append(sizes, n)
	}
	return sizes
}

// DiskSize returns the size in bytes of the data and the tree together.
func DiskSize(dataBlocks int64) int64 {
	total := dataBlocks
	for _, n := range levelSizes(dataBlocks) {
		total += n
	}
	return total * BlockSize
}

// Tree hashes the data that is written to it.
type Tree struct {
	emit    func(block []byte, offset int64) error
	levels  []level
	partial []byte // of a data block
	missing int64  // bytes of data
	root    [sha256.Size]byte
}

type level struct {
	block  []byte
	offset int64
}

// New returns a Tree for so many blocks. It passes each finished hash block to
// emit, with its offset on a disk where the tree follows the data.
func New(dataBlocks int64, emit func(block []byte, offset int64) error) *Tree {
	t := &Tree{emit: emit, missing: dataBlocks * BlockSize}
	offset := DiskSize(dataBlocks) // the leaves are stored last
	for _, n := range levelSizes(dataBlocks) {
		offset -= n * BlockSize
		t.levels = append(t.levels, level{make([]byte, 0, BlockSize), offset})
	}
	return t
}

func (t *Tree) Write(p []byte) (int, error) {
	if t.missing -= int64(len(p)); t.missing < 0 {
		return 0, errors.New("more data than the hash tree covers")
	}
	for rest := p; len(rest) > 0; {
		n := min(len(rest), BlockSize-len(t.partial))
		t.partial, rest = append(t.partial, rest[:n]...), rest[n:]
		if len(t.partial) == BlockSize {
			if err := t.add(0, t.partial); err != nil {
				return 0, err
			}
			t.partial = t.partial[:0]
		}
	}
	return len(p), nil
}

// add records the hash of block in level i. Above the last level is the root.
func (t *Tree) add(i int, block []byte) error {
	sum := sha256.Sum256(block)
	if i == len(t.levels) {
		t.root = sum
		return nil
	}
	l := &t.levels[i]
	if l.block = append(l.block, sum[:]...); len(l.block) < BlockSize {
		return nil
	}
	return t.flush(i)
}

func (t *Tree) flush(i int) error {
	l := &t.levels[i]
	block := l.block[:BlockSize]
	clear(block[len(l.block):])
	if err := t.emit(block, l.offset); err != nil {
		return err
	}
	l.block, l.offset = l.block[:0], l.offset+BlockSize
	return t.add(i+1, block)
}

// Root emits the remaining hash blocks and returns the root hash.
func (t *Tree) Root() ([sha256.Size]byte, error) {
	if t.missing != 0 {
		return [sha256.Size]byte{}, errors.New("less data than the hash tree covers")
	}
	for i := range t.levels {
		if len(t.levels[i].block) > 0 {
			if err := t.flush(i); err != nil {
				return [sha256.Size]byte{}, err
			}
		}
	}
	return t.root, nil
}
