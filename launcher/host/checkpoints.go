package host

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/shared/atomicfile"
)

// A Shelf stores the ciphertext of checkpoints, each under its SHA-256.
type Shelf interface {
	// Put returns once the content is durable. If it fails, the shelf is as it was.
	Put(ctx context.Context, digest manifest.Bytes32, size int64, content io.Reader) error
	// Get returns the content, unchecked, or ErrNoCheckpoint.
	Get(ctx context.Context, digest manifest.Bytes32) (io.ReadCloser, error)
	// Delete succeeds also if there is no such checkpoint.
	Delete(ctx context.Context, digest manifest.Bytes32) error
}

// A Shelver is a Runner that stores checkpoints.
type Shelver interface {
	// Shelf returns nil if the runner is on its caller's machine, and leaves that to it.
	Shelf() Shelf
}

// The failures of a Shelf that a caller can tell apart.
var (
	ErrNoCheckpoint = errors.New("the host does not have the checkpoint")
	ErrNotAsNamed   = errors.New("the checkpoint does not have the digest and size that it is stored under")
)

// A Folder is a Shelf on this machine.
type Folder string

func (f Folder) path(digest manifest.Bytes32) string {
	return filepath.Join(string(f), digest.String())
}

// Put implements Shelf.
func (f Folder) Put(_ context.Context, digest manifest.Bytes32, size int64, content io.Reader) error {
	if err := os.MkdirAll(string(f), 0o700); err != nil {
		return err
	}
	file, err := atomicfile.Create(string(f), 0o600)
	if err != nil {
		return err
	}
	defer file.Discard()
	hash := sha256.New()
	if n, err := io.Copy(io.MultiWriter(file, hash), io.LimitReader(content, size+1)); err != nil {
		return err
	} else if n != size || manifest.Bytes32(hash.Sum(nil)) != digest {
		return ErrNotAsNamed
	}
	if err := file.Commit(f.path(digest)); err != nil {
		return err
	}
	return f.Sync()
}

// Sync makes the names in f durable, and those of the two folders above, which may be as new.
func (f Folder) Sync() error {
	if runtime.GOOS == "windows" {
		return nil // which cannot flush a folder
	}
	for _, name := range []string{string(f), filepath.Dir(string(f)), filepath.Dir(filepath.Dir(string(f)))} {
		dir, err := os.Open(name)
		if err == nil {
			err = errors.Join(dir.Sync(), dir.Close())
		}
		if err != nil && !errors.Is(err, fs.ErrPermission) {
			return fmt.Errorf("flush: %w", err)
		}
	}
	return nil
}

// Get implements Shelf.
func (f Folder) Get(_ context.Context, digest manifest.Bytes32) (io.ReadCloser, error) {
	file, err := os.Open(f.path(digest))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrNoCheckpoint
	} else if err != nil {
		return nil, err
	}
	return file, nil
}

// Delete implements Shelf.
func (f Folder) Delete(_ context.Context, digest manifest.Bytes32) error {
	if err := os.Remove(f.path(digest)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
