// Package cache holds what a folder shared between processes needs: files that
// appear whole or not at all, locks, and the removal of what a killed process left.
package cache

import (
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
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
		return nil, err
	}
	return &File{File: f, dir: dir, name: name}, nil
}

// Commit flushes and closes f, and puts it at path in one step, replacing any
// file there. The path must be on the same file system as f.
func (f *File) Commit(path string) error {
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

// Discard closes and removes f. After a successful Commit it does nothing.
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

// MkdirTemp makes a private folder in dir, which the caller renames or removes.
// Sweep finds it if the caller is killed first.
func MkdirTemp(dir string) (string, error) { return os.MkdirTemp(dir, tempPrefix) }

// Sweep removes every temporary file and folder directly in dir. It cannot tell
// the living from the dead, so all who make temporaries in dir must do so under
// one Lock, and the caller must hold it.
func Sweep(dir string) error {
	entries, err := os.ReadDir(dir)
	for _, e := range entries {
		if strings.HasPrefix(e.Name(), tempPrefix) {
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, e.Name())))
		}
	}
	return err
}
