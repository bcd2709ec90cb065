//go:build unix

package cache

import (
	"errors"
	"io/fs"
	"os"
	"syscall"
	"time"
)

// These are locks of flock, which do not meet those that QEMU takes on a disk with fcntl.
// On a file system that has none, nothing counts as held.

// lockShared does not wait for long, since any reader can lock a file and never let go.
func lockShared(f *os.File) {
	for range 200 {
		if !errors.Is(syscall.Flock(int(f.Fd()), syscall.LOCK_SH|syscall.LOCK_NB), syscall.EWOULDBLOCK) {
			return
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func lockExclusive(path string) (f *os.File, held bool) {
	f, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, false
	}
	if errors.Is(syscall.Flock(int(f.Fd()), syscall.LOCK_EX|syscall.LOCK_NB), syscall.EWOULDBLOCK) {
		_ = f.Close()
		return nil, true
	}
	return f, false
}

func allocated(info fs.FileInfo) int64 { return info.Sys().(*syscall.Stat_t).Blocks * 512 }
