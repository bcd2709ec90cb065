package qemu

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/mdlayher/vsock"
	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// vsockLink is a vhost-vsock device. The guest calls the host on the port that
// has the number of its own CID, and both are claimed before QEMU starts.
func vsockLink() (*link, error) {
	device, err := os.OpenFile(vmm.VsockDevice, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	listener, cid, err := claim(device)
	if err != nil {
		_ = device.Close()
		return nil, err
	}
	// QEMU's copy of the device would go with QEMU. Ours keeps the CID from
	// passing to another VM for as long as we listen.
	held, err := unix.FcntlInt(device.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		_, _ = listener.Close(), device.Close()
		return nil, err
	}
	isGuest := func(conn net.Conn) bool {
		// The kernel vouches for the CID. A local process has 1 or 2.
		peer, ok := conn.RemoteAddr().(*vsock.Addr)
		return ok && peer.ContextID == cid
	}
	call := vmm.Expect(listener, isGuest, func() { _ = unix.Close(held) })
	return &link{
		file: device,
		args: func(virtio string) []string {
			return []string{"-device", fmt.Sprintf("vhost-vsock-pci,guest-cid=%d,vhostfd=%d%s", cid, linkFD, virtio)}
		},
		connect: call.Wait,
		close:   call.Close,
	}, nil
}

// claim finds a number that is free both as a port and as a CID. The kernel gives
// each to one holder at a time, so concurrent runs cannot collide.
func claim(device *os.File) (listener net.Listener, cid uint32, err error) {
	for range 16 {
		l, err := vsock.ListenContextID(unix.VMADDR_CID_ANY, 0, nil)
		if err != nil {
			return nil, 0, err
		}
		cid = l.Addr().(*vsock.Addr).Port
		if err = setGuestCID(device, cid); err == nil {
			return l, cid, nil
		}
		_ = l.Close()
		if !errors.Is(err, unix.EADDRINUSE) {
			return nil, 0, err
		}
	}
	return nil, 0, errors.New("no vsock CID is free")
}

func setGuestCID(device *os.File, cid uint32) error {
	const request = 0x4008af60 // VHOST_VSOCK_SET_GUEST_CID, which takes 64 bits
	return unix.IoctlSetString(int(device.Fd()), request, string(binary.NativeEndian.AppendUint64(nil, uint64(cid))))
}
