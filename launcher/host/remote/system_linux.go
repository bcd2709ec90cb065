package remote

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/launcher/host/internal/capacity"
)

var thisMachine = machine{memory: capacity.ThisKernel().Memory, keys: capacity.ThisKernel().Keys, freeDisk: freeDisk}

// freeDisk takes a folder that is yet to be made to be where its parent is.
func freeDisk(dir string) (int64, error) {
	var stat unix.Statfs_t
	err := unix.Statfs(dir, &stat)
	if parent := filepath.Dir(dir); errors.Is(err, unix.ENOENT) && parent != dir {
		return freeDisk(parent)
	}
	return int64(stat.Bavail) * stat.Bsize, err
}

// atSocket gives use a name for path that fits a socket's address, however deep it is.
func atSocket[T any](path string, use func(short string) (T, error)) (none T, err error) {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return none, err
	}
	defer func() { _ = dir.Close() }()
	return use(fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), filepath.Base(path)))
}

// detach keeps the terminal's signals from cmd, and any pipe or lock that a script
// left open for this process, which would else be held for as long as cmd runs.
func detach(cmd *exec.Cmd) error {
	cmd.ExtraFiles = make([]*os.File, 253) // each nil is closed
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	return nil
}
