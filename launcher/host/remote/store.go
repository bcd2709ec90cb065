package remote

import (
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/launcher/internal/cache"
)

// A store holds uploaded files. Tenants share none, not even equal ones: an upload
// that could be skipped would tell one what another runs.
type store struct {
	dir      string
	freeDisk func(dir string) (int64, error)

	mu    sync.Mutex
	blobs map[blobID]*blob
}

type blobID struct {
	tenant string
	digest manifest.Bytes32
}

type blob struct {
	size int64
	// written is zero while the file is being uploaded.
	written, used time.Time
	// pins counts the VMs that use it, and its upload.
	pins int
}

// charge is at least a MiB, which bounds the number of files too.
func charge(size int64) int64 { return max(size, mib) }

func openStore(dir string, freeDisk func(string) (int64, error)) (*store, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(os.MkdirAll(dir, 0o700), atomicfile.Sweep(dir)); err != nil {
		return nil, err
	}
	s := &store{dir: dir, freeDisk: freeDisk, blobs: make(map[blobID]*blob)}
	names, err := fs.Glob(os.DirFS(dir), "*/*")
	for _, name := range names {
		id := blobID{tenant: filepath.Dir(name)}
		if !idPattern().MatchString(id.tenant) || id.digest.UnmarshalText([]byte(filepath.Base(name))) != nil {
			continue
		}
		if info, err := os.Stat(s.path(id)); err == nil {
			s.blobs[id] = &blob{size: info.Size(), written: info.ModTime(), used: info.ModTime()}
		}
	}
	return s, err
}

func (s *store) path(id blobID) string { return filepath.Join(s.dir, id.tenant, id.digest.String()) }

// whole returns a blob whose file is as it was left, or nil.
func (s *store) whole(id blobID) *blob {
	b := s.blobs[id]
	if b == nil || b.written.IsZero() {
		return nil
	}
	if info, err := os.Stat(s.path(id)); err != nil || info.Size() != b.size || !info.ModTime().Equal(b.written) {
		s.remove(id)
		return nil
	}
	return b
}

func (s *store) remove(id blobID) {
	delete(s.blobs, id)
	_ = os.Remove(s.path(id)) // or else the next start finds it
}

// pin keeps files from being evicted or pruned, or lists those that are missing.
func (s *store) pin(t *Tenant, files []*file) (unpin func(), err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var found []*blob
	var total int64
	var held cache.Held
	defer func() {
		if err != nil {
			held.Release()
		}
	}()
	missing := refuse(codeMissing, "the runner lacks some of the VM's files")
	for _, f := range files {
		total += charge(f.Size)
		_ = held.Add(s.path(blobID{t.ID, f.SHA256})) // or else it is missing
		if b := s.whole(blobID{t.ID, f.SHA256}); b == nil {
			missing.Missing = append(missing.Missing, f.SHA256)
		} else if b.size != f.Size {
			return nil, refuse(codeInvalid, "the file %s has %d bytes, and not %d", f.SHA256, b.size, f.Size)
		} else {
			b.used, found = time.Now(), append(found, b)
		}
	}
	if total > t.Quota.Storage {
		return nil, overStorage(t, total)
	} else if len(missing.Missing) > 0 {
		return nil, missing
	}
	add := func(n int) {
		for _, b := range found {
			b.pins, b.used = b.pins+n, time.Now()
		}
	}
	add(1)
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		add(-1)
		held.Release()
	}, nil
}

func overStorage(t *Tenant, size int64) error {
	return refuse(codeTooLarge, "the tenant %q has a quota of %s for storage, and the job's boot files and image need %s", t.Name, showSize(t.Quota.Storage), showSize(size))
}

// put stores body if it is what f says. promised is disk space that VMs may yet use.
func (s *store) put(t *Tenant, f file, promised int64, body io.Reader) error {
	id := blobID{t.ID, f.SHA256}
	b, err := s.reserve(t, id, f.Size, promised)
	if b == nil {
		return err
	}
	written, err := s.write(id, body)
	s.mu.Lock()
	defer s.mu.Unlock()
	if b.written, b.used, b.pins = written, time.Now(), 0; err != nil {
		s.remove(id)
	}
	return err
}

