//go:build linux

package main

import (
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"sync"

	"golang.org/x/sys/unix"
)

var le = binary.LittleEndian

// The requests of vhost-user that need an answer or an action.
const (
	getFeatures         = 1
	setMemoryTable      = 5
	setRingSize         = 8
	setRingAddress      = 9
	getRingBase         = 11
	setRingKick         = 12
	setRingCall         = 13
	getProtocolFeatures = 15
	getConfig           = 24
)

// A device is the vhost-user backend of a vsock device. It shares the guest's
// memory with QEMU, and uses nothing of the host kernel's vsock.
type device struct {
	cid    uint64
	socket string
	// stale is set while the guest has the connection that it was saved with.
	stale bool

	mu      sync.Mutex // guards what follows
	regions []region
	queues  [2]queue // to the guest, and from it
	stream
}

type region struct {
	guest, qemu uint64
	memory      []byte
}

// A queue is a split virtqueue.
type queue struct {
	size, next               uint16
	descriptors, avail, used []byte
	call                     int
}

// serve answers QEMU until it hangs up.
func (d *device) serve(conn *net.UnixConn) {
	for {
		header, control := make([]byte, 12), make([]byte, 128)
		n, controlSize, _, _, err := conn.ReadMsgUnix(header, control)
		if err != nil || n != len(header) {
			return
		}
		var files []int
		if messages, _ := unix.ParseSocketControlMessage(control[:controlSize]); len(messages) > 0 {
			files, _ = unix.ParseUnixRights(&messages[0])
		}
		body := make([]byte, le.Uint32(header[8:]))
		if _, err := io.ReadFull(conn, body); err != nil {
			return
		}
		if reply := d.answer(le.Uint32(header), body, files); reply != nil {
			const isReply = 1<<2 | 1
			_, _ = conn.Write(append(le.AppendUint32(le.AppendUint32(header[:4], isReply), uint32(len(reply))), reply...))
		}
	}
}

func (d *device) answer(request uint32, body []byte, files []int) []byte {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch request {
	case getFeatures:
		return le.AppendUint64(nil, 1<<32|1<<30) // version 1, and protocol features
	case getProtocolFeatures:
		return le.AppendUint64(nil, 1<<9) // a configuration space
	case getConfig:
		return le.AppendUint64(body[:12], d.cid)
	case getRingBase:
		return body
	case setMemoryTable:
		d.regions = nil
		for i, file := range files {
			r := body[8+32*i:]
			offset := le.Uint64(r[24:])
			memory, err := unix.Mmap(file, 0, int(offset+le.Uint64(r[8:])), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
			if err != nil {
				exit(err)
			}
			d.regions = append(d.regions, region{guest: le.Uint64(r), qemu: le.Uint64(r[16:]), memory: memory[offset:]})
		}
	case setRingSize:
		d.queues[body[0]].size = le.Uint16(body[4:])
	case setRingAddress:
		q := &d.queues[body[0]]
		q.descriptors, q.used, q.avail = d.at(le.Uint64(body[8:]), true), d.at(le.Uint64(body[16:]), true), d.at(le.Uint64(body[24:]), true)
	case setRingCall:
		if d.queues[body[0]].call = -1; len(files) > 0 {
			d.queues[body[0]].call = files[0]
		}
	case setRingKick:
		if body[0] == 1 {
			go d.receive(files[0])
		}
	}
	return nil
}

// at returns the memory from an address of the guest's, or of QEMU's.
func (d *device) at(address uint64, inQEMU bool) []byte {
	for _, r := range d.regions {
		offset := address - r.guest
		if inQEMU {
			offset = address - r.qemu
		}
		if offset < uint64(len(r.memory)) {
			return r.memory[offset:]
		}
	}
	panic(fmt.Sprintf("no memory at %#x", address))
}

// take gives the next chain of buffers, if there is one, to use, which returns
// the number of bytes that it wrote.
func (d *device) take(q *queue, use func(buffers [][]byte) int) bool {
	if q.avail == nil || le.Uint16(q.avail[2:]) == q.next {
		return false
	}
	slot := int(q.next % q.size)
	head := le.Uint16(q.avail[4+2*slot:])
	var buffers [][]byte
	for i, more := head, true; more; {
		descriptor := q.descriptors[16*int(i):]
		buffers = append(buffers, d.at(le.Uint64(descriptor), false)[:le.Uint32(descriptor[8:])])
		i, more = le.Uint16(descriptor[14:]), descriptor[12]&1 != 0
	}
	le.PutUint64(q.used[4+8*slot:], uint64(use(buffers))<<32|uint64(head))
	q.next++
	le.PutUint16(q.used[2:], q.next)
	_, _ = unix.Write(q.call, le.AppendUint64(nil, 1))
	return true
}
