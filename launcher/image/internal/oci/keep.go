package oci

import (
	"context"
	"crypto/sha256"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// keptFor is how long the downloads of a pull that nobody tried again may stay.
const keptFor = 7 * 24 * time.Hour

// KeepLayers writes what is downloaded of im's layers to dir, so that a pull which fails or
// is killed goes on from there the next time. resuming gives a writer for the rest of such a
// layer. The caller must have dir to itself, and call drop unless the pull was
// Interrupted. It does nothing for an image that is not in a registry.
func (im *Image) KeepLayers(dir string, resuming func(size int64) io.Writer) (drop func()) {
	earlier, _ := os.ReadDir(dir) // there may be none
	for _, e := range earlier {
		if info, err := e.Info(); err == nil && time.Since(info.ModTime()) > keptFor {
			_ = os.Remove(filepath.Join(dir, e.Name()))
		}
	}
	var paths []string
	for i, l := range im.Layers {
		// The digest becomes part of a path, and the size is all that bounds a resumed download.
		if remote, ok := l.src.(*Remote); ok && validDigest.MatchString(l.blob.Digest) && l.blob.Size <= maxSize {
			k := keeping{remote, filepath.Join(dir, strings.TrimPrefix(l.blob.Digest, "sha256:")), resuming}
			im.Layers[i].src, paths = k, append(paths, k.path)
		}
	}
	return func() {
		for _, path := range append(paths, dir) {
			_ = os.Remove(path) // dir may hold another image's
		}
	}
}

// Interrupted reports whether a pull that ended with err is worth another try.
func Interrupted(ctx context.Context, err error) bool {
	return errors.Is(err, ErrUnreachable) || err != nil && ctx.Err() != nil
}

// keeping is the source of one layer, whose file holds the start of the blob or all of it.
// A file that cannot be written or is damaged only costs a download.
type keeping struct {
	remote   *Remote
	path     string
	resuming func(size int64) io.Writer
}

func (k keeping) open(ctx context.Context, d descriptor) (io.ReadCloser, error) {
	_ = os.MkdirAll(filepath.Dir(k.path), 0o700) // or the next step fails
	f, err := os.OpenFile(k.path, os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return k.remote.open(ctx, d)
	}
	// What was kept is completed and checked before any of it is read, since a layer cannot be read twice.
	if err = k.complete(ctx, f, d); err == nil {
		return f, nil
	} else if !Interrupted(ctx, err) {
		_ = f.Truncate(0) // or its digest is wrong the next time too
		var body io.ReadCloser
		if body, err = k.remote.open(ctx, d); err == nil {
			return copying{body, f}, nil
		}
		_ = os.Remove(k.path) // it is empty
	}
	return nil, errors.Join(err, f.Close())
}

// complete downloads what f lacks of the blob, unless it lacks all, and leaves f at its start.
func (k keeping) complete(ctx context.Context, f *os.File, d descriptor) error {
	sum := sha256.New()
	have, err := io.Copy(sum, io.LimitReader(f, d.Size+1))
	if err != nil {
		return err
	}
	if 0 < have && have < d.Size {
		rest, err := k.remote.openAt(ctx, d, have)
		if err != nil {
			return err
		}
		_, err = io.CopyN(io.MultiWriter(f, sum, k.resuming(d.Size-have)), rest, d.Size-have)
		if _ = rest.Close(); err != nil {
			return err
		}
	}
	if _, err := f.Seek(0, io.SeekStart); err != nil {
		return err
	}
	return checkDigest("it", d.Digest, sum)
}

// copying writes what is read to a file.
type copying struct {
	body io.ReadCloser
	file *os.File
}

func (c copying) Read(p []byte) (int, error) {
	n, err := c.body.Read(p)
	_, _ = c.file.Write(p[:n]) // a gap shows in the digest
	return n, err
}

func (c copying) Close() error { return errors.Join(c.file.Close(), c.body.Close()) }
