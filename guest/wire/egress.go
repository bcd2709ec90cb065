package wire

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"strconv"
)

// A stream for ServiceEgress starts with a Destination, and the host answers with
// one Reach. After Reached, the host sends the upstream's bytes as they are. The
// agent sends chunks, each after its 16-bit length. An empty chunk says that no
// more will be sent, and the end of the stream that no more will be read either.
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

const maxChunk = 1<<16 - 1

// SendChunks copies src to a stream, and ends with the empty chunk.
func SendChunks(stream io.Writer, src io.Reader) error {
	for buf := make([]byte, 2+maxChunk); ; {
		n, readErr := src.Read(buf[2:])
		if n > 0 {
			binary.BigEndian.PutUint16(buf, uint16(n))
			if _, err := stream.Write(buf[:2+n]); err != nil {
				return err
			}
		}
		if errors.Is(readErr, io.EOF) {
			_, err := stream.Write([]byte{0, 0})
			return err
		} else if readErr != nil {
			return readErr
		}
	}
}

// ReceiveChunks copies from a stream to dst, up to the empty chunk.
func ReceiveChunks(dst io.Writer, stream io.Reader) error {
	for buf := make([]byte, maxChunk); ; {
		if _, err := io.ReadFull(stream, buf[:2]); err != nil {
			return err
		}
		chunk := buf[:binary.BigEndian.Uint16(buf)]
		if len(chunk) == 0 {
			return nil
		}
		if _, err := io.ReadFull(stream, chunk); err != nil {
			return err
		}
		if _, err := dst.Write(chunk); err != nil {
			return err
		}
	}
}
