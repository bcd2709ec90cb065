package seal

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

const maxWarnings = 10

// Save writes p to a new file or folder that only its owner may read, or writes
// nothing. A tar is taken as hostile. warn hears of what is left out of it.
func (p *Plain) Save(path string, warn func(message string)) error {
	if !p.Folder {
		return ToFile(path, func(w io.Writer) error {
			_, err := io.Copy(w, p)
			return err
		})
	}
	path = filepath.Clean(path)
	if err := checkAbsent(path); err != nil {
		return err
	}
	dir, err := os.MkdirTemp(filepath.Dir(path), ".new-")
	if err != nil {
		return fmt.Errorf("write %s: %w", path, errors.Unwrap(err))
	}
	defer func() { _ = os.RemoveAll(dir) }()
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	u := unpacker{root: root, warn: warn, folders: map[string]bool{".": true}}
	if err := errors.Join(u.unpack(p), root.Close()); err != nil {
		return err
	}
	return os.Rename(dir, path)
}

// An unpacker fills a new folder. It only ever creates, and only in a folder that it
// made, so it follows no link and replaces nothing. Each byte written was read.
type unpacker struct {
	root    *os.Root
	warn    func(string)
	folders map[string]bool
	leftOut int
}

func (u *unpacker) unpack(r io.Reader) error {
	for archive := tar.NewReader(r); ; {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		if err := u.create(wire.TarEntry(h), archive); err != nil {
			return fmt.Errorf("entry %.200q: %w", h.Name, err)
		}
	}
	if u.leftOut > maxWarnings {
		u.warn(fmt.Sprintf("%d more entries are left out", u.leftOut-maxWarnings))
	}
	// Padding may follow, and only the last chunk shows that the file is whole.
	_, err := io.Copy(io.Discard, r)
	return err
}

func (u *unpacker) create(e wire.Entry, content io.Reader) error {
	name := filepath.FromSlash(e.Path)
	// Windows has more ways to leave a folder than Linux.
	if !wire.IsLocal(e.Path) || !filepath.IsLocal(name) || filepath.Separator != '/' && strings.ContainsRune(e.Path, filepath.Separator) {
		return errors.New("its name is not a plain relative path")
	} else if !u.folders[path.Dir(e.Path)] {
		return errors.New("it is not inside a folder of the archive")
	}
	switch e.Kind {
	case manifest.Folder:
		u.folders[e.Path] = true
		return u.root.Mkdir(name, 0o700)
	case manifest.File:
		return u.write(name, 0o600, content)
	case manifest.Executable:
		return u.write(name, 0o700, content)
	case manifest.Link:
		if staysInside(e) {
			return u.root.Symlink(e.Target, name)
		}
		e.Target = "it is a link that could lead outside"
	}
	if u.leftOut++; u.leftOut <= maxWarnings {
		u.warn(fmt.Sprintf("%.200q is left out: %s", e.Path, e.Target))
	}
	return nil
}

func (u *unpacker) write(name string, mode fs.FileMode, content io.Reader) error {
	f, err := u.root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	_, err = io.Copy(f, content)
	return errors.Join(err, f.Close())
}

// staysInside allows ".." only at the start of a target, where it climbs real
// folders. After a name, which may be a link, there is no telling where it goes.
func staysInside(link wire.Entry) bool {
	depth, named := strings.Count(link.Path, "/"), false
	for part := range strings.SplitSeq(link.Target, "/") {
		if part != ".." {
			named = named || part != "." && part != ""
		} else if depth--; named || depth < 0 {
			return false
		}
	}
	return link.Target != "" && !path.IsAbs(link.Target) && filepath.Separator == '/'
}
