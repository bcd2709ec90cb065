//go:build linux && amd64

package guest

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A mapperRequest is the argument of a device-mapper ioctl with one target.
type mapperRequest struct {
	header unix.DmIoctl
	target unix.DmTargetSpec
	table  [512]byte
}

// mapDevice makes a read-only device-mapper device and returns its path.
func mapDevice(targetType string, sectors uint64, table string) (string, error) {
	control, err := unix.Open("/dev/mapper/control", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return "", err
	}
	defer func() { _ = unix.Close(control) }()

	var r mapperRequest
	// Without its flag, DM_DEV_SUSPEND resumes, which makes the table live.
	for _, command := range []uintptr{unix.DM_DEV_CREATE, unix.DM_TABLE_LOAD, unix.DM_DEV_SUSPEND} {
		r = mapperRequest{header: unix.DmIoctl{
			Version:    [3]uint32{unix.DM_VERSION_MAJOR},
			Data_size:  uint32(unsafe.Sizeof(r)),
			Data_start: uint32(unsafe.Offsetof(r.target)),
			Flags:      unix.DM_READONLY_FLAG,
		}}
		copy(r.header.Name[:], targetType)
		if command == unix.DM_TABLE_LOAD {
			r.header.Target_count = 1
			r.target.Length = sectors
			copy(r.target.Target_type[:], targetType)
			copy(r.table[:len(r.table)-1], table)
		}
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(control), command, uintptr(unsafe.Pointer(&r))); errno != 0 {
			return "", fmt.Errorf("device-mapper request %#x: %w", command, errno)
		}
	}
	return fmt.Sprintf("/dev/dm-%d", unix.Minor(r.header.Dev)), nil
}
