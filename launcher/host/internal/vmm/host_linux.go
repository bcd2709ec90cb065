package vmm

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"
)

// CheckHost reports why this machine cannot hold a guest with that much memory.
func CheckHost(memory int64) error {
	var info unix.Sysinfo_t
	if err := unix.Sysinfo(&info); err != nil {
		return err
	}
	if total := int64(info.Totalram) * int64(info.Unit); memory > total {
		return fmt.Errorf("the guest is to have %dM of memory and this machine has %dM: lower --memory", memory>>20, total>>20)
	}
	return nil
}

// CheckRoom reports why a scratch disk of that size could not be filled in dir,
// which need not exist yet.
func CheckRoom(dir string, size int64) error {
	var stat unix.Statfs_t
	for at := dir; unix.Statfs(at, &stat) != nil && at != filepath.Dir(at); {
		at = filepath.Dir(at)
	}
	if free := int64(stat.Bavail) * int64(stat.Bsize); size > free { //nolint:unconvert // Bsize varies by architecture
		return fmt.Errorf("the guest is to have a scratch disk of %dM and %s has %dM free: lower --disk, or make room", size>>20, dir, free>>20)
	}
	return nil
}

// MayOpen reports why this user may not read and write a device, without opening it.
func MayOpen(device string) error { return unix.Access(device, unix.R_OK|unix.W_OK) }

// SocketPair returns a connection, and its other end for a child to inherit.
func SocketPair() (net.Conn, *os.File, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	ours, theirs := os.NewFile(uintptr(pair[0]), "link"), os.NewFile(uintptr(pair[1]), "link")
	defer func() { _ = ours.Close() }()
	conn, err := net.FileConn(ours)
	if err != nil {
		_ = theirs.Close()
		return nil, nil, err
	}
	return conn, theirs, nil
}

// SendFile writes text to an end of a SocketPair, and f with it.
func SendFile(conn net.Conn, f *os.File, text string) error {
	_, _, err := conn.(*net.UnixConn).WriteMsgUnix([]byte(text), unix.UnixRights(int(f.Fd())), nil)
	return err
}

// MemoryFile makes a blank file that is on no disk.
func MemoryFile(name string, size int64) (*os.File, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	f := os.NewFile(uintptr(fd), name)
	if err := f.Truncate(size); err != nil {
		_ = f.Close()
		return nil, err
	}
	return f, nil
}

// Dup returns a second handle on f, which is closed apart from it.
func Dup(f *os.File) (*os.File, error) {
	fd, err := unix.FcntlInt(f.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("dup", err)
	}
	return os.NewFile(uintptr(fd), f.Name()), nil
}

func onMainThread() bool { return unix.Gettid() == unix.Getpid() }

// bindToParent also gives a child its own session, so that Ctrl-C reaches the
// workload by way of its owner and does not end the VM under it.
func bindToParent(cmd *exec.Cmd) {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = new(syscall.SysProcAttr)
	}
	cmd.SysProcAttr.Setsid, cmd.SysProcAttr.Pdeathsig = true, syscall.SIGKILL
}
