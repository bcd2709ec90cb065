//go:build linux && amd64

package confine

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// installFilter confines the calling thread, and whatever it goes on to execute.
func installFilter() error {
	program := filter()
	header := unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&header))); errno != 0 {
		return errno
	}
	return nil
}
