package doctor

import (
	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// vmTypes makes the test that QEMU makes before it launches a confidential guest.
func vmTypes() (int, error) {
	const checkExtension, capVMTypes = 0xae03, 235
	fd, err := unix.Open(vmm.KVMDevice, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	defer func() { _ = unix.Close(fd) }()
	mask, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), checkExtension, capVMTypes)
	if errno != 0 {
		return 0, errno
	}
	return int(mask), nil
}
