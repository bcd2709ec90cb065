package snapshot

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// identity includes the time of the last change, which no program can set back.
func identity(info fs.FileInfo) string {
	s := info.Sys().(*syscall.Stat_t)
	return fmt.Sprint(s.Dev, s.Ino, s.Size, s.Mtim, s.Ctim)
}

func ours(info fs.FileInfo) bool { return int(info.Sys().(*syscall.Stat_t).Uid) == os.Geteuid() }

func allocated(info fs.FileInfo) int64 { return info.Sys().(*syscall.Stat_t).Blocks * 512 }

// nextData returns the first page from at that may not be in a hole, or else end.
func nextData(f *os.File, at, end int64) int64 {
	next, err := f.Seek(at, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		return end
	} else if err != nil {
		return at
	}
	return next &^ (pageSize - 1)
}

// heldElsewhere tries to lock the byte of f that stands for key, until f is closed.
func heldElsewhere(f *os.File, key Key) bool {
	lock := unix.Flock_t{Type: unix.F_WRLCK, Start: int64(crc32.ChecksumIEEE([]byte(key.ID))), Len: 1}
	return errors.Is(unix.FcntlFlock(f.Fd(), unix.F_OFD_SETLK, &lock), unix.EAGAIN)
}
