// Package snapshot keeps guests that have booted and done nothing else, in a
// folder that is private to one user and shared by all of that user's processes.
package snapshot

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/launcher/internal/cache"
)

const (
	// maxMemory bounds one snapshot. A guest has used about 100M when it is saved,
	// and a 64th of its memory.
	maxMemory = 1 << 30
	// These bound the folder. Those unused for longest go first.
	maxBytes   = 2 << 30
	maxEntries = 32
	// maxIdle ends those of earlier agents and kernels, which nothing opens again.
	maxIdle = 7 * 24 * time.Hour

	// patience bounds the wait for another's boot. That process may be suspended.
	patience = time.Minute
	// respite is how long after a failure no snapshot is tried, so that where none
	// can be made a run does not always boot twice.
	respite = 10 * time.Minute

	savedSuffix, failedSuffix = ".snapshot", ".failed"
)

// A Key names a snapshot by everything that went into it.
type Key struct {
	ID string `json:"id"`
	// Memory is the size of the guest's memory, in whole pages.
	Memory int64 `json:"memory"`
}

// NewKey returns a Key that changes with setting, or when any of the files is
// written to or replaced.
func NewKey(setting string, memory int64, files ...string) (Key, error) {
	h := sha256.New()
	_, _ = fmt.Fprintf(h, "%d %q %d", version, setting, memory)
	for _, path := range files {
		info, err := os.Stat(path)
		if err != nil {
			return Key{}, err
		}
		_, _ = fmt.Fprintf(h, " %q %s", path, identity(info))
	}
	return Key{ID: fmt.Sprintf("%.16x", h.Sum(nil)), Memory: memory &^ (pageSize - 1)}, nil
}

// A Store is the folder.
type Store struct{ dir string }

// OpenStore makes the folder if need be. It refuses one that is another user's, who
// could put any guest there with any measurement.
func OpenStore(dir string) (*Store, error) {
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return nil, err
	}
	_ = os.Mkdir(dir, 0o700) // or else Lstat fails
	info, err := os.Lstat(dir)
	if err != nil {
		return nil, err
	}
	if !info.IsDir() || !ours(info) {
		return nil, fmt.Errorf("%s is not a folder of this user's", dir)
	}
	if info.Mode().Perm() != 0o700 {
		err = os.Chmod(dir, 0o700)
	}
	return &Store{dir}, err
}

func (s *Store) path(key Key, suffix string) string { return filepath.Join(s.dir, key.ID+suffix) }

// Open returns the snapshot of key. The caller must go on to CheckMemory.
func (s *Store) Open(key Key) (*Snapshot, error) {
	path := s.path(key, savedSuffix)
	f, err := cache.Hold(path)
	if err != nil {
		return nil, err
	}
	saved, err := read(f, key)
	if info, statErr := f.Stat(); err == nil && (statErr != nil || !ours(info)) {
		err = ErrDamaged
	}
	if err != nil {
		_ = f.Close()
		return nil, err
	}
	_ = os.Chtimes(path, time.Time{}, time.Now()) // or else it is evicted early
	return saved, nil
}

// Put writes a snapshot, in place of any that key had, and evicts others.
// VMs that use those keep them until they end.
func (s *Store) Put(ctx context.Context, key Key, saved *Snapshot) error {
	// A jailed VMM reads it through a link in its own folder.
	f, err := atomicfile.Create(s.dir, 0o444)
	if err != nil {
		return err
	}
	defer f.Discard()
	if err := write(ctx, f.File, key, saved); err != nil {
		return err
	}
	if err := f.Chmod(0o444); err != nil {
		return err
	}
	defer s.evict(maxBytes)
	return f.Commit(s.path(key, savedSuffix))
}

// Remove removes a snapshot that Open returned, unless it has been replaced since.
func (s *Store) Remove(key Key, saved *Snapshot) {
	opened, _ := saved.Memory.Stat()
	if current, err := os.Stat(s.path(key, savedSuffix)); err == nil && os.SameFile(opened, current) {
		_ = os.Remove(s.path(key, savedSuffix)) // or else Put replaces it
	}
}

// GiveUp records that no snapshot could be made for key, and why.
func (s *Store) GiveUp(key Key, cause error) {
	_ = os.WriteFile(s.path(key, failedSuffix), []byte(cause.Error()+"\n"), 0o600)
	s.evict(maxBytes)
}

// GivenUp reports whether GiveUp was called lately.
func (s *Store) GivenUp(key Key) bool {
	info, err := os.Stat(s.path(key, failedSuffix))
	return err == nil && time.Since(info.ModTime()).Abs() < respite
}

// Lock waits its turn to make the snapshot of key. That only saves work, since Put
// is safe without it, so it cannot fail.
func (s *Store) Lock(ctx context.Context, key Key) (unlock func()) {
	f, err := os.OpenFile(filepath.Join(s.dir, "lock"), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return func() {}
	}
	for deadline := time.Now().Add(patience); heldElsewhere(f, key) && ctx.Err() == nil && time.Now().Before(deadline); {
		time.Sleep(20 * time.Millisecond)
	}
	return func() { _ = f.Close() }
}

func (s *Store) evict(budget int64) {
	entries, _ := os.ReadDir(s.dir)
	var files []fs.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && entry.Name() != "lock" {
			files = append(files, info)
		}
	}
	slices.SortFunc(files, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	for i, info := range files {
		budget -= allocated(info)
		// Anything else is the record of a failure, or a temporary file.
		expired := filepath.Ext(info.Name()) != savedSuffix && time.Since(info.ModTime()) > respite
		if budget < 0 || i >= maxEntries || expired || time.Since(info.ModTime()) > maxIdle {
			_ = os.Remove(filepath.Join(s.dir, info.Name()))
		}
	}
}
