//go:build linux && amd64

package scratch

import (
	"encoding/binary"
	"errors"
	"slices"
)

// The file system is the plainest ext4: no journal and no spare superblocks, since
// it does not outlive the guest. Each group has two bitmaps, an inode table and
// data. Group 0 starts with the superblock and the groups' descriptors.
const (
	groupSize      = 8 * blockSize // in blocks, and also in inodes
	inodeSize      = 256
	groupTables    = 2 + groupSize*inodeSize/blockSize
	descriptorSize = 32

	rootInode, lostInode = 2, 11
)

// A layout counts the blocks and groups of a file system.
type layout struct{ blocks, groups, header int64 }

// plan leaves room for size bytes of files, and at least an inode for each block.
func plan(size int64) layout {
	const perGroup = groupSize - groupTables
	data := (size + blockSize - 1) / blockSize
	// The kernel keeps a fiftieth of all blocks to itself, up to 4096.
	data += min(data/45+64, 4096) + 2
	header := 1 + (data/perGroup+2)*descriptorSize/blockSize + 1
	groups := (data + header + perGroup - 1) / perGroup
	header = 1 + (groups*descriptorSize+blockSize-1)/blockSize
	// The last group must not be all tables.
	blocks := max(header+data+groups*groupTables, (groups-1)*groupSize+groupTables+64)
	return layout{blocks: blocks, groups: groups, header: header}
}

// format writes only the blocks that are not zero.
func (l layout) format(write func(block int64, data []byte) error) error {
	header := make([]byte, l.header*blockSize)
	var allFree int64
	for g := range l.groups {
		// The root and lost+found each have a block, and the first inodes are reserved.
		bitmaps, used, inodes, folders := g*groupSize, int64(groupTables), int64(0), int64(0)
		if g == 0 {
			bitmaps, used, inodes, folders = l.header, l.header+groupTables+2, lostInode, 2
		}
		size := min(groupSize, l.blocks-g*groupSize)
		allFree += size - used
		descriptor := header[blockSize+g*descriptorSize:]
		put32(descriptor, bitmaps, bitmaps+1, bitmaps+2)
		put16(descriptor[12:], size-used, groupSize-inodes, folders)

		bits := make([]byte, 2*blockSize)
		setBits(bits, 0, used)
		setBits(bits, size, groupSize+inodes) // blocks past the end, then the inodes
		if err := write(bitmaps, bits); err != nil {
			return err
		}
	}
	l.superblock(header[1024:], allFree)
	for i := range l.header {
		if err := write(i, header[i*blockSize:][:blockSize]); err != nil {
			return err
		}
	}
	table, data := make([]byte, blockSize), l.header+groupTables
	folderInode(table[(rootInode-1)*inodeSize:], 3, data)
	folderInode(table[(lostInode-1)*inodeSize:], 2, data+1)
	return errors.Join(write(l.header+2, table), write(data, slices.Concat(
		entry(rootInode, ".", 12), entry(rootInode, "..", 12), entry(lostInode, "lost+found", blockSize-24),
		entry(lostInode, ".", 12), entry(rootInode, "..", blockSize-12),
	)))
}

// superblock fills in the kernel's struct ext4_super_block.
func (l layout) superblock(b []byte, free int64) {
	const (
		log4096      = 2
		compatible   = 0x8 | 0x20 | 0x200            // ext_attr, dir_index, sparse_super2
		incompatible = 0x2 | 0x40                    // filetype, extents
		ifWritable   = 0x1 | 0x2 | 0x8 | 0x20 | 0x40 // sparse_super, large_file, huge_file, dir_nlink, extra_isize
	)
	inodes := l.groups * groupSize
	put32(b, inodes, l.blocks, 0, free, inodes-lostInode, 0, log4096, log4096, groupSize, groupSize, groupSize)
	put16(b[0x36:], -1, 0xef53, 1, 1) // never check, the magic, clean, errors as the mount says
	put32(b[0x4c:], 1, 0, lostInode, inodeSize, compatible, incompatible, ifWritable)
	copy(b[0x68:], "cloister scratch") // as its UUID
	b[0xfc] = 1                        // half MD4 indexes folders,
	put32(b[0x160:], 1)                // over signed bytes
}

func folderInode(b []byte, links, block int64) {
	put16(b, 0o40755)
	put32(b[0x04:], blockSize)
	put16(b[0x1a:], links)
	put32(b[0x1c:], blockSize/512)
	put32(b[0x28:], block)
	put16(b[0x80:], 32) // the size of its later fields
}

func entry(inode int64, name string, size int64) []byte {
	const folder = 2
	b := make([]byte, size)
	put32(b, inode)
	put16(b[4:], size, int64(len(name))|folder<<8)
	copy(b[8:], name)
	return b
}

func setBits(b []byte, from, to int64) {
	for i := from; i < to; i++ {
		b[i/8] |= 1 << (i % 8)
	}
}

func put32(b []byte, values ...int64) {
	for i, v := range values {
		binary.LittleEndian.PutUint32(b[4*i:], uint32(v))
	}
}

func put16(b []byte, values ...int64) {
	for i, v := range values {
		binary.LittleEndian.PutUint16(b[2*i:], uint16(v))
	}
}
