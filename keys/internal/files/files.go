// Package files reads and writes a broker's small files, which only their owner
// may read, and which a crash leaves either whole or as they were.
package files

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Read returns a file of up to limit bytes.
func Read(path string, limit int) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	data, err := io.ReadAll(io.LimitReader(f, int64(limit)+1))
	if len(data) > limit {
		return nil, fmt.Errorf("%s is larger than %d bytes", path, limit)
	}
	return data, err
}

// Decoded reads text as UTF-8, whichever byte-order mark it was saved with.
func Decoded(r io.Reader) io.Reader {
	return transform.NewReader(r, unicode.BOMOverride(transform.Nop))
}

// Text is Decoded for what has been read already.
func Text(data []byte) string {
	if text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data); err == nil {
		return string(text)
	}
	return string(data)
}

// Content writes a file's bytes.
type Content func(io.Writer) error

// Bytes is the Content that writes data.
func Bytes(data []byte) Content {
	return func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	}
}

// Create writes a file that must not exist.
func Create(path string, content Content) error {
	return write(path, content, func(from, to string) error {
		if os.Link(from, to) == nil {
			return nil
		} else if _, err := os.Lstat(to); err == nil {
			return fmt.Errorf("%s: %w", to, fs.ErrExist)
		}
		return os.Rename(from, to) // a memory stick has no links
	})
}

// Replace writes a file that may exist.
func Replace(path string, content Content) error { return write(path, content, os.Rename) }

func write(path string, content Content, install func(from, to string) error) error {
	f, err := os.CreateTemp(filepath.Dir(path), ".new-")
	if err != nil {
		return fmt.Errorf("write %s: %w", path, errors.Unwrap(err))
	}
	defer func() { _ = os.Remove(f.Name()) }()
	if err := errors.Join(content(f), f.Sync(), f.Close()); err != nil {
		return err
	}
	if err := install(f.Name(), path); err != nil {
		return err
	}
	return SyncDir(filepath.Dir(path))
}

// SyncDir makes the names in a folder durable.
func SyncDir(path string) error {
	if runtime.GOOS == "windows" { // which cannot flush a folder
		return nil
	}
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
