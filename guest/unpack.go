//go:build linux && amd64

package guest

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// An unpacker only ever creates, so one input cannot replace or extend another.
type unpacker struct {
	root     *os.Root
	uid, gid int
	parents  map[string]bool // folders made for the sake of an input's name
	folders  []wire.Entry    // those made so far, by their paths below root
}

func (u *unpacker) makeParent(dir string) error {
	if u.parents[dir] {
		return nil
	}
	if err := u.makeParent(path.Dir(dir)); err != nil {
		return err
	}
	u.parents[dir] = true
	return u.create(dir, wire.Entry{Kind: manifest.Folder}.Fixed(), nil)
}

// create makes an entry of the tree whose root is at top.
func (u *unpacker) create(top string, e wire.Entry, content io.Reader) (err error) {
	switch e.Path = path.Join(top, e.Path); e.Kind {
	case manifest.Folder:
		u.folders = append(u.folders, e)
		return u.root.Mkdir(e.Path, 0o700)
	case manifest.Link:
		err = u.root.Symlink(e.Target, e.Path)
	case manifest.File, manifest.Executable:
		err = writeNew(u.root, e.Path, 0o600, content)
	default:
		return nil
	}
	if err != nil {
		return err
	}
	return u.handOver(e)
}

// finish comes last, since a folder's time changes with each entry that it gains.
func (u *unpacker) finish() error {
	for _, e := range slices.Backward(u.folders) {
		if u.handOver(e) != nil {
			return errors.New("a folder of the inputs cannot be given its mode and time") // its name may be sealed
		}
	}
	return nil
}

func (u *unpacker) handOver(e wire.Entry) error {
	dir, err := u.root.Open(path.Dir(e.Path))
	if err != nil {
		return err
	}
	fd, name := int(dir.Fd()), path.Base(e.Path)
	return errors.Join(unix.Fchownat(fd, name, u.uid, u.gid, unix.AT_SYMLINK_NOFOLLOW), setAttributes(fd, name, e), dir.Close())
}

// setAttributes gives e's mode and time to name, which is relative to the open folder dir.
func setAttributes(dir int, name string, e wire.Entry) error {
	if e.Kind != manifest.Link {
		if err := unix.Fchmodat(dir, name, uint32(e.Mode), 0); err != nil {
			return os.NewSyscallError("chmod", err)
		}
	}
	at := unix.Timespec{Sec: e.ModTime.Unix(), Nsec: int64(e.ModTime.Nanosecond())}
	return os.NewSyscallError("utimensat", unix.UtimesNanoAt(dir, name, []unix.Timespec{at, at}, unix.AT_SYMLINK_NOFOLLOW))
}

func writeNew(root *os.Root, name string, mode fs.FileMode, content io.Reader) error {
	f, err := root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode)
	if err != nil {
		return err
	}
	_, err = io.Copy(f, content)
	return errors.Join(err, f.Close())
}
