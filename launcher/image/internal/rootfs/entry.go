package rootfs

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"math"
	"path"
	"strings"

	"github.com/cloister/cloister/launcher/image/internal/erofs"
)

const (
	whiteoutPrefix = ".wh."
	reservedPrefix = ".wh..wh." // the opaque marker, and the bookkeeping of AUFS
	opaqueMarker   = ".wh..wh..opq"
)

// entry is one checked member of a layer: a node, a hard link, or with neither, a whiteout.
type entry struct {
	path string // clean and relative to the root
	node *erofs.Node
	link string
}

func (e entry) isWhiteout() bool { return e.node == nil && e.link == "" }

func entryError(name string, err error) error { return fmt.Errorf("entry %.200q: %w", name, err) }

// metered charges what is read to a quota, headers and padding included.
type metered struct {
	r     io.Reader
	quota *quota
}

func (m metered) Read(p []byte) (int, error) {
	n, err := m.r.Read(p)
	if err := m.quota.take(int64(n)); err != nil {
		return 0, err
	}
	return n, err
}

// readLayer reads r to its end, keeping the files' bytes.
func (t *Tree) readLayer(r io.Reader) ([]entry, error) {
	r = metered{r, &t.size}
	var entries []entry
	for archive := tar.NewReader(r); ; {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		// GODEBUG can make the reader object to absolute names. They are judged below.
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return nil, err
		}
		e, err := t.readEntry(h, archive)
		if err != nil {
			return nil, entryError(h.Name, err)
		}
		if e.path != "" {
			entries = append(entries, e)
		}
	}
	// A reader that checks a digest gives its verdict at the very end.
	_, err := io.Copy(io.Discard, metered{r, &quota{limit: maxTrailer, unit: "bytes after the end of a layer"}})
	return entries, err
}

// readEntry returns the zero entry for a member that has no effect.
func (t *Tree) readEntry(h *tar.Header, body io.Reader) (entry, error) {
	if err := errors.Join(t.entries.take(1), t.names.take(int64(len(h.Name)+len(h.Linkname)))); err != nil {
		return entry{}, err
	}
	if h.Typeflag == tar.TypeXGlobalHeader {
		return entry{}, nil
	}
	name, err := cleanPath(h.Name)
	if err != nil {
		return entry{}, err
	}
	dir, base := path.Split(name)
	switch {
	case name == "." && h.Typeflag != tar.TypeDir:
		return entry{}, errors.New("the root must be a folder")
	case name == ".":
		// Its mode is often that of the builder's temporary folder, 0700.
		return entry{}, nil
	case strings.Contains("/"+dir, "/"+whiteoutPrefix), strings.HasPrefix(base, reservedPrefix) && base != opaqueMarker:
		return entry{}, nil
	case base == whiteoutPrefix, base == whiteoutPrefix+".", base == whiteoutPrefix+"..":
		return entry{}, errors.New("the whiteout names no file")
	case strings.HasPrefix(base, whiteoutPrefix):
		return entry{path: name}, nil
	case h.Typeflag == tar.TypeLink:
		link, err := cleanPath(h.Linkname)
		if err != nil {
			return entry{}, fmt.Errorf("hard link to %.200q: %w", h.Linkname, err)
		}
		return entry{path: name, link: link}, nil
	}
	n, err := t.readNode(h, body)
	return entry{path: name, node: n}, err
}

func cleanPath(name string) (string, error) {
	if len(name) > maxPath {
		return "", fmt.Errorf("the path is longer than %d bytes", maxPath)
	}
	name = path.Clean(strings.TrimLeft(name, "/"))
	if name == ".." || strings.HasPrefix(name, "../") {
		return "", errors.New("the path leads out of the image")
	}
	return strings.Clone(name), nil // or it would hold on to a PAX header of up to 1 MiB
}

func (t *Tree) readNode(h *tar.Header, body io.Reader) (n *erofs.Node, err error) {
	for _, id := range []int{h.Uid, h.Gid} {
		if id < 0 || int64(id) >= math.MaxUint32 {
			return nil, fmt.Errorf("owner %d is out of range", id)
		}
	}
	mode := uint16(h.Mode & 0o7777)
	switch h.Typeflag {
	case tar.TypeReg, tar.TypeCont, tar.TypeGNUSparse:
		if err := t.admit(h); err != nil {
			return nil, err
		}
		if n, err = t.Store(body, h.Size); err != nil {
			return nil, err
		}
	case tar.TypeDir:
		n = Folder()
	case tar.TypeSymlink:
		if h.Linkname == "" || len(h.Linkname) > maxPath {
			return nil, fmt.Errorf("the target of a symbolic link must have 1 to %d bytes", maxPath)
		}
		n, mode = &erofs.Node{Mode: erofs.TypeSymlink, Target: strings.Clone(h.Linkname)}, 0o777
	case tar.TypeFifo:
		n = &erofs.Node{Mode: erofs.TypeFIFO}
	case tar.TypeChar, tar.TypeBlock:
		n = &erofs.Node{Mode: typeDevice}
	default:
		return nil, fmt.Errorf("unknown tar type %q", h.Typeflag)
	}
	n.Mode = n.Type() | mode
	n.UID, n.GID = uint32(h.Uid), uint32(h.Gid)
	n.Mtime, n.Nanos = h.ModTime.Unix(), uint32(h.ModTime.Nanosecond())
	return n, nil
}

// admit refuses a file that is too large on the word of its header, before any of it is read.
func (t *Tree) admit(h *tar.Header) error {
	sparse := h.Typeflag == tar.TypeGNUSparse
	for key := range h.PAXRecords {
		sparse = sparse || strings.HasPrefix(key, "GNU.sparse.")
	}
	if sparse {
		return t.sparse.take(h.Size)
	}
	trial := t.size // the real one is charged as the bytes arrive
	return trial.take(h.Size)
}
