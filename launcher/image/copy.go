package image

import (
	"archive/tar"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/internal/pick"
)

// A Copy puts a file, or the contents of a folder, into an image. Symbolic links
// within the folder are copied as links. The host can read an image, so .env files and
// the credentials in git's configuration are left out, and so is what a .dockerignore or
// .cloisterignore lists.
type Copy struct {
	Path string
	// To is an absolute path in the image, and defaults to /app/. A file keeps its
	// name if To ends in a slash.
	To string
}

// resolve returns where the copy goes.
func (c Copy) resolve() (to string, err error) {
	info, err := os.Stat(c.Path)
	if err != nil {
		return "", fmt.Errorf("copy: %w", err)
	}
	if to = cmp.Or(c.To, "/app/"); !path.IsAbs(to) {
		return "", fmt.Errorf("copy %s: %q is not an absolute path", c.Path, to)
	}
	if !info.IsDir() && strings.HasSuffix(to, "/") {
		to += filepath.Base(c.Path)
	}
	to = path.Clean(to)
	for _, mounted := range []string{"/dev", "/proc", "/sandbox", "/out", "/tmp", "/run/secrets"} {
		if strings.HasPrefix(to+"/", mounted+"/") {
			return "", fmt.Errorf("copy %s: every run has a %s of its own, which would hide it; use a folder such as /app", c.Path, mounted)
		}
	}
	return to, nil
}

// pack tells warn, unless that is nil, what it leaves out.
func (c Copy) pack(w io.Writer, secrets []string, warn func(string)) error {
	to, err := c.resolve()
	if err != nil {
		return err
	}
	archive, files := tar.NewWriter(w), pick.Source{Path: c.Path, Secrets: secrets, Docker: true}
	omitted, err := files.Walk(func(e wire.Entry, content io.Reader) error {
		name := filepath.Join(c.Path, e.Path)
		e.Path = path.Join(to, e.Path)
		if err := packEntry(archive, e, content); err != nil {
			return fmt.Errorf("%q: %w", name, err)
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("copy %s: %w", c.Path, err)
	}
	naming := func(at string) string {
		return fmt.Sprintf("--copy %q", filepath.Join(c.Path, at)+":"+path.Join(to, at))
	}
	for _, line := range files.Explain(omitted, naming) {
		if warn != nil {
			warn(line)
		}
	}
	return archive.Close()
}

func packEntry(archive *tar.Writer, e wire.Entry, content io.Reader) error {
	if strings.Contains(e.Path, "/.wh.") {
		return errors.New("no name in an image can begin with .wh")
	} else if e.Kind == wire.Skipped {
		return errors.New(e.Target)
	}
	if err := archive.WriteHeader(wire.TarHeader(e)); err != nil || content == nil {
		return err
	}
	_, err := io.Copy(archive, content)
	return err
}
