package wire

import (
	"bufio"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"sync"
	"time"
)

// A Type is the first byte of a frame. A 32-bit big-endian length follows.
type Type byte

// Frames that carry JSON.
const (
	typeFailure Type = iota + 1
	typeReady
	typeHello
	typeJob
	typeChallenge
	typeEvidence
	typeRelease
	typeStarted
	typeSignal
	typeResize
	typeExit
	typeAccount
	typeRequest
	typeCheckpointed
	typeBegin
	typeCloseStream
	typeExpiry
)

// Frames that carry up to ChunkSize plain bytes.
const (
	Stdin      Type = iota + 0x80 // empty at the end of input
	StdinTaken                    // the workload has read one Stdin frame
	Stdout
	Stderr
	Alive // always empty: see Pulse
)

const (
	// ChunkSize is the most that one frame of a stream carries.
	ChunkSize = 64 << 10
	// StdinWindow is how many Stdin frames may await their StdinTaken. The bound
	// lets a Signal through while the workload is not reading.
	StdinWindow = 16

	maxMessage = 16 << 20
	pulseGap   = 10 * time.Second
)

// A Message is the JSON body of one type of frame.
type Message interface{ frameType() Type }

// A Conn carries frames. Any number of goroutines may send, and one may receive.
type Conn struct {
	r    *bufio.Reader
	body []byte // reused by Next

	mu    sync.Mutex // guards the rest, and keeps a frame or a tree in one piece
	w     *bufio.Writer
	to    io.Writer // under w
	pulse *time.Timer
}

// NewConn reads ahead on rw, which must not be read from elsewhere afterwards.
func NewConn(rw io.ReadWriter) *Conn {
	return &Conn{r: bufio.NewReader(rw), w: bufio.NewWriter(rw), to: rw}
}

// widen makes room for whole chunks, which most of a sandbox's requests never need.
// c.mu must be held.
func (c *Conn) widen() {
	if c.w.Size() < 2*ChunkSize && c.w.Flush() == nil {
		c.w = bufio.NewWriterSize(c.to, 2*ChunkSize)
	}
}

// Send sends m.
func (c *Conn) Send(m Message) error {
	body, err := json.Marshal(m)
	if err != nil {
		return err
	}
	return c.SendBytes(m.frameType(), body)
}

// Pulse sends Alive every few seconds until the next Message. By that an owner tells
// a quiet workload from a guest that has hung.
func (c *Conn) Pulse() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pulse = time.AfterFunc(pulseGap, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.pulse != nil && c.write(Alive, nil) == nil {
			c.pulse.Reset(pulseGap)
		}
	})
}

// SendBytes sends one frame.
func (c *Conn) SendBytes(t Type, body []byte) error {
	if err := t.checkSize(len(body)); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if t < Stdin && c.pulse != nil {
		c.pulse.Stop()
		c.pulse = nil
	}
	return c.write(t, body)
}

// write needs c.mu.
func (c *Conn) write(t Type, body []byte) error {
	if len(body) > c.w.Size()/2 {
		c.widen()
	}
	// A bufio.Writer keeps its first error for Flush.
	_, _ = c.w.Write(binary.BigEndian.AppendUint32([]byte{byte(t)}, uint32(len(body))))
	_, _ = c.w.Write(body)
	return c.w.Flush()
}

// A Frame is valid until the next one is received.
type Frame struct {
	Type Type
	Body []byte
}

// Next receives a frame. It returns the peer's Failure as an error.
func (c *Conn) Next() (Frame, error) {
	var header [5]byte
	if _, err := io.ReadFull(c.r, header[:]); err != nil {
		return Frame{}, err
	}
	t, size := Type(header[0]), int(binary.BigEndian.Uint32(header[1:]))
	if err := t.checkSize(size); err != nil {
		return Frame{}, err
	}
	if cap(c.body) < size {
		c.body = make([]byte, size)
	}
	f := Frame{t, c.body[:size]}
	if _, err := io.ReadFull(c.r, f.Body); err != nil {
		return Frame{}, err
	}
	if failure := new(Failure); f.Is(failure) {
		if err := f.Decode(failure); err != nil {
			return Frame{}, err
		}
		return Frame{}, failure
	}
	return f, nil
}

// Receive fills m from the next frame, which must be of m's type.
func (c *Conn) Receive(m Message) error {
	f, err := c.Next()
	if err != nil {
		return err
	}
	return f.Decode(m)
}

// Rest reads all that follows the last frame.
func (c *Conn) Rest() io.Reader { return c.r }

// Is reports whether f holds a message of m's type.
func (f Frame) Is(m Message) bool { return f.Type == m.frameType() }

// Decode fills m from f, which must be of m's type.
func (f Frame) Decode(m Message) error {
	if !f.Is(m) {
		return fmt.Errorf("got a frame of type %d, want type %d", f.Type, m.frameType())
	}
	return json.Unmarshal(f.Body, m)
}

func (t Type) checkSize(size int) error {
	limit := maxMessage
	if t >= Stdin {
		limit = ChunkSize
	}
	if size < 0 || size > limit {
		return fmt.Errorf("frame of %d bytes is over the limit of %d", size, limit)
	}
	return nil
}
