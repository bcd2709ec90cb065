package image

import (
	"context"
	"errors"
	"time"
)

// Store converts images and keeps their disks.
type Store struct {
	// Dir is the store's folder. It is made on first use.
	Dir string
	// Progress, unless nil, is called as a conversion advances. A total of 0 is unknown.
	Progress func(what string, done, total int64)
	// Warn, unless nil, lets Get use the image that a tag last named when its
	// registry cannot be reached, and is told so. If it is nil, Get fails instead.
	Warn func(message string)
}

// Get returns the disk of an image.
func (s *Store) Get(ctx context.Context, ref string) (*Disk, error) {
	return nil, errors.ErrUnsupported
}

// Entry is an image in a Store.
type Entry struct {
	Disk
	Size  int64 // of the file, in bytes
	Added time.Time
}

// List returns the store's images, newest first.
func (s *Store) List() ([]Entry, error) { return nil, errors.ErrUnsupported }

// Remove forgets the images with the given name, digest or root hash.
func (s *Store) Remove(ctx context.Context, which string) ([]Entry, error) {
	return nil, errors.ErrUnsupported
}
