// Package image turns container images into root disks: read-only EROFS file
// systems under dm-verity, laid out as package wire describes.
//
// A disk's root hash depends only on the image's files and configuration and on
// the version of the conversion. Converting needs no privilege and no other
// program, and treats the image as hostile.
package image

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"os"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/launcher/image/internal/verity"
)

// Disk is a root disk in a file.
type Disk struct {
	Path     string
	RootHash manifest.Bytes32
	// Blocks counts the blocks of the file system, which the hash tree follows.
	Blocks uint64
	// Name is the reference as it was given, or the last element of a local path.
	// Digest is the image's OCI digest or, from an archive that has none, its
	// image ID. Build leaves both empty, and Extend the digest.
	Name, Digest string
}

// CorruptError reports a disk that does not match its root hash.
type CorruptError struct {
	Path string
	// Part is what differs: "size", "root hash" or "stored hash tree".
	Part             string
	Expected, Actual string
}

func (e *CorruptError) Error() string {
	return fmt.Sprintf("root disk %s is damaged: %s: expected %s, actual %s", e.Path, e.Part, e.Expected, e.Actual)
}

// Check reads the whole disk and returns a *CorruptError if its data or its
// stored tree do not match RootHash. The guest checks each block for itself, so
// Check protects nothing: it explains why a guest failed.
func (d *Disk) Check(ctx context.Context) error {
	f, err := os.Open(d.Path)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	if err := d.checkSize(); err != nil {
		return err
	}

	var treeErr error
	stored := make([]byte, verity.BlockSize)
	tree := verity.New(int64(d.Blocks), func(block []byte, offset int64) error {
		if _, err := f.ReadAt(stored, offset); err != nil {
			return err
		}
		if treeErr == nil && !bytes.Equal(stored, block) {
			treeErr = &CorruptError{d.Path, "stored hash tree", hashText(block), hashText(stored)}
		}
		return nil
	})
	data := io.LimitReader(f, int64(d.Blocks)*verity.BlockSize)
	if _, err := io.Copy(io.MultiWriter(&meter{ctx: ctx}, tree), data); err != nil {
		return err
	}
	root, err := tree.Root()
	if err != nil {
		return err
	}
	if root != d.RootHash {
		return &CorruptError{d.Path, "root hash", d.RootHash.String(), manifest.Bytes32(root).String()}
	}
	return treeErr
}

func (d *Disk) checkSize() error {
	info, err := os.Stat(d.Path)
	if err != nil {
		return err
	}
	if want := verity.DiskSize(int64(d.Blocks)); info.Size() != want {
		return &CorruptError{d.Path, "size", fmt.Sprint(want, " bytes"), fmt.Sprint(info.Size(), " bytes")}
	}
	return nil
}

func hashText(b []byte) string { return manifest.Bytes32(sha256.Sum256(b)).String() }
