//go:build linux && amd64

package scratch

import (
	"crypto/cipher"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"io"
	"math"
	"slices"

	"golang.org/x/crypto/chacha20poly1305"
	"golang.org/x/sys/unix"
)

const (
	blockSize = 4096
	// A block takes a slot on the host's disk: its ciphertext, and a sector for its tag.
	slotSize   = blockSize + 512
	sealedSize = blockSize + chacha20poly1305.Overhead
	// maxRun is the most blocks that are read or written at once.
	maxRun = 64
	// versionSize bytes of memory for each block come to a thousandth of the disk.
	versionSize = 4
)

type disk interface {
	io.ReaderAt
	io.WriterAt
}

// A store encrypts blocks under a key that it alone has. A block's nonce is its
// number and the count of writes to it, and the counts stay in memory. So no nonce
// is used twice, and only the latest write to that very block can be opened.
type store struct {
	disk     disk
	aead     cipher.AEAD
	versions []byte
	slots    []byte // aligned, for direct I/O
	nonce    [chacha20poly1305.NonceSize]byte
}

func newStore(d disk, blocks int64) (*store, error) {
	key := make([]byte, chacha20poly1305.KeySize)
	_, _ = rand.Read(key) // documented never to fail
	aead, err := chacha20poly1305.New(key)
	if err != nil {
		return nil, err
	}
	// It is all taken now, before the workload is given what is left.
	const buffer = maxRun * slotSize
	memory, err := unix.Mmap(-1, 0, buffer+int(blocks)*versionSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_POPULATE)
	if err != nil {
		return nil, err
	}
	return &store{disk: d, aead: aead, slots: memory[:buffer], versions: memory[buffer:]}, nil
}

func (s *store) version(block int64) []byte { return s.versions[block*versionSize:][:versionSize] }

func (s *store) nonceOf(block int64) []byte {
	binary.LittleEndian.PutUint64(s.nonce[:], uint64(block))
	copy(s.nonce[8:], s.version(block))
	return s.nonce[:]
}

// write stores up to maxRun whole blocks.
func (s *store) write(first int64, data []byte) error {
	count := int64(len(data) / blockSize)
	for i := range count {
		version := binary.LittleEndian.Uint32(s.version(first + i))
		if version == math.MaxUint32 {
			return errors.New("one block was written too often")
		}
		binary.LittleEndian.PutUint32(s.version(first+i), version+1)
		slot := s.slots[i*slotSize:][:slotSize]
		s.aead.Seal(slot[:0], s.nonceOf(first+i), data[i*blockSize:][:blockSize], nil)
		clear(slot[sealedSize:])
	}
	_, err := s.disk.WriteAt(s.slots[:count*slotSize], first*slotSize)
	return err
}

// read fills data with up to maxRun whole blocks. One that was never written is
// zero, whatever the host has there.
func (s *store) read(first int64, data []byte) error {
	count := int64(len(data) / blockSize)
	if !isZero(s.versions[first*versionSize:][:count*versionSize]) {
		if _, err := s.disk.ReadAt(s.slots[:count*slotSize], first*slotSize); err != nil {
			return err
		}
	}
	for i := range count {
		block := data[i*blockSize:][:blockSize]
		if isZero(s.version(first + i)) {
			clear(block)
		} else if _, err := s.aead.Open(block[:0], s.nonceOf(first+i), s.slots[i*slotSize:][:sealedSize], nil); err != nil {
			return ErrTampered
		}
	}
	return nil
}

func isZero(b []byte) bool { return !slices.ContainsFunc(b, func(c byte) bool { return c != 0 }) }
