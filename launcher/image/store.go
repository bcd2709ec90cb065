package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"
	"unicode"

	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/image/internal/oci"
	"github.com/cloister/cloister/launcher/internal/cache"
)

// Store converts images and keeps their disks. Any number of processes and
// goroutines may use one folder at once, and any may be killed at any time.
type Store struct {
	// Dir is the store's folder. It is made on first use.
	Dir string
	// Progress, unless nil, is called as a conversion advances. A total of 0 is unknown.
	Progress func(what string, done, total int64)
	// Warn, unless nil, lets Get use the image that a tag last named when its
	// registry cannot be reached, and is told so. If it is nil, Get fails instead.
	Warn func(message string)
}

var errNoDir = errors.New("the image store has no folder")

// Get returns the disk of an image, converting it if the store has none. The
// ref is a registry reference, or the path of an OCI layout or of an archive
// from `docker save`, with :NAME after it if that holds several images. The root
// hash of a stored disk, or a name given to Extend, comes before those.
func (s *Store) Get(ctx context.Context, ref string) (*Disk, error) {
	if s.Dir == "" {
		return nil, errNoDir
	}
	r, built, err := s.getBuilt(ref)
	switch {
	case built:
	case oci.IsLocal(ref):
		r, err = s.getLocal(ctx, ref)
	default:
		r, err = s.getRemote(ctx, ref)
	}
	if err != nil {
		return nil, plainError{fmt.Errorf("image %s: %w", ref, err)}
	}
	return s.disk(r), nil
}

func (s *Store) getRemote(ctx context.Context, ref string) (record, error) {
	remote, err := oci.OpenRemote(ref)
	if err != nil {
		return record{}, err
	}
	defer remote.Close()
	want := record{Source: remote.Name(), Name: ref}
	if want.Digest, err = s.resolve(ctx, remote); err != nil {
		return s.lastKnown(want, err)
	}
	// An image ID that stands in for a digest names no manifest.
	if have, ok := s.find(func(r record) bool { return r.Digest == want.Digest && r.Digest != r.ID }); ok {
		return s.alias(ctx, want, have)
	}
	im, err := remote.Image(ctx, want.Digest)
	if err != nil {
		return record{}, err
	}
	return s.obtain(ctx, want, im)
}

// resolve does not keep a caller waiting for a slow registry if lastKnown has an answer.
func (s *Store) resolve(ctx context.Context, remote *oci.Remote) (string, error) {
	if _, ok := s.find(func(r record) bool { return r.Source == remote.Name() && !r.Superseded }); ok && s.Warn != nil {
		return remote.ResolveWithin(ctx, 10*time.Second)
	}
	return remote.Resolve(ctx)
}

// lastKnown answers for a tag that could not be resolved. A registry that says
// no is believed; only one that says nothing is passed over, and never silently.
func (s *Store) lastKnown(want record, cause error) (record, error) {
	have, ok := s.find(func(r record) bool { return r.Source == want.Source && !r.Superseded })
	if !ok || !errors.Is(cause, oci.ErrUnreachable) {
		return record{}, cause
	}
	if s.Warn == nil {
		return record{}, fmt.Errorf("%w, or ask for the cached %s@%s", cause, want.Name, have.Digest)
	}
	s.Warn(plain(fmt.Sprintf("using the cached %s@%s, which may be out of date: %v", want.Name, have.Digest, cause)))
	have.Name = want.Name
	return have, nil
}

func (s *Store) getLocal(ctx context.Context, ref string) (record, error) {
	local, err := oci.OpenLocal(ref)
	if err != nil {
		return record{}, err
	}
	defer local.Close()
	want := record{Source: localSource(local.Path, local.Tag), Name: filepath.Base(local.Path)}
	if local.Tag != "" {
		want.Name += ":" + local.Tag
	}
	if local.Packed() {
		return s.getPacked(ctx, want, local)
	}
	im, err := local.Image(ctx, nil, nil)
	if err != nil {
		return record{}, err
	}
	return s.obtain(ctx, want, im)
}

// localSource cannot be mistaken for a registry reference, which has no space.
func localSource(path, tag string) string { return fmt.Sprintf("file %q %q", path, tag) }