// reserve makes room by evicting the tenant's own files, the longest unused first.
// It returns nil if the file is there already.
func (s *store) reserve(t *Tenant, id blobID, size, promised int64) (*blob, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.whole(id) != nil:
		return nil, nil
	case s.blobs[id] != nil:
		return nil, refuse(codeLater, "another upload of the file is under way")
	case charge(size) > t.Quota.Storage:
		return nil, overStorage(t, size)
	}
	free, err := s.freeDisk(s.dir)
	if err != nil {
		return nil, err
	}
	free -= promised + diskReserve
	room := t.Quota.Storage
	var idle []blobID
	for other, b := range s.blobs {
		if b.written.IsZero() {
			free -= b.size
		}
		if other.tenant == t.ID {
			if room -= charge(b.size); b.pins == 0 {
				idle = append(idle, other)
			}
		}
	}
	slices.SortFunc(idle, func(a, b blobID) int { return s.blobs[a].used.Compare(s.blobs[b].used) })
	n := 0
	for ; n < len(idle) && (room < charge(size) || free < size); n++ {
		room, free = room+charge(s.blobs[idle[n]].size), free+s.blobs[idle[n]].size
	}
	if room < charge(size) {
		return nil, refuse(codeBusy, "the files that the tenant %q is using leave no room for %s more in its quota of %s for storage", t.Name, showSize(size), showSize(t.Quota.Storage))
	} else if free < size {
		return nil, lacks("storage", showSize(size))
	}
	for _, other := range idle[:n] {
		s.remove(other)
	}
	s.blobs[id] = &blob{size: size, pins: 1}
	return s.blobs[id], nil
}

func (s *store) write(id blobID, body io.Reader) (written time.Time, err error) {
	f, err := atomicfile.Create(s.dir, 0o400)
	if err != nil {
		return written, err
	}
	defer f.Discard()
	if digest, err := digestOf(io.TeeReader(body, f)); err != nil {
		return written, err
	} else if digest != id.digest {
		return written, refuse(codeInvalid, "the upload's SHA-256 is %s, and not %s", digest, id.digest)
	}
	if err := os.MkdirAll(filepath.Dir(s.path(id)), 0o700); err != nil {
		return written, err
	}
	if err := f.Commit(s.path(id)); err != nil {
		return written, err
	}
	info, err := os.Stat(s.path(id))
	if err != nil {
		return written, err
	}
	return info.ModTime(), nil
}

func digestOf(r io.Reader) (manifest.Bytes32, error) {
	h := sha256.New()
	_, err := io.CopyBuffer(h, r, make([]byte, 256<<10))
	return manifest.Bytes32(h.Sum(nil)), err
}

func digestOfFile(ctx context.Context, path string) (manifest.Bytes32, error) {
	f, err := os.Open(path)
	if err != nil {
		return manifest.Bytes32{}, err
	}
	defer func() { _ = f.Close() }()
	defer context.AfterFunc(ctx, func() { _ = f.Close() })()
	return digestOf(f)
}

// scrub removes what was damaged while no server ran, so that it is uploaded again.
func (s *store) scrub(ctx context.Context, log *slog.Logger) {
	s.mu.Lock()
	all := maps.Clone(s.blobs)
	s.mu.Unlock()
	for id, b := range all {
		digest, err := digestOfFile(ctx, s.path(id))
		if ctx.Err() != nil {
			return
		}
		s.mu.Lock()
		if err == nil && digest != id.digest && s.blobs[id] == b {
			log.Warn("removed a damaged file", "path", s.path(id))
			s.remove(id)
		}
		s.mu.Unlock()
	}
}

// removeAllBut removes the idle files of other tenants than those that exist.
func (s *store) removeAllBut(exists func(tenant string) bool) {
	for tenant := range s.usage() {
		if exists(tenant) {
			continue
		}
		s.mu.Lock()
		for id, b := range s.blobs {
			if id.tenant == tenant && b.pins == 0 {
				s.remove(id)
			}
		}
		s.mu.Unlock()
		_ = os.Remove(filepath.Join(s.dir, tenant)) // if it is empty
	}
}

// usage is by the tenants' ids.
func (s *store) usage() map[string]int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	sums := make(map[string]int64)
	for id, b := range s.blobs {
		sums[id.tenant] += charge(b.size)
	}
	return sums
}
