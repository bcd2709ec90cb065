//go:build linux && amd64

package state

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

type loader struct {
	Files
	inputs     []string
	seen       map[string]bool
	folders    map[string]bool // which later entries may be inside
	buf, zeros []byte
}

// Load makes the folders that r holds as they were, removals included. It leaves
// inputs as they are. After an error the files are of no use.
func (f Files) Load(r io.Reader, inputs []string) error {
	l := &loader{Files: f, inputs: inputs, seen: map[string]bool{}, folders: map[string]bool{}, buf: make([]byte, 64<<10), zeros: make([]byte, 4096)}
	var folders []*tar.Header
	for archive := tar.NewReader(r); ; {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
		h.Name = path.Join("/", h.Name)
		if !slices.ContainsFunc(f.Folders, func(dir string) bool { return isBelow(h.Name, dir) }) {
			return fmt.Errorf("it holds %q, which is not writable here: add --writable", h.Name)
		}
		if !l.admit(h) {
			return fmt.Errorf("%q is repeated, or is not in a folder of the checkpoint", h.Name)
		}
		if l.seen[h.Name] = true; l.isInput(h.Name) {
			continue
		}
		if h.PAXRecords[readOnly] != "" && l.ReadOnly != nil {
			l.ReadOnly[h.Name] = true
		}
		if err = l.create(h, archive); errors.Is(err, errAbsent) {
			continue
		} else if err == nil && h.Typeflag == tar.TypeDir {
			folders = append(folders, h)
		} else if err == nil {
			err = l.stamp(h)
		}
		if err != nil {
			return fmt.Errorf("%q: %w", h.Name, err)
		}
	}
	// A folder's mode may forbid all of that, and its time would not survive it.
	for _, h := range slices.Backward(folders) {
		if err := errors.Join(l.prune(h.Name, false), l.stamp(h)); err != nil {
			return fmt.Errorf("%q: %w", h.Name, err)
		}
	}
	return nil
}

// admit keeps an entry from being reached through a link. An owner who holds the
// whole key can write any archive, and could else change an input that the manifest pins.
func (l *loader) admit(h *tar.Header) bool {
	_, isImages := h.PAXRecords[inImage]
	parent, isFolder := path.Dir(h.Name), h.Typeflag == tar.TypeDir && !isImages
	if l.seen[h.Name] || l.folders[h.Name] || h.Typeflag == tar.TypeLink && !l.seen[path.Join("/", h.Linkname)] {
		return false
	}
	if !l.folders[parent] {
		if resolved, _ := filepath.EvalSymlinks(parent); !isFolder || resolved != parent && !slices.Contains(l.Folders, h.Name) {
			return false
		}
	}
	for dir := h.Name; isFolder && !l.folders[dir]; dir = path.Dir(dir) {
		l.folders[dir] = true
	}
	return true
}

func (l *loader) isInput(name string) bool {
	return slices.ContainsFunc(l.inputs, func(input string) bool { return isBelow(name, input) })
}

func (l *loader) leadsToInput(name string) bool {
	return slices.ContainsFunc(l.inputs, func(input string) bool { return isBelow(input, name) })
}

// errAbsent is for a file that the agent made in the other guest, and has no need of in this one.
var errAbsent = errors.New("it is not in this guest")

