package oci

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
)

const (
	maxMembers    = 100_000
	maxMemberName = 512
)

// archive is a tar whose members are read in place.
type archive struct {
	f       io.ReaderAt
	members map[string]member
}

type member struct {
	offset, size int64
	link         string // `docker save` stores a repeated layer as a link to the first
}

// index finds the members of a plain tar, seeking past their contents.
func index(ctx context.Context, f *os.File) (*archive, error) {
	return scan(f, f, func(int64) error { return ctx.Err() })
}

// unpack decompresses a tar into scratch, up to limit bytes.
func unpack(r io.Reader, scratch *os.File, limit int64) (*archive, error) {
	plain, err := decompress(r)
	if err != nil {
		return nil, err
	}
	defer func() { _ = plain.Close() }()
	room := &io.LimitedReader{R: plain, N: limit}
	tooLarge := fmt.Errorf("it exceeds the limit of %d bytes unpacked", limit)
	a, err := scan(io.TeeReader(room, scratch), scratch, func(size int64) error {
		if size > room.N {
			return tooLarge
		}
		return nil
	})
	if room.N == 0 {
		return nil, tooLarge
	}
	return a, err
}

// scan reads a tar from r, while the position of f follows that of r.
// It asks admit about each member's size before it reads on.
func scan(r io.Reader, f *os.File, admit func(size int64) error) (*archive, error) {
	a := &archive{f: f, members: map[string]member{}}
	members := tar.NewReader(r)
	for range maxMembers {
		h, err := members.Next()
		if errors.Is(err, io.EOF) {
			return a, nil
		}
		if errors.Is(err, tar.ErrHeader) || errors.Is(err, io.ErrUnexpectedEOF) {
			return nil, fmt.Errorf(`it is not a tar archive, or is cut short (%w); make one with "docker save -o FILE", or give NAME:TAG for a registry`, err)
		}
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) {
			return nil, err
		}
		if err := admit(h.Size); err != nil {
			return nil, err
		}
		if len(h.Name) > maxMemberName || len(h.Linkname) > maxMemberName {
			continue // no part of an image
		}
		name := memberName(h.Name)
		switch h.Typeflag {
		case tar.TypeReg:
			offset, err := f.Seek(0, io.SeekCurrent)
			if err != nil {
				return nil, err
			}
			a.members[name] = member{offset: offset, size: h.Size}
		case tar.TypeSymlink:
			a.members[name] = member{link: memberName(path.Dir(name) + "/" + h.Linkname)}
		case tar.TypeLink:
			a.members[name] = member{link: memberName(h.Linkname)}
		}
	}
	return nil, fmt.Errorf("it has %d members or more, too many for an image archive", maxMembers)
}

func memberName(name string) string { return strings.Clone(path.Clean("/" + name)) }

func (a *archive) file(name string) (io.ReadCloser, int64, error) {
	m, ok := a.members[memberName(name)]
	for hops := 0; m.link != "" && hops < 8; hops++ {
		m, ok = a.members[m.link]
	}
	if !ok || m.link != "" {
		return nil, 0, fmt.Errorf("%.200q in the archive: %w", name, fs.ErrNotExist)
	}
	return io.NopCloser(io.NewSectionReader(a.f, m.offset, m.size)), m.size, nil
}
