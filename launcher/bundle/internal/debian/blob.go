package debian

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
)

// Blob identifies a file by its contents.
type Blob struct {
	Size   int64  `json:"size"`
	SHA256 string `json:"sha256"`
}

const maxBlobSize = 1 << 30

var sha256Pattern = regexp.MustCompile(`^[0-9a-f]{64}$`)

// Validate checks the form of b.
func (b Blob) Validate() error {
	if !sha256Pattern.MatchString(b.SHA256) {
		return fmt.Errorf("%.80q is not a SHA-256", b.SHA256)
	}
	if b.Size < 1 || b.Size > maxBlobSize {
		return fmt.Errorf("size %d is not from 1 to %d", b.Size, maxBlobSize)
	}
	return nil
}

// Sum returns the Blob of data.
func Sum(data []byte) Blob {
	sum := sha256.Sum256(data)
	return Blob{Size: int64(len(data)), SHA256: hex.EncodeToString(sum[:])}
}

// SumFile returns the Blob of a file.
func SumFile(path string) (Blob, error) {
	f, err := os.Open(path)
	if err != nil {
		return Blob{}, err
	}
	defer func() { _ = f.Close() }()
	h := sha256.New()
	n, err := io.Copy(h, f)
	return Blob{Size: n, SHA256: hex.EncodeToString(h.Sum(nil))}, err
}

// Present checks that path is a file of b's size, without reading it.
func (b Blob) Present(path string) error {
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() || info.Size() != b.Size {
		return fmt.Errorf("%s has changed: expected a file of %d bytes, actual %d", path, b.Size, info.Size())
	}
	return nil
}

// Check checks that path holds exactly b.
func (b Blob) Check(path string) error {
	if err := b.Present(path); err != nil {
		return err
	}
	got, err := SumFile(path)
	if err == nil && got != b {
		err = fmt.Errorf("%s has changed: expected SHA-256 %s, actual %s", path, b.SHA256, got.SHA256)
	}
	return err
}

// Find returns a file in dir that holds b, whatever it is called.
func (b Blob) Find(dir string) (string, bool) {
	entries, _ := os.ReadDir(dir)
	for _, e := range entries {
		if path := filepath.Join(dir, e.Name()); b.Check(path) == nil {
			return path, true
		}
	}
	return "", false
}