func (l *loader) create(h *tar.Header, content io.Reader) error {
	old, err := os.Lstat(h.Name)
	image, isImages := h.PAXRecords[inImage]
	switch {
	case isImages && image != l.Image:
		return errors.New("it is a file of another image: restore with the --image that the sandbox had")
	case isImages && errors.Is(err, fs.ErrNotExist) && isBelow(h.Name, "/etc"):
		return errAbsent
	case isImages:
		return err
	case err != nil:
	case h.Typeflag == tar.TypeDir && old.IsDir():
		return l.unlock(h.Name, old)
	case l.leadsToInput(h.Name):
		return errors.New("it is not a folder, and an input is to be inside it")
	case h.Typeflag == tar.TypeSymlink && readLink(h.Name) == h.Linkname:
		return nil
	case h.Typeflag == tar.TypeReg && old.Mode().IsRegular() && !l.owns(old) && old.Mode()&0o002 != 0:
		return l.write(h, os.O_TRUNC, content) // the workload could change it, and perhaps not replace it
	default:
		if err := l.remove(h.Name, old); err != nil {
			return err
		}
	}
	switch h.Typeflag {
	case tar.TypeDir:
		return os.Mkdir(h.Name, 0o700)
	case tar.TypeSymlink:
		return os.Symlink(h.Linkname, h.Name)
	case tar.TypeFifo:
		return unix.Mkfifo(h.Name, 0o600)
	case tar.TypeReg:
		return l.write(h, os.O_CREATE|os.O_EXCL, content)
	case tar.TypeLink:
		if first := path.Join("/", h.Linkname); !l.isInput(first) {
			return os.Link(first, h.Name)
		}
		return errors.New("it is a hard link to a file that an input replaces: give the input another name")
	}
	return errors.New("it is of an unknown type")
}

func readLink(name string) string {
	target, _ := os.Readlink(name) // no link has an empty target
	return target
}

// write leaves holes for zeros, or a sparse file might not fit again.
func (l *loader) write(h *tar.Header, flags int, content io.Reader) (err error) {
	file, err := os.OpenFile(h.Name, os.O_WRONLY|flags, 0o600)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	for at := int64(0); at < h.Size; at += int64(len(l.buf)) {
		chunk := l.buf[:min(h.Size-at, int64(len(l.buf)))]
		if _, err := io.ReadFull(content, chunk); err != nil {
			return err
		}
		for start := 0; start < len(chunk); {
			end := start
			for end < len(chunk) && !bytes.HasPrefix(chunk[end:], l.zeros) {
				end = min(end+len(l.zeros), len(chunk))
			}
			if _, err := file.WriteAt(chunk[start:end], at+int64(start)); err != nil {
				return err
			}
			start = end + len(l.zeros)
		}
	}
	return file.Truncate(h.Size)
}

// stamp changes only what differs, so that the image's files stay where they are.
func (l *loader) stamp(h *tar.Header) error {
	info, err := os.Lstat(h.Name)
	if err != nil || !l.owns(info) {
		return err
	}
	if info.Mode()&fs.ModeSymlink == 0 {
		var unlocked bool
		if unlocked, err = loadAttributes(h); err != nil {
			return err
		}
		if mode := uint32(h.Mode) & 0o7777; unlocked || stat(info).Mode&0o7777 != mode {
			err = unix.Chmod(h.Name, mode)
		}
	}
	if err != nil || info.ModTime().Equal(h.ModTime) {
		return err
	}
	at := unix.Timespec{Sec: h.ModTime.Unix(), Nsec: int64(h.ModTime.Nanosecond())}
	return unix.UtimesNanoAt(unix.AT_FDCWD, h.Name, []unix.Timespec{at, at}, unix.AT_SYMLINK_NOFOLLOW)
}

func (l *loader) unlock(dir string, info fs.FileInfo) error {
	if mode := stat(info).Mode & 0o7777; l.owns(info) && mode&0o700 != 0o700 {
		return unix.Chmod(dir, mode|0o700)
	}
	return nil
}

// prune removes from dir what the image has there, and the workload had removed. The
// agent's files go only with their folder.
func (l *loader) prune(dir string, gone bool) error {
	entries, err := os.ReadDir(dir)
	for _, e := range entries {
		name := path.Join(dir, e.Name())
		if l.seen[name] || l.leadsToInput(name) {
			continue
		}
		info, err := e.Info()
		if err == nil && (gone || !l.isAgents(name, info)) {
			err = l.remove(name, info)
		}
		if err != nil && !errors.Is(err, fs.ErrPermission) {
			return err
		}
	}
	if errors.Is(err, fs.ErrPermission) {
		return nil // the workload could not have changed it either
	}
	return err
}

func (l *loader) remove(name string, info fs.FileInfo) error {
	if info.IsDir() {
		if err := errors.Join(l.unlock(name, info), l.prune(name, true)); err != nil {
			return err
		}
	}
	return os.Remove(name)
}
