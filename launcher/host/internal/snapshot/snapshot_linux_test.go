package snapshot

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/cloister/cloister/attest/measure"
)

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

const size = 1 << 20

// guest has data at both ends, and across the edge of scan's buffer.
func guest() []byte {
	memory := make([]byte, size)
	for _, at := range []int{0, 64*pageSize - 2, size - 4} {
		copy(memory[at:], "data")
	}
	return memory
}

func put(t *testing.T, s *Store, id string) (Key, string) {
	source := filepath.Join(t.TempDir(), "memory")
	check(t, os.WriteFile(source, guest(), 0o600))
	memory, err := os.Open(source)
	key := Key{ID: id, Memory: size}
	check(t, err, s.Put(t.Context(), key, &Snapshot{Memory: memory, State: []byte("a\nstate"), Measurement: measure.Measurement{Digest: []byte{7}}}), memory.Close())
	return key, s.path(key, savedSuffix)
}

func newStore(t *testing.T) *Store {
	s, err := OpenStore(filepath.Join(t.TempDir(), "snapshots"))
	check(t, err)
	return s
}

const versionOne = `{"version":1,"key":{"id":"k","memory":1048576},"measurement":{"Digest":"Bw==","RTMRs":null,"PCRs":null},"memory_sum":2568893694}` + "\na\nstate"

func withSum(tail string) []byte {
	return binary.BigEndian.AppendUint32([]byte(tail), crc32.Checksum([]byte(tail), castagnoli))
}

func TestTheFormat(t *testing.T) {
	_, path := put(t, newStore(t), "k")
	data, err := os.ReadFile(path)
	info, statErr := os.Stat(path)
	if check(t, err, statErr); !bytes.Equal(data, append(guest(), withSum(versionOne)...)) {
		t.Errorf("the file ends in %q", data[size:])
	}
	if allocated(info) > size/4 {
		t.Errorf("five pages take %d bytes", allocated(info))
	}
}

func TestDamageIsFound(t *testing.T) {
	flip := func(at int) func([]byte) []byte {
		return func(data []byte) []byte { data[(at+len(data))%len(data)] ^= 1; return data }
	}
	rewrite := func(old, new string) func([]byte) []byte {
		return func(data []byte) []byte {
			return append(data[:size], withSum(string(bytes.Replace([]byte(versionOne), []byte(old), []byte(new), 1)))...)
		}
	}
	for name, damage := range map[string]func([]byte) []byte{
		"":            func(data []byte) []byte { return data }, // only the holes are gone
		"in memory":   flip(1),
		"in a hole":   flip(size / 2),
		"measurement": flip(size + 72),
		"state":       flip(-5),
		"moved page":  func(data []byte) []byte { copy(data[pageSize:], "data"); clear(data[:4]); return data },
		"cut short":   func(data []byte) []byte { return data[:len(data)-1] },
		"empty":       func([]byte) []byte { return nil },
		"version":     rewrite(`"version":1`, `"version":2`),
		"another key": rewrite(`"k"`, `"l"`),
	} {
		s := newStore(t)
		key, path := put(t, s, "k")
		data, err := os.ReadFile(path)
		check(t, err, os.Remove(path), os.WriteFile(path, damage(data), 0o444))
		saved, err := s.Open(key)
		if err == nil {
			err = saved.CheckMemory(t.Context())
			check(t, saved.Memory.Close())
		}
		if name == "" && (err != nil || string(saved.State) != "a\nstate") || name != "" && !errors.Is(err, ErrDamaged) {
			t.Errorf("%q: got %v", name, err)
		}
	}
}

func TestTheLongestUnusedGo(t *testing.T) {
	s := newStore(t)
	left := func() int { files, _ := os.ReadDir(s.dir); return len(files) }
	oldest, path := put(t, s, "0")
	check(t, os.Chtimes(path, time.Time{}, time.Now().Add(-2*time.Hour)))
	for i := 1; i <= maxEntries; i++ {
		path := s.path(Key{ID: fmt.Sprint(i)}, savedSuffix)
		check(t, os.WriteFile(path, []byte("x"), 0o444), os.Chtimes(path, time.Time{}, time.Now().Add(-time.Hour)))
	}
	used, err := s.Open(oldest)
	check(t, err, used.Memory.Close())
	if s.evict(maxBytes); left() != maxEntries {
		t.Errorf("%d are left", left())
	}
	info, err := os.Stat(path)
	check(t, err)
	s.evict(allocated(info))
	if _, err := os.Stat(path); err != nil || left() != 1 {
		t.Errorf("%d are left, and of the one just used: %v", left(), err)
	}
}

func TestTheFolderIsPrivate(t *testing.T) {
	dir := t.TempDir()
	check(t, os.Chmod(dir, 0o777), os.Symlink(".", dir+"/link"))
	s, err := OpenStore(dir)
	info, statErr := os.Stat(dir)
	if check(t, err, statErr); info.Mode().Perm() != 0o700 {
		t.Errorf("its mode is %v", info.Mode())
	}
	if _, err := OpenStore(dir + "/link"); err == nil {
		t.Error("a link was followed")
	}
	key, path := put(t, s, "k")
	if os.Chown(path, 1, 1) != nil {
		return // only root can give a file away
	}
	if _, err := s.Open(key); err == nil {
		t.Error("another user's snapshot was opened")
	}
	check(t, os.Chown(dir, 1, 1))
	if _, err := OpenStore(dir); err == nil {
		t.Error("another user's folder was opened")
	}
}
