package remote

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

var thisMachine = machine{memory: systemMemory, freeDisk: freeDisk}

func systemMemory() (total, available int64, err error) {
	text, err := os.ReadFile("/proc/meminfo")
	if err != nil {
		return 0, 0, err
	}
	for line := range strings.Lines(string(text)) {
		_, _ = fmt.Sscanf(line, "MemTotal: %d kB", &total)
		_, _ = fmt.Sscanf(line, "MemAvailable: %d kB", &available)
	}
	if total == 0 {
		return 0, 0, errors.New("/proc/meminfo does not say how much memory there is")
	}
	return total << 10, available << 10, nil
}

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
