package firecracker

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

const folderPrefix = "firecracker-"

// A folder holds the files of one VM until its guest has called.
type folder struct {
	path string
	// root is where Firecracker works, somewhere below path.
	root *os.File
	// remove may be called more than once.
	remove func()
}

// janitorScript removes a folder once its input ends, as it does when this process
// is killed. The pause lets Firecracker, which is killed with us, go first.
const janitorScript = `read _; sleep 1; rm -rf -- "$1"`

func newFolder(parent string) (*folder, error) {
	parent, err := filepath.Abs(parent)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(parent, 0o755); err != nil {
		return nil, err
	}
	sweep(parent)
	f := &folder{path: filepath.Join(parent, folderPrefix+rand.Text())}
	janitor := exec.Command("/bin/sh", "-c", janitorScript, "cloister-janitor", f.path)
	janitor.Env, janitor.Dir = []string{"PATH=" + os.Getenv("PATH") + ":/usr/bin:/bin"}, "/"
	janitor.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if _, err := janitor.StdinPipe(); err != nil {
		return nil, err
	}
	if err := janitor.Start(); err != nil {
		return nil, err
	}
	f.remove = sync.OnceFunc(func() {
		_ = f.root.Close()
		_ = os.RemoveAll(f.path) // or else sweep will
		_ = janitor.Process.Kill()
		_ = janitor.Wait()
	})
	if err := os.Mkdir(f.path, 0o700); err != nil {
		f.remove()
		return nil, err
	}
	return f, nil
}

// sweep removes what a power cut left. No boot takes an hour.
func sweep(parent string) {
	entries, _ := os.ReadDir(parent)
	for _, entry := range entries {
		ours, _ := filepath.Match(folderPrefix+"*", entry.Name())
		if info, err := entry.Info(); ours && err == nil && time.Since(info.ModTime()) > time.Hour {
			_ = os.RemoveAll(filepath.Join(parent, entry.Name()))
		}
	}
}

// enter makes root, and returns its path.
func (f *folder) enter(root string) (path string, err error) {
	path = filepath.Join(f.path, root)
	if err = os.MkdirAll(path, 0o700); err == nil {
		f.root, err = os.Open(path)
	}
	return path, err
}

// short returns a path in root that is short enough for a socket.
func (f *folder) short(name string) string {
	return fmt.Sprintf("/proc/self/fd/%d/%s", f.root.Fd(), name)
}

// listen makes a socket that user may connect to. A user of -1 is ourselves.
func (f *folder) listen(name string, user int) (net.Listener, error) {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: f.short(name)})
	if err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false)
	if err := os.Chown(f.short(name), user, user); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

// furnish puts the boot files in root, where a jailed user can read them and
// cannot change them, and a scratch disk that is the user's own.
func (f *folder) furnish(c vmm.Config, user int) error {
	if c.Scratch > 0 {
		if err := f.blank(scratchName, c.Scratch, 0o600, user); err != nil {
			return fmt.Errorf("make the scratch disk: %w", err)
		}
	}
	if c.From != nil {
		return errors.Join(f.share(diskName, c.RootDisk), f.shareFile(memoryName, c.From.Memory), f.create(stateName, func(w io.Writer) error {
			_, err := w.Write(c.From.State)
			return err
		}))
	}
	if err := f.convert(kernelName, c.Kernel, extractELF); err != nil {
		return fmt.Errorf("kernel %s: %w", c.Kernel, err)
	}
	// A link would count as a change to the initrd, and so outdate its snapshots.
	if err := f.convert(initrdName, c.Initrd, copyFile); err != nil {
		return err
	}
	if c.Template {
		return f.blank(diskName, vmm.TemplateDisk, 0o444, -1)
	}
	return f.share(diskName, c.RootDisk)
}

// blank makes a sparse file.
func (f *folder) blank(name string, size int64, mode os.FileMode, user int) error {
	file, err := os.OpenFile(f.short(name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(file.Truncate(size), file.Chmod(mode), file.Chown(user, user), file.Close())
}

func (f *folder) share(name, source string) error {
	in, err := os.Open(source)
	if err != nil {
		return err
	}
	defer func() { _ = in.Close() }()
	return f.shareFile(name, in)
}

// shareFile links a file whose mode allows that, and copies any other.
func (f *folder) shareFile(name string, in *os.File) error {
	if info, err := in.Stat(); err == nil && info.Mode()&0o006 == 0o004 &&
		unix.Linkat(unix.AT_FDCWD, fmt.Sprint("/proc/self/fd/", in.Fd()), int(f.root.Fd()), name, unix.AT_SYMLINK_FOLLOW) == nil {
		return nil
	}
	return f.create(name, func(w io.Writer) error { return copyFile(w, in) })
}

// copyFile ignores the offset of r, which others may be moving.
func copyFile(w io.Writer, r *os.File) error {
	_, err := io.Copy(w, io.NewSectionReader(r, 0, math.MaxInt64))
	return err
}

func (f *folder) convert(name, source string, convert func(io.Writer, *os.File) error) error {
	in, err := os.Open(source)
	if err != nil {
		return err
	}
	defer func() { _ = in.Close() }()
	return f.create(name, func(w io.Writer) error { return convert(w, in) })
}

func (f *folder) create(name string, write func(io.Writer) error) error {
	out, err := os.OpenFile(f.short(name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o400)
	if err != nil {
		return err
	}
	return errors.Join(write(out), out.Chmod(0o444), out.Close())
}
