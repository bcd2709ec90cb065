package debian

import (
	"archive/tar"
	"bufio"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strconv"
	"strings"

	"github.com/mikelolasagasti/xz"
)

// Walk calls visit for each entry that the .deb file would install. The entry's
// Name, and a hard link's Linkname, are clean paths with no leading slash.
func Walk(ctx context.Context, file string, visit func(*tar.Header, io.Reader) error) error {
	f, err := os.Open(file)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	data, err := dataMember(bufio.NewReaderSize(f, 64<<10))
	if err != nil {
		return err
	}
	for entries := tar.NewReader(data); ctx.Err() == nil; {
		h, err := entries.Next()
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		if h.Name = path.Clean("/" + h.Name)[1:]; h.Name == "" {
			continue
		}
		if h.Typeflag == tar.TypeLink {
			h.Linkname = path.Clean("/" + h.Linkname)[1:]
		}
		if err := visit(h, entries); err != nil {
			return fmt.Errorf("%s: %w", h.Name, err)
		}
	}
	return context.Cause(ctx)
}

// dataMember finds the tar stream of files in a package, which is an ar archive.
func dataMember(r io.Reader) (io.Reader, error) {
	var magic [8]byte
	if _, err := io.ReadFull(r, magic[:]); err != nil || string(magic[:]) != "!<arch>\n" {
		return nil, errors.New("not a Debian package")
	}
	for {
		var h [60]byte
		if _, err := io.ReadFull(r, h[:]); err != nil {
			return nil, fmt.Errorf("no data member: %w", err)
		}
		size, err := strconv.ParseUint(strings.TrimSpace(string(h[48:58])), 10, 40)
		if err != nil {
			return nil, fmt.Errorf("size of a member: %w", err)
		}
		member := io.LimitReader(r, int64(size))
		switch name := strings.TrimRight(string(h[:16]), " /"); {
		case name == "data.tar.xz":
			return xz.NewReader(member, 0)
		case name == "data.tar.gz":
			return gzip.NewReader(member)
		case name == "data.tar":
			return member, nil
		case strings.HasPrefix(name, "data.tar"):
			return nil, fmt.Errorf("unknown compression of %q", name)
		}
		if _, err := io.CopyN(io.Discard, r, int64(size+size%2)); err != nil {
			return nil, fmt.Errorf("no data member: %w", err)
		}
	}
}
