package qemu

import (
	"fmt"
	"net"
	"os"

	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// linkFD is where QEMU finds the link's file, the first that it inherits.
const linkFD = 3

// A link is the host's side of the device that carries the agent's byte stream.
type link struct {
	// file is for QEMU to inherit.
	file *os.File
	// args adds the device, given the options of every virtio device.
	args func(virtio string) []string
	// connect gives up when gone is closed.
	connect func(gone <-chan struct{}) (net.Conn, error)
	close   func()
}

// newLink falls back on a serial port, which needs no permission and no driver.
func newLink(c vmm.Config) (*link, error) {
	if c.Vsock && !vmm.SerialOnly() && vmm.MayOpen(vmm.VsockDevice) == nil {
		if l, err := vsockLink(); err == nil {
			return l, nil
		}
	}
	return serialLink()
}

// serialLink is a virtio-serial port on a socket pair, which has no name that
// anyone else could connect to.
func serialLink() (*link, error) {
	conn, theirs, err := vmm.SocketPair()
	if err != nil {
		return nil, err
	}
	return &link{
		file: theirs,
		args: func(virtio string) []string {
			return []string{
				"-chardev", fmt.Sprintf("socket,id=link,fd=%d", linkFD),
				"-device", "virtio-serial-pci,max_ports=2" + virtio,
				"-device", "virtserialport,chardev=link,nr=1",
			}
		},
		connect: func(<-chan struct{}) (net.Conn, error) { return conn, nil },
		close:   func() { _ = conn.Close() },
	}, nil
}
