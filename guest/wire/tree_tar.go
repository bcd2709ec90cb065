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
		return describe(manifest.Folder, strings.TrimSuffix(h.Name, "/"), h.FileInfo())
	case h.Typeflag == tar.TypeSymlink:
		link := describe(manifest.Link, h.Name, h.FileInfo())
		link.Target = h.Linkname
		return link
	// A sparse file can be any number of times larger than its archive.
	case h.Typeflag != tar.TypeReg || isSparse(h):
		return Entry{Kind: Skipped, Path: h.Name, Target: "it is not a file, folder or link"}
	}
	return describe(manifest.File, h.Name, h.FileInfo())
}

// TarHeader is the reverse of TarEntry. Only the PAX format keeps nanoseconds.
func TarHeader(e Entry) *tar.Header {
	h := &tar.Header{Typeflag: tar.TypeReg, Name: e.Path, Size: e.Size, Mode: int64(e.Mode), ModTime: e.ModTime, Format: tar.FormatPAX}
	switch e.Kind {
	case manifest.Link:
		h.Typeflag, h.Linkname, h.Mode = tar.TypeSymlink, e.Target, 0o777
	case manifest.Folder:
		h.Typeflag, h.Name = tar.TypeDir, e.Path+"/"
	}
	return h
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
			return Entry{Kind: manifest.Folder, Path: ".", Mode: 0o755}, archive, nil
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
