//go:build linux && amd64

package scratch

import (
	"encoding/binary"
	"errors"
	"io"
	"math"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// From the kernel's <linux/nbd.h>.
const (
	setSocket, setBlockSize, doIt, setBlocks = 0xab00, 0xab01, 0xab03, 0xab07

	requestMagic, replyMagic  = 0x25609513, 0x67446698
	requestSize, replySize    = 28, 16
	readCommand, writeCommand = 0, 1
)

// attach makes the kernel send the device's requests to socket. They have no
// timeout, and are only reads and writes.
func attach(socket int, blocks int64) error {
	// The slim kernel mounts no device that is open for writing.
	fd, err := unix.Open(device, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	ended := make(chan error, 1)
	go func() {
		// Any signal to this thread would detach the device.
		runtime.LockOSThread()
		err := errors.Join(
			unix.PthreadSigmask(unix.SIG_SETMASK, &unix.Sigset_t{Val: [16]uint64{math.MaxUint64}}, nil),
			unix.IoctlSetInt(fd, setBlockSize, blockSize), unix.IoctlSetInt(fd, setBlocks, int(blocks)), unix.IoctlSetInt(fd, setSocket, socket),
		)
		if err == nil {
			err = unix.IoctlSetInt(fd, doIt, 0)
		}
		ended <- errors.Join(errors.New("the kernel let go of it"), err)
	}()
	// The device has no size until it is ready.
	for {
		if size, err := unix.Seek(fd, 0, io.SeekEnd); err != nil || size > 0 {
			return err
		}
		select {
		case err := <-ended:
			return err
		case <-time.After(time.Millisecond):
		}
	}
}

// serve answers the kernel's requests in turn, and never with an error.
func serve(kernel io.ReadWriter, s *store) error {
	request, reply, buffer := make([]byte, requestSize), make([]byte, replySize), make([]byte, maxRun*blockSize)
	binary.BigEndian.PutUint32(reply, replyMagic)
	for {
		if _, err := io.ReadFull(kernel, request); err != nil {
			return err
		}
		command, offset, size := binary.BigEndian.Uint16(request[6:]), binary.BigEndian.Uint64(request[16:]), int(binary.BigEndian.Uint32(request[24:]))
		if binary.BigEndian.Uint32(request) != requestMagic || command > writeCommand || offset%blockSize != 0 || size%blockSize != 0 {
			return errors.New("the kernel made an unexpected request")
		}
		copy(reply[8:], request[8:16])
		// A read's data follows the reply, and a write's reply follows the data.
		var err error
		if command == readCommand {
			_, err = kernel.Write(reply)
		}
		for block := int64(offset / blockSize); size > 0 && err == nil; block, size = block+maxRun, size-len(buffer) {
			err = transfer(kernel, s, command, block, buffer[:min(size, len(buffer))])
		}
		if command == writeCommand && err == nil {
			_, err = kernel.Write(reply)
		}
		if err != nil {
			return err
		}
	}
}

func transfer(kernel io.ReadWriter, s *store, command uint16, block int64, data []byte) error {
	if command == writeCommand {
		if _, err := io.ReadFull(kernel, data); err != nil {
			return err
		}
		return s.write(block, data)
	}
	if err := s.read(block, data); err != nil {
		return err
	}
	_, err := kernel.Write(data)
	return err
}
