package collateral

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"iter"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/cloister/cloister/attest/shared/atomicfile"
)

const (
	entryVersion = 1
	maxInMemory  = 1024
	// unchecked starts the key of an answer that came when no verifier was waiting. It is
	// kept apart, and replaces the entry proper once a verifier has found it sound.
	unchecked = "unchecked "
)

// An entry is one cached answer, and the content of its file.
type entry struct {
	Version int       `json:"version"`
	Fetched time.Time `json:"fetched"`
	Files   [][]byte  `json:"files"`
}

// A cache keeps entries in memory, and in dir if that is set. A file that cannot
// be read is a miss, and one that cannot be written is not kept: neither is a
// reason to withhold a verdict.
type cache struct {
	dir    string
	memory table[entry]
}

func cachePath(dir, key, suffix string) string {
	sum := sha256.Sum256([]byte(key))
	return filepath.Join(dir, hex.EncodeToString(sum[:16])+suffix)
}

// entries yields the entry in memory, then the one on disk, which another
// process may have renewed, and then the unchecked ones. With each comes whether it is checked.
func (c *cache) entries(key string) iter.Seq2[entry, bool] {
	return func(yield func(entry, bool) bool) {
		for _, k := range []string{key, unchecked + key} {
			if e, ok := c.memory.get(k); ok && !yield(e, k == key) {
				return
			}
			if e, ok := c.read(k); ok && !yield(e, k == key) {
				return
			}
		}
	}
}

func (c *cache) read(key string) (e entry, ok bool) {
	if c.dir == "" {
		return e, false
	}
	data, err := os.ReadFile(cachePath(c.dir, key, ".json"))
	return e, err == nil && json.Unmarshal(data, &e) == nil && e.Version == entryVersion
}

func (c *cache) write(key string, e entry) {
	// Of the callers that shared an answer, one writes it.
	if old := c.memory.put(key, e); c.dir == "" || old.Fetched.Equal(e.Fetched) {
		return
	}
	if data, err := json.Marshal(e); err == nil {
		writeIfPossible(cachePath(c.dir, key, ".json"), data)
	}
}

// store keeps an entry that a verifier has found sound.
func (c *cache) store(key string, e entry) {
	c.write(key, e)
	if c.memory.remove(unchecked + key); c.dir != "" {
		_ = os.Remove(cachePath(c.dir, unchecked+key, ".json")) // there seldom is one
	}
}

func writeIfPossible(path string, data []byte) {
	if os.MkdirAll(filepath.Dir(path), 0o700) == nil {
		_ = atomicfile.WriteFile(path, data, 0o600)
	}
}

// A table is a map of bounded size that is safe for concurrent use.
type table[V entry | *flight] struct {
	mu     sync.Mutex
	values map[string]V
}

func (t *table[V]) get(key string) (V, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	v, ok := t.values[key]
	return v, ok
}

func (t *table[V]) remove(key string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.values, key)
}

// put returns the value that it replaced. A full table drops one at random.
func (t *table[V]) put(key string, v V) V {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.values == nil {
		t.values = map[string]V{}
	}
	old, replaced := t.values[key]
	if !replaced && len(t.values) >= maxInMemory {
		for victim := range t.values {
			delete(t.values, victim)
			break
		}
	}
	t.values[key] = v
	return old
}
