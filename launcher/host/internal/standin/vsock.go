//go:build linux

package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// A packet is the header of virtio-vsock.
type packet struct {
	FromCID, ToCID           uint64
	FromPort, ToPort, Length uint32
	Type, Op                 uint16
	Flags, Window, Consumed  uint32
}

const (
	opRequest = iota + 1
	opResponse
	opReset
	opShutdown
	opData
	opCredit
)

// A stream is the one connection that the guest makes.
type stream struct {
	conn           net.Conn
	last           packet // from the guest
	sent, consumed uint32
}

// receive takes the guest's packets. As with Firecracker, a call to port P of the
// host reaches the Unix socket whose name ends in _P.
func (d *device) receive(kick int) {
	for {
		var raw []byte
		d.mu.Lock()
		d.take(&d.queues[1], func(buffers [][]byte) int {
			raw = bytes.Join(buffers, nil)
			return 0
		})
		var p packet
		n, _ := binary.Decode(raw, le, &p)
		current := raw != nil && (p.Op == opRequest || p.FromPort == d.last.FromPort)
		if current {
			d.last = p
		}
		d.mu.Unlock()
		switch {
		case raw == nil:
			_, _ = unix.Poll([]unix.PollFd{{Fd: int32(kick), Events: unix.POLLIN}}, -1)
			_, _ = unix.Read(kick, make([]byte, 8))
		case !current: // the last word of a connection that was reset
		case d.stale && p.Op == opRequest:
			d.send(opResponse, nil, 0)
		case d.stale && p.Op == opData:
			d.send(opReset, nil, 0)
			d.stale = false
		case p.Op == opRequest:
			var err error
			if d.conn, err = net.Dial("unix", fmt.Sprintf("%s_%d", d.socket, p.ToPort)); err != nil || p.ToCID != unix.VMADDR_CID_HOST {
				d.send(opReset, nil, 0)
				continue
			}
			d.send(opResponse, nil, 0)
			go d.forward(d.conn)
		case p.Op == opData:
			_, _ = d.conn.Write(raw[n:][:p.Length])
			d.send(opCredit, nil, p.Length)
		case (p.Op == opShutdown || p.Op == opReset) && d.conn != nil:
			_ = d.conn.Close()
		}
	}
}

func (d *device) forward(conn net.Conn) {
	for data := make([]byte, 3000); ; { // less than any of Linux's buffers
		n, err := conn.Read(data)
		if err != nil {
			d.send(opReset, nil, 0)
			return
		}
		d.send(opData, data[:n], 0)
	}
}

// send waits for credit and a buffer, and also says that more bytes were consumed.
func (d *device) send(op uint16, data []byte, consumed uint32) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.consumed += consumed
	fill := func(buffers [][]byte) (n int) {
		raw, _ := binary.Append(nil, le, packet{
			FromCID: d.last.ToCID, ToCID: d.last.FromCID, FromPort: d.last.ToPort, ToPort: d.last.FromPort,
			Length: uint32(len(data)), Type: d.last.Type, Op: op, Window: 256 << 10, Consumed: d.consumed,
		})
		raw = append(raw, data...)
		for _, buffer := range buffers {
			n += copy(buffer, raw[n:])
		}
		d.sent += uint32(len(data))
		return n
	}
	for d.sent-d.last.Consumed+uint32(len(data)) > d.last.Window || !d.take(&d.queues[0], fill) {
		d.mu.Unlock()
		time.Sleep(time.Millisecond)
		d.mu.Lock()
	}
}
