package image

import (
	"archive/tar"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
)

// A Copy puts a file, or the contents of a folder, into an image. Symbolic links
// within the folder are copied as links.
type Copy struct {
	Path string
	// To is an absolute path in the image, and defaults to /app/. A file keeps its
	// name if To ends in a slash.
	To string
}

// resolve returns where the copy comes from, past any link, and where it goes.
func (c Copy) resolve() (from, to string, err error) {
	info, err := os.Stat(c.Path)
	if err != nil {
		return "", "", fmt.Errorf("copy: %w", err)
	}
	if to = cmp.Or(c.To, "/app/"); !path.IsAbs(to) {
		return "", "", fmt.Errorf("copy %s: %q is not an absolute path", c.Path, to)
	}
	if !info.IsDir() && strings.HasSuffix(to, "/") {
		to += filepath.Base(c.Path)
	}
	to = path.Clean(to)
	for _, mounted := range []string{"/dev", "/proc", "/sandbox", "/out", "/tmp", "/run/secrets"} {
		if strings.HasPrefix(to+"/", mounted+"/") {
			return "", "", fmt.Errorf("copy %s: every run has a %s of its own, which would hide it; use a folder such as /app", c.Path, mounted)
		}
	}
	from, err = filepath.EvalSymlinks(c.Path)
	return from, to, err
}

func (c Copy) pack(w io.Writer) error {
	from, to, err := c.resolve()
	if err != nil {
		return err
	}
	archive := tar.NewWriter(w)
	if err := filepath.Walk(from, func(name string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		relative, err := filepath.Rel(from, name)
		if err == nil {
			err = packEntry(archive, name, path.Join(to, filepath.ToSlash(relative)), info)
		}
		if err != nil {
			return fmt.Errorf("copy %q: %w", name, err)
		}
		return nil
	}); err != nil {
		return err
	}
	return archive.Close()
}

func packEntry(archive *tar.Writer, from, to string, info fs.FileInfo) (err error) {
	h := &tar.Header{Name: to, Mode: int64(info.Mode().Perm())}
	switch {
	case strings.Contains(to, "/.wh."):
		return errors.New("no name in an image can begin with .wh")
	case info.IsDir():
		h.Typeflag = tar.TypeDir
		return archive.WriteHeader(h)
	case info.Mode()&fs.ModeSymlink != 0:
		h.Typeflag = tar.TypeSymlink
		if h.Linkname, err = os.Readlink(from); err != nil {
			return err
		}
		return archive.WriteHeader(h)
	case !info.Mode().IsRegular():
		return errors.New("it is not a file, a folder or a link")
	}
	f, err := os.Open(from)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	h.Typeflag, h.Size = tar.TypeReg, info.Size()
	if err := archive.WriteHeader(h); err != nil {
		return err
	}
	if n, err := io.Copy(archive, f); errors.Is(err, tar.ErrWriteTooLong) || err == nil && n != h.Size {
		return errors.New("it changed while it was read")
	} else if err != nil {
		return err
	}
	return nil
}
