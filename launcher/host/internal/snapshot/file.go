package snapshot

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"

	"github.com/cloister/cloister/attest/measure"
)

// A snapshot is one file, so that it appears whole or not at all:
//
//	the guest's memory, with holes for pages of zeros, for a VMM to map
//	a header: one line of JSON
//	the VMM's state
//	the checksum of header and state, in four bytes
//
// The checksums find damage. What keeps forgery out is the folder's mode.
const (
	version  = 1
	pageSize = 4096
	maxState = 32 << 20
)

type header struct {
	Version     int                 `json:"version"`
	Key         Key                 `json:"key"`
	Measurement measure.Measurement `json:"measurement"`
	MemorySum   uint32              `json:"memory_sum"`
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// ErrDamaged means that a snapshot is not as it was written.
var ErrDamaged = errors.New("the snapshot is damaged")

// A Snapshot is a saved guest. Its holder closes Memory.
type Snapshot struct {
	// Memory starts with the guest's memory.
	Memory *os.File
	State  []byte
	// Measurement is that of the files which the guest booted.
	Measurement measure.Measurement

	size      int64
	memorySum uint32
}

func write(ctx context.Context, out *os.File, key Key, s *Snapshot) error {
	var kept int64
	sum, err := scan(ctx, s.Memory, key.Memory, func(pages []byte, at int64) error {
		if kept += int64(len(pages)); kept > maxMemory {
			return fmt.Errorf("the guest has used more than %dM of memory", maxMemory>>20)
		}
		_, err := out.WriteAt(pages, at)
		return err
	})
	if err != nil {
		return err
	}
	tail, err := json.Marshal(header{Version: version, Key: key, Measurement: s.Measurement, MemorySum: sum})
	if err != nil {
		return err
	}
	tail = append(append(tail, '\n'), s.State...)
	_, err = out.WriteAt(binary.BigEndian.AppendUint32(tail, crc32.Checksum(tail, castagnoli)), key.Memory)
	return err
}

// read checks all but the memory.
func read(f *os.File, key Key) (*Snapshot, error) {
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	size := info.Size() - key.Memory - crc32.Size
	if size <= 0 || size > maxState {
		return nil, ErrDamaged
	}
	tail := make([]byte, size+crc32.Size)
	if _, err := f.ReadAt(tail, key.Memory); err != nil {
		return nil, err
	}
	var h header
	line, state, _ := bytes.Cut(tail[:size], []byte("\n"))
	if crc32.Checksum(tail[:size], castagnoli) != binary.BigEndian.Uint32(tail[size:]) || json.Unmarshal(line, &h) != nil || h.Version != version || h.Key != key {
		return nil, ErrDamaged
	}
	return &Snapshot{Memory: f, State: state, Measurement: h.Measurement, size: key.Memory, memorySum: h.MemorySum}, nil
}

// CheckMemory reads all the memory of a snapshot from a Store. That takes long
// enough to be worth doing while the VMM starts.
func (s *Snapshot) CheckMemory(ctx context.Context) error {
	sum, err := scan(ctx, s.Memory, s.size, func([]byte, int64) error { return nil })
	if err == nil && sum != s.memorySum {
		return ErrDamaged
	}
	return err
}

var zeroPage [pageSize]byte

// scan calls visit with each run of pages that are not all zeros, and returns a
// checksum of those and of their places. It does not depend on where holes are.
func scan(ctx context.Context, f *os.File, size int64, visit func(pages []byte, at int64) error) (sum uint32, err error) {
	buffer := make([]byte, 64*pageSize)
	var place [8]byte
	for at := nextData(f, 0, size); at < size; at = nextData(f, at+int64(len(buffer)), size) {
		if ctx.Err() != nil {
			return 0, context.Cause(ctx)
		}
		chunk := buffer[:min(int64(len(buffer)), size-at)]
		if _, err := f.ReadAt(chunk, at); errors.Is(err, io.EOF) {
			return 0, ErrDamaged
		} else if err != nil {
			return 0, err
		}
		for start := 0; start < len(chunk); {
			end := start
			for ; end < len(chunk) && !bytes.Equal(chunk[end:end+pageSize], zeroPage[:]); end += pageSize {
				binary.BigEndian.PutUint64(place[:], uint64(at)+uint64(end))
				sum = crc32.Update(crc32.Update(sum, castagnoli, place[:]), castagnoli, chunk[end:end+pageSize])
			}
			if err := visit(chunk[start:end], at+int64(start)); err != nil {
				return 0, err
			}
			start = end + pageSize
		}
	}
	return sum, nil
}
