// Package atomicfile writes files that appear whole or not at all, and that stay after a
// crash. It also removes the temporary files that a killed process left.
package atomicfile

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
)

const tempPrefix = ".cloister-tmp-"

func tempName(dir string) string { return filepath.Join(dir, tempPrefix+rand.Text()) }

// File is a temporary file. Where the system allows, it has no name until
// Commit, so that not even SIGKILL leaves it behind; elsewhere Sweep finds it.
type File struct {
	*os.File
	dir  string
	name string // empty while the file has none
}

// Create makes a temporary file in dir, open for reading and writing.
// The caller must defer Discard. A file that is never committed is scratch space.
func Create(dir string, perm fs.FileMode) (*File, error) {
	if f, err := createUnnamed(dir, perm); err == nil {
		return &File{File: f, dir: dir}, nil
	}
	return createNamed(dir, perm)
}

func createNamed(dir string, perm fs.FileMode) (*File, error) {
	name := tempName(dir)
	f, err := os.OpenFile(name, os.O_RDWR|os.O_CREATE|os.O_EXCL, perm)
	if err != nil {
		// The temporary name would mean nothing to the user.
		return nil, &fs.PathError{Op: "create a file in", Path: dir, Err: errors.Unwrap(err)}
	}
	return &File{File: f, dir: dir, name: name}, nil
}

// Commit is Replace, and also flushes the folder, so that a crash cannot undo it.
func (f *File) Commit(path string) error {
	if err := f.Replace(path); err != nil {
		return err
	}
	return SyncDir(filepath.Dir(path))
}

// CommitNew is Commit, but fails with fs.ErrExist where Commit would replace a file.
func (f *File) CommitNew(path string) error {
	if err := f.Sync(); err != nil {
		return err
	}
	var err error
	if f.name == "" {
		err = link(f.File, path)
	} else if err = os.Link(f.name, path); err != nil {
		// A memory stick has no links.
		if _, absent := os.Lstat(path); absent != nil {
			err = f.Replace(path)
		}
	}
	if errors.Is(err, fs.ErrExist) {
		return fmt.Errorf("%s: %w", path, fs.ErrExist)
	} else if err != nil {
		return err
	}
	return SyncDir(filepath.Dir(path))
}

// Replace flushes and closes f, and puts it at path in one step, in place of any
// file there. The path must be on the same file system as f.
func (f *File) Replace(path string) error {
	if err := f.Sync(); err != nil {
		return err
	}
	if f.name == "" {
		err := link(f.File, path)
		if !errors.Is(err, fs.ErrExist) {
			return errors.Join(err, f.Close())
		}
		// A link cannot replace a file, and a rename needs a name.
		f.name = tempName(f.dir)
		if err := link(f.File, f.name); err != nil {
			return err
		}
	}
	if err := f.Close(); err != nil {
		return err
	}
	if err := os.Rename(f.name, path); err != nil {
		return err
	}
	f.name = ""
	return nil
}

// Discard closes and removes f. It leaves a file that was committed.
func (f *File) Discard() {
	_ = f.Close() // the contents are unwanted
	if f.name != "" {
		_ = os.Remove(f.name) // or else Sweep will
	}
}

// WriteFile is os.WriteFile, except that readers see the old contents or the new.
func WriteFile(path string, data []byte, perm fs.FileMode) error {
	f, err := Create(filepath.Dir(path), perm)
	if err != nil {
		return err
	}
	defer f.Discard()
	if _, err := f.Write(data); err != nil {
		return err
	}
	return f.Commit(path)
}

// WriteNew writes a private file that must not exist.
func WriteNew(path string, write func(io.Writer) error) error {
	f, err := Create(filepath.Dir(path), 0o600)
	if err != nil {
		return err
	}
	defer f.Discard()
	if err := write(f); err != nil {
		return err
	}
	return f.CommitNew(path)
}

// SyncDir makes the names in a folder durable. Where the system cannot, as on Windows, on
// some network file systems and in a folder that the user may not list, it does nothing.
func SyncDir(path string) error {
	if runtime.GOOS == "windows" {
		return nil
	}
	dir, err := os.Open(path)
	if err == nil {
		err = errors.Join(dir.Sync(), dir.Close())
	}
	if errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EINVAL) || errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	return err
}

// MkdirTemp makes a private folder in dir, which the caller renames or removes.
// Sweep finds it if the caller is killed first.
func MkdirTemp(dir string) (string, error) { return os.MkdirTemp(dir, tempPrefix) }

// Sweep removes every temporary file and folder directly in dir. It cannot tell
// which are in use, so all who make temporaries in dir must do so under one lock,
// and the caller must hold it.
func Sweep(dir string) error {
	entries, err := os.ReadDir(dir)
	for _, e := range entries {
		if strings.HasPrefix(e.Name(), tempPrefix) {
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, e.Name())))
		}
	}
	return err
}
