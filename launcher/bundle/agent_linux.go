package bundle

import (
	"io/fs"
	"syscall"
	"time"
)

// fileIdentity returns the inode number and the time of the last change, which
// no copying tool can preserve.
func fileIdentity(info fs.FileInfo) (uint64, time.Time) {
	st := info.Sys().(*syscall.Stat_t)
	return st.Ino, time.Unix(st.Ctim.Unix())
}
