package wire

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"slices"
	"strconv"
	"sync"
)

// A stream for ServiceRelay starts with a Destination, and the host answers with
// one Reach. After Reached, it carries Chunks.
//
// The proxy asks the agent in the same way. After Reached, the agent first gives it
// the time at which to judge a certificate, as 64 bits of Unix milliseconds.

// A Destination is a name or an address, with a port.
type Destination struct {
	Host string
	Port uint16
}

func (d Destination) String() string { return net.JoinHostPort(d.Host, strconv.Itoa(int(d.Port))) }

// Append encodes d, whose Host must be under 256 bytes.
func (d Destination) Append(b []byte) []byte {
	return append(append(binary.BigEndian.AppendUint16(b, d.Port), byte(len(d.Host))), d.Host...)
}

// ReadDestination reads no further than the end of a Destination.
func ReadDestination(r io.Reader) (Destination, error) {
	var head [3]byte
	if _, err := io.ReadFull(r, head[:]); err != nil {
		return Destination{}, err
	}
	host := make([]byte, head[2])
	_, err := io.ReadFull(r, host)
	return Destination{string(host), binary.BigEndian.Uint16(head[:])}, err
}

// A Reach is how an attempt to connect went. It is a number, so that a host has no
// way to put words in a receipt.
type Reach byte

// The answers to a Destination.
const (
	Reached Reach = iota + 1
	NotListed
	NotPublic
	NoSuchName
	Unreachable
	ProxyFailed
	CapMet
)

// MaxUpstreams is how many connections an agent carries at once: one for each 8M of its
// guest's memory, within bounds.
func MaxUpstreams(memory int64) int { return int(min(max(memory>>23, 32), 256)) }

// Chunks carries a TCP connection over a stream, in each direction as chunks that
// follow their 16-bit length. An empty chunk says that no more will be sent, and the
// end of the stream that no more will be read either. An end without the empty chunk
// is a reset.
type Chunks struct {
	net.Conn
	left  int // of the chunk that is being read
	ended bool
}

// NewChunks starts at the first chunk of each direction.
func NewChunks(stream net.Conn) *Chunks { return &Chunks{Conn: stream} }

const maxChunk = 1<<16 - 1

var errReset = errors.New("the connection was reset")

func (c *Chunks) Read(p []byte) (int, error) {
	if c.left == 0 && !c.ended {
		var length [2]byte
		if _, err := io.ReadFull(c.Conn, length[:]); err != nil {
			return 0, errReset
		}
		c.left = int(binary.BigEndian.Uint16(length[:]))
		c.ended = c.left == 0
	}
	if c.ended {
		return 0, io.EOF
	}
	n, err := c.Conn.Read(p[:min(len(p), c.left)])
	if c.left -= n; err != nil {
		return n, errReset
	}
	return n, nil
}

var chunkBuffers = sync.Pool{New: func() any { return new([]byte) }}

// Write sends all its chunks in one write, since each costs a guest an interrupt.
func (c *Chunks) Write(p []byte) (int, error) {
	buf := chunkBuffers.Get().(*[]byte)
	defer chunkBuffers.Put(buf)
	*buf = (*buf)[:0]
	for chunk := range slices.Chunk(p, maxChunk) {
		*buf = append(binary.BigEndian.AppendUint16(*buf, uint16(len(chunk))), chunk...)
	}
	if _, err := c.Conn.Write(*buf); err != nil {
		return 0, err
	}
	return len(p), nil
}

// CloseWrite sends the empty chunk.
func (c *Chunks) CloseWrite() error {
	_, err := c.Conn.Write([]byte{0, 0})
	return err
}

// AwaitGone waits for the end of the stream.
func (c *Chunks) AwaitGone() { _, _ = c.Conn.Read(make([]byte, 1)) }

// Reset ends the stream.
func (c *Chunks) Reset() { _ = c.Close() }
