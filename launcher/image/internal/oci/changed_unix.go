//go:build unix

package oci

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// lastChange returns the inode and its time of change, which, unlike the time
// of modification, whoever supplies a file cannot choose.
func lastChange(f *os.File) (string, error) {
	var st unix.Stat_t
	err := unix.Fstat(int(f.Fd()), &st)
	return fmt.Sprint(st.Ino, st.Ctim.Nano()), err
}
