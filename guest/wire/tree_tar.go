package wire

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
)

// TarEntry returns what a header describes. One of any other type is Skipped.
func TarEntry(h *tar.Header) Entry {
	switch {
	case h.Typeflag == tar.TypeDir:
		return Entry{Kind: manifest.Folder, Path: strings.TrimSuffix(h.Name, "/")}
	case h.Typeflag == tar.TypeSymlink:
		return Entry{Kind: manifest.Link, Path: h.Name, Target: h.Linkname}
	// A sparse file can be any number of times larger than its archive.
	case h.Typeflag != tar.TypeReg || isSparse(h):
		return Entry{Kind: Skipped, Path: h.Name, Target: "it is not a file, folder or link"}
	case h.Mode&0o100 != 0:
		return Entry{Kind: manifest.Executable, Path: h.Name, Size: h.Size}
	}
	return Entry{Kind: manifest.File, Path: h.Name, Size: h.Size}
}

func isSparse(h *tar.Header) bool {
	for key := range h.PAXRecords {
		if strings.HasPrefix(key, "GNU.sparse.") {
			return true
		}
	}
	return false
}

// ReadTar is ReceiveTree for the tar in a sealed folder, which has no entry for the root.
func ReadTar(r io.Reader, disk int64, visit Visitor) error {
	archive, started := tar.NewReader(r), false
	return readTree(disk, visit, func() (Entry, io.Reader, error) {
		if !started {
			started = true
			return Entry{Kind: manifest.Folder, Path: "."}, archive, nil
		}
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return Entry{}, nil, nil
		} else if err != nil {
			return Entry{}, nil, err
		}
		e := TarEntry(h)
		if e.Kind == Skipped {
			err = fmt.Errorf("entry %q is malformed", e.Path)
		}
		return e, archive, err
	})
}
