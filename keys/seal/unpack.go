package seal

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

const maxWarnings = 10

// ErrIncomplete means that Save wrote a folder, but for entries that are not safe to make.
var ErrIncomplete = errors.New("some entries were left out")

// Save writes p to a new file or folder that only its owner may read. A tar is taken as
// hostile: warn hears of what is left out of it, and the error is then ErrIncomplete.
// After any other error nothing is written.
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
	if err := os.Rename(dir, path); err != nil || u.leftOut == 0 {
		return err
	}
	return fmt.Errorf(`%w of %s, which has the rest: "cloister unseal -o - | tar x" makes them too, if you trust whoever sealed it`, ErrIncomplete, path)
}

// An unpacker fills a new folder. It only ever creates, and only in a folder that it
// made, so it follows no link and replaces nothing. Each byte written was read.
type unpacker struct {
	root    *os.Root
	warn    func(string)
	folders map[string]bool
	tree    wire.Links
	// later holds the links and folders, which are finished once all else has arrived.
	later   []wire.Entry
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
	// Padding may follow, and only the last chunk shows that the file is whole.
	if _, err := io.Copy(io.Discard, r); err != nil {
		return err
	}
	return u.finish()
}

func (u *unpacker) create(e wire.Entry, content io.Reader) error {
	name := filepath.FromSlash(e.Path)
	// Windows has more ways to leave a folder than Linux.
	if !wire.IsLocal(e.Path) || !filepath.IsLocal(name) || filepath.Separator != '/' && strings.ContainsRune(e.Path, filepath.Separator) {
		return errors.New("its name is not a plain relative path")
	} else if !u.folders[path.Dir(e.Path)] {
		return errors.New("it is not inside a folder of the archive")
	}
	switch u.tree.Add(e); e.Kind {
	case manifest.Folder:
		u.folders[e.Path], u.later = true, append(u.later, e)
		return u.root.Mkdir(name, 0o700)
	case manifest.File, manifest.Executable:
		return u.write(name, e, content)
	case manifest.Link:
		u.later = append(u.later, e)
	default:
		u.leaveOut(e, e.Target)
	}
	return nil
}

func (u *unpacker) write(name string, e wire.Entry, content io.Reader) error {
	f, err := u.root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(f, content)
	if err := errors.Join(err, f.Close()); err != nil {
		return err
	}
	return u.setAttributes(e)
}

// finish makes the links, and only then sets the folders' modes, which may forbid that.
func (u *unpacker) finish() error {
	for _, e := range u.later {
		if e.Kind != manifest.Link {
			continue
		} else if e.Target == "" || u.tree.Leaves(e) || filepath.Separator != '/' {
			u.leaveOut(e, fmt.Sprintf("it is a link to %.200q, which could lead outside", e.Target))
		} else if err := u.root.Symlink(e.Target, e.Path); err != nil {
			return fmt.Errorf("entry %.200q: %w", e.Path, err)
		}
	}
	if u.leftOut > maxWarnings {
		u.warn(fmt.Sprintf("%d more entries are left out", u.leftOut-maxWarnings))
	}
	for _, e := range slices.Backward(u.later) {
		if e.Kind != manifest.Folder {
			continue
		} else if err := u.setAttributes(e); err != nil {
			return fmt.Errorf("entry %.200q: %w", e.Path, err)
		}
	}
	return nil
}

func (u *unpacker) setAttributes(e wire.Entry) error {
	name := filepath.FromSlash(e.Path)
	return errors.Join(u.root.Chtimes(name, e.ModTime, e.ModTime), u.root.Chmod(name, e.Mode))
}

func (u *unpacker) leaveOut(e wire.Entry, reason string) {
	if u.leftOut++; u.leftOut <= maxWarnings {
		u.warn(fmt.Sprintf("%.200q is left out: %s", e.Path, reason))
	}
}