// getPacked handles a compressed archive, whose documents can be reached only by
// unpacking all of it. It does so only if the file is new or has changed.
func (s *Store) getPacked(ctx context.Context, want record, local *oci.Local) (_ record, err error) {
	if want.Stamp, err = local.Stamp(); err != nil {
		return record{}, err
	}
	unchanged := func(r record) bool { return r.Source == want.Source && r.Stamp == want.Stamp }
	if have, ok := s.find(unchanged); ok {
		return have, nil
	}
	dir, unlock, err := s.workshop(ctx, "archive")
	if err != nil {
		return record{}, err
	}
	defer unlock()
	if have, ok := s.find(unchanged); ok {
		return have, nil
	}
	scratch, err := atomicfile.Create(dir, 0o600)
	if err != nil {
		return record{}, err
	}
	defer scratch.Discard()
	im, err := local.Image(ctx, scratch.File, s.meter(ctx, "unpacking", want, local.Size()))
	if err != nil {
		return record{}, err
	}
	return s.obtain(ctx, want, im)
}

// obtain finds or makes the disk of im. Its ID is a safe key, whoever supplied
// it, because a disk is stored only once its layers have matched that ID.
func (s *Store) obtain(ctx context.Context, want record, im *oci.Image) (record, error) {
	want.Digest, want.ID = im.Digest, im.ID
	same := func(r record) bool { return r.ID == im.ID }
	if have, ok := s.find(same); ok {
		return s.alias(ctx, want, have)
	}
	// Sixteen locks let most images convert side by side, without a lock file for each.
	dir, unlock, err := s.workshop(ctx, strings.TrimPrefix(im.ID, "sha256:")[:1])
	if err != nil {
		return record{}, err
	}
	defer unlock()
	if have, ok := s.find(same); ok {
		return s.alias(ctx, want, have)
	}
	drop := im.KeepLayers(filepath.Join(dir, "layers"), func(size int64) io.Writer { return s.meter(ctx, "resuming", want, size) })
	r, err := s.convert(ctx, dir, want, im)
	if !oci.Interrupted(ctx, err) {
		drop()
	}
	return r, err
}

func (s *Store) convert(ctx context.Context, dir string, want record, im *oci.Image) (record, error) {
	b, err := newBuilder(dir, im.MaxSize)
	if err != nil {
		return record{}, err
	}
	defer b.discard()

	reading := s.meter(ctx, "reading", want, 0)
	for _, layer := range im.Layers {
		reading.total += layer.Size()
	}
	for i, layer := range im.Layers {
		if err := layer.Read(ctx, reading, func(tar io.Reader) error { return b.apply(ctx, tar) }); err != nil {
			return record{}, fmt.Errorf("layer %d: %w", i+1, err)
		}
	}
	c := im.Config
	config := wire.ImageConfig{Env: c.Env, Entrypoint: c.Entrypoint, Cmd: c.Cmd, WorkingDir: c.WorkingDir}
	if config.UID, config.GID, err = b.tree.User(c.User); err != nil {
		return record{}, err
	}
	d, err := b.write(config, s.meter(ctx, "converting", want, 0))
	if err != nil {
		return record{}, err
	}
	// Flushed here, so that the commit does not hold up the index.
	if err := b.disk.Sync(); err != nil {
		return record{}, err
	}
	want.RootHash, want.Blocks, want.Added = d.RootHash, d.Blocks, time.Now().UTC()
	return want, s.update(ctx, func(records []record) ([]record, error) {
		return insert(records, want), b.disk.Commit(s.disk(want).Path)
	})
}

// workshop returns a folder for temporaries that is the caller's alone until it unlocks.
func (s *Store) workshop(ctx context.Context, name string) (dir string, unlock func(), err error) {
	return claim(ctx, filepath.Join(s.root(), "work", name), func() {
		if s.Progress != nil {
			s.Progress("waiting for another conversion", 0, 0)
		}
	})
}

// claim makes and locks dir, and clears away what a killed holder left in it.
func claim(ctx context.Context, dir string, waiting func()) (_ string, unlock func(), err error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return "", nil, err
	}
	if unlock, err = cache.Lock(ctx, filepath.Join(dir, "lock"), waiting); err != nil {
		return "", nil, err
	}
	if err := atomicfile.Sweep(dir); err != nil {
		unlock()
		return "", nil, err
	}
	return dir, unlock, nil
}

func (s *Store) meter(ctx context.Context, verb string, r record, total int64) *meter {
	return &meter{ctx: ctx, report: s.Progress, what: plain(verb + " " + r.Name), total: total}
}

// plainError keeps what an image or a registry said from acting on a terminal.
type plainError struct{ err error }

func (e plainError) Error() string { return plain(e.err.Error()) }
func (e plainError) Unwrap() error { return e.err }

func plain(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsGraphic(r) {
			return r
		}
		return unicode.ReplacementChar
	}, fmt.Sprintf("%.2000s", text))
}
