//go:build linux && amd64

package guest

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/guest/internal/sys"
)

const serialPort, vsockName = "/dev/vport*p1", "vsock"

// Virtio's device types, as sysfs shows them.
const (
	virtioConsole = "0x0003\n"
	virtioVsock   = "0x0013\n"
)

// openLink opens the byte stream to the host. It comes before all else, since
// there is no other way to report a failure.
//
// The devices say which kind of link it is, so that one measurement serves every
// VMM. That leaves the choice to the host, which no kind of link is safe from.
func openLink() (*os.File, error) {
	unix.Umask(0o022)
	if err := sys.Mount("devtmpfs", "/dev", unix.MS_NOSUID|unix.MS_NOEXEC, ""); err != nil {
		return nil, err
	}
	if err := sys.Mount("sysfs", "/sys", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return nil, err
	}
	// The port is usually there by now, and asking sysfs takes an emulator 20 ms.
	if ports, _ := filepath.Glob(serialPort); len(ports) > 0 {
		return os.OpenFile(ports[0], os.O_RDWR, 0)
	}
	// Both buses list their devices before the call that starts them returns.
	devices := virtioDevices()
	if len(devices) == 0 {
		if err := loadModules("mmio"); err != nil {
			return nil, err
		}
		devices = virtioDevices()
	}
	switch {
	case devices[virtioConsole]:
		port, err := awaitDevice(serialPort)
		if err != nil {
			return nil, err
		}
		return os.OpenFile(port, os.O_RDWR, 0)
	case devices[virtioVsock]:
		if err := loadModules("vsock"); err != nil {
			return nil, err
		}
		return dialVsock()
	}
	return nil, errors.New("the guest has no link to its host")
}

func virtioDevices() map[string]bool {
	devices := make(map[string]bool)
	names, _ := filepath.Glob("/sys/bus/virtio/devices/*/device")
	for _, name := range names {
		kind, _ := os.ReadFile(name)
		devices[string(kind)] = true
	}
	return devices
}

// dialVsock calls the host on the port that has the number of this guest's CID.
// Nothing listens in the guest, so nobody else on the host can call it first.
func dialVsock() (*os.File, error) {
	cid, err := localCID()
	if err != nil {
		return nil, err
	}
	fd, err := unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	// The default of two seconds is too short for a busy host.
	limit := unix.NsecToTimeval(int64(time.Minute))
	if err := unix.SetsockoptTimeval(fd, unix.AF_VSOCK, unix.SO_VM_SOCKETS_CONNECT_TIMEOUT, &limit); err != nil {
		return nil, err
	}
	err = unix.Connect(fd, &unix.SockaddrVM{CID: unix.VMADDR_CID_HOST, Port: cid})
	for errors.Is(err, unix.EINPROGRESS) || errors.Is(err, unix.EINTR) {
		// Should the call have failed, so will the first write.
		_, err = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, -1)
	}
	if err != nil {
		return nil, fmt.Errorf("connect to the host: %w", err)
	}
	return os.NewFile(uintptr(fd), vsockName), nil
}

func localCID() (uint32, error) {
	device, err := os.Open("/dev/vsock")
	if err != nil {
		return 0, err
	}
	defer func() { _ = device.Close() }()
	return unix.IoctlGetUint32(int(device.Fd()), unix.IOCTL_VM_SOCKETS_GET_LOCAL_CID)
}
