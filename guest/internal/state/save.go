//go:build linux && amd64

// Package state turns a workload's writable folders into a tar, and back. Its
// callers have the workload's view and rights, so no link leads anywhere that the
// workload could not go, and nothing else changes the files meanwhile.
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
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// Keys of PAX records.
const (
	// inImage marks a file whose content is that of the image, and names the image.
	inImage  = "CLOISTER.image"
	readOnly = "CLOISTER.read_only"
)

// Files are those of one workload.
type Files struct {
	// Folders are the writable ones.
	Folders []string
	// UID is the workload's.
	UID int
	// Image is the image's root hash.
	Image string
	// OpenImage opens the image's own regular file of that name, or returns nil.
	OpenImage func(name string) *os.File
	// ReadOnly has the paths that the workload may not change. Save marks them, and Load
	// adds those that are marked, for its caller to lock.
	ReadOnly map[string]bool
}

func isBelow(name, dir string) bool {
	return strings.HasPrefix(name+"/", strings.TrimSuffix(dir, "/")+"/")
}

func stat(info fs.FileInfo) *syscall.Stat_t { return info.Sys().(*syscall.Stat_t) }

func (f Files) owns(info fs.FileInfo) bool { return int(stat(info).Uid) == f.UID }

// isAgents reports whether the agent makes name anew in each guest.
func (f Files) isAgents(name string, info fs.FileInfo) bool {
	return slices.Contains([]string{"/proc", "/dev", "/run/secrets"}, name) || strings.HasPrefix(name, "/etc/") && !f.owns(info)
}

type saver struct {
	Files
	tar    *tar.Writer
	out    *limited
	linked map[[2]uint64]string // by device and inode
	a, b   []byte
}

// Save writes the folders to w, unless that would take more than room bytes.
func (f Files) Save(w io.Writer, room int64) error {
	s := &saver{Files: f, out: &limited{w, room}, linked: map[[2]uint64]string{}, a: make([]byte, 64<<10), b: make([]byte, 64<<10)}
	s.tar = tar.NewWriter(s.out)
	for _, dir := range f.Folders {
		if slices.ContainsFunc(f.Folders, func(other string) bool { return other != dir && isBelow(dir, other) }) {
			continue
		}
		if err := s.save(dir); err != nil {
			return err
		}
	}
	return s.tar.Close()
}

var errTooLarge = errors.New("the files are over twice the size of the disk, counting their holes")

type limited struct {
	w    io.Writer
	left int64
}

func (l *limited) Write(p []byte) (int, error) {
	if l.left -= int64(len(p)); l.left < 0 {
		return 0, errTooLarge
	}
	return l.w.Write(p)
}

func (s *saver) save(name string) error {
	info, err := os.Lstat(name)
	if err != nil || s.isAgents(name, info) && !info.Mode().IsRegular() {
		return err
	}
	mode := stat(info).Mode & 0o7777
	h := &tar.Header{Name: "." + name, Mode: int64(mode), ModTime: info.ModTime(), Format: tar.FormatPAX, PAXRecords: map[string]string{}}
	if s.ReadOnly[name] {
		h.PAXRecords[readOnly] = "1"
	}
	need := map[fs.FileMode]uint32{0: 0o400, fs.ModeDir: 0o500}[info.Mode().Type()]
	if mode&need != need && s.owns(info) {
		if err := unix.Chmod(name, mode|need); err != nil {
			return &fs.PathError{Op: "chmod", Path: name, Err: err}
		}
		defer func() { _ = unix.Chmod(name, mode) }() // as the same call has just worked
	}
	if need != 0 && s.owns(info) {
		if err := saveAttributes(name, h); err != nil {
			return &fs.PathError{Op: "read the attributes of", Path: name, Err: err}
		}
	}
	switch info.Mode().Type() {
	case fs.ModeDir:
		return s.folder(name, h, info)
	case 0:
		return s.file(name, h, info)
	case fs.ModeNamedPipe:
		h.Typeflag = tar.TypeFifo
	case fs.ModeSymlink:
		h.Typeflag = tar.TypeSymlink
		if h.Linkname, err = os.Readlink(name); err != nil {
			return err
		}
	default:
		return nil // a socket is nothing without its process
	}
	return s.tar.WriteHeader(h)
}

func (s *saver) folder(name string, h *tar.Header, info fs.FileInfo) error {
	h.Typeflag = tar.TypeDir
	if err := s.tar.WriteHeader(h); err != nil {
		return err
	}
	if !s.owns(info) && unix.Faccessat2(unix.AT_FDCWD, name, unix.R_OK|unix.X_OK, unix.AT_EACCESS) != nil {
		return nil //nolint:nilerr // it is the image's, and closed to the workload
	}
	entries, err := os.ReadDir(name)
	if err != nil {
		return err
	}
	for _, e := range entries {
		if err := s.save(path.Join(name, e.Name())); err != nil {
			return err
		}
	}
	return nil
}

func (s *saver) file(name string, h *tar.Header, info fs.FileInfo) error {
	h.Typeflag = tar.TypeReg
	file, err := os.Open(name)
	if err == nil {
		defer func() { _ = file.Close() }()
	} else if s.owns(info) || !errors.Is(err, fs.ErrPermission) {
		return err
	}
	// A file of the agent's may stand in place of the image's, which must not count as removed.
	if file == nil || s.isAgents(name, info) || s.isImages(name, file, info) {
		h.PAXRecords[inImage] = s.Image
		return s.tar.WriteHeader(h)
	}
	if st := stat(info); st.Nlink > 1 && s.owns(info) {
		id := [2]uint64{st.Dev, st.Ino}
		if h.Linkname = s.linked[id]; h.Linkname != "" {
			h.Typeflag = tar.TypeLink
			return s.tar.WriteHeader(h)
		}
		s.linked[id] = h.Name
	}
	if h.Size = info.Size(); h.Size > s.out.left {
		return fmt.Errorf("%q: %w", name, errTooLarge)
	}
	if err := s.tar.WriteHeader(h); err != nil {
		return err
	}
	_, err = io.CopyBuffer(s.tar, io.NewSectionReader(file, 0, h.Size), s.a)
	return err
}

// isImages compares contents, since a program can keep a file's size and time.
func (s *saver) isImages(name string, file *os.File, info fs.FileInfo) bool {
	theirs := s.OpenImage(name)
	if theirs == nil {
		return false
	}
	defer func() { _ = theirs.Close() }()
	if other, err := theirs.Stat(); err != nil || other.Size() != info.Size() {
		return false
	}
	for left := info.Size(); left > 0; left -= int64(len(s.a)) {
		a, b := s.a[:min(left, int64(len(s.a)))], s.b[:min(left, int64(len(s.b)))]
		_, errA := io.ReadFull(file, a)
		_, errB := io.ReadFull(theirs, b)
		if errA != nil || errB != nil || !bytes.Equal(a, b) {
			return false
		}
	}
	return true
}
