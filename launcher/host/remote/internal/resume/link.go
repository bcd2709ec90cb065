package resume

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"time"
)

// A frame is a kind, a 64-bit big-endian number, and for two kinds that many bytes.
const (
	// frameData continues the stream.
	frameData byte = iota + 1
	// frameAck counts the bytes that the reader has taken. It is also the heartbeat.
	frameAck
	// frameEnd follows the last data, and holds a reason or none. It is answered in kind.
	frameEnd

	headerSize = 9
	maxData    = 64<<10 - headerSize // four whole TLS records
	maxReason  = 512
)

// ErrProtocol means that the other end broke the rules.
var ErrProtocol = errors.New("the other end broke the protocol")

// A Direct connection has no network or proxy in it, and a peer that closes it only
// after it has attached another. So if it breaks, the peer's process has ended.
type Direct struct{ io.ReadWriteCloser }

// A link is the time of one connection.
type link struct {
	conn io.ReadWriteCloser
	lost chan struct{}
	// sent is the offset of the next byte to send, and told the last count sent.
	sent, told uint64
	beat       bool
	// answer says that the other end has closed, and is to hear that that arrived.
	answer, ended bool
	// final says that the connection is Direct, and that the other end has taken it up.
	final bool
}

// Detach drops the connection, if any, and returns how many bytes have arrived.
// The other end needs that for its Attach.
func (s *Stream) Detach() (received uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.drop(s.link)
	return s.received
}

// Attach goes on over conn, which it closes in any case. ours is what this end's
// Detach returned, and theirs the other's. The channel is closed with conn.
func (s *Stream) Attach(conn io.ReadWriteCloser, ours, theirs uint64) (lost <-chan struct{}, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.err != nil:
		err = s.err
	case s.link != nil || ours != s.received:
		err = errors.New("another connection came first")
	case theirs < s.acked || theirs-s.acked > uint64(len(s.out)):
		err = fmt.Errorf("%w: it cannot have received %d bytes", ErrProtocol, theirs)
	}
	if err != nil {
		go func() { _ = conn.Close() }()
		return nil, err
	}
	l := &link{conn: conn, lost: make(chan struct{}), sent: theirs, beat: true}
	s.link, s.attached = l, true
	s.stopExpiry()
	s.hear()
	go s.receive(l)
	go s.send(l)
	go s.watch(l)
	return l.lost, nil
}

func (s *Stream) hear() {
	now := time.Now()
	s.outage, s.heard = s.outageAt(now), now
}

func (s *Stream) drop(l *link) {
	if l == nil || s.link != l {
		return
	}
	s.link = nil
	close(l.lost)
	go func() { _ = l.conn.Close() }() // TLS may wait to say goodbye
	if s.err == nil {
		s.awaitLink()
	}
	s.wake()
}

// broke drops a link that could not be read or written.
func (s *Stream) broke(l *link) {
	if s.link == l && l.final {
		s.finish(fmt.Errorf("%w with the other end's process", ErrLost))
	}
	s.drop(l)
}

func (s *Stream) watch(l *link) {
	ticker := time.NewTicker(heartbeat)
	defer ticker.Stop()
	for {
		select {
		case <-l.lost:
			return
		case <-ticker.C:
		}
		s.mu.Lock()
		if l.beat = true; time.Since(s.heard) >= silence {
			s.drop(l)
		}
		s.wake()
		s.mu.Unlock()
	}
}

func (s *Stream) taken() uint64 { return s.received - uint64(s.in.Len()) }

func (s *Stream) owesAck() bool { return s.link != nil && s.taken()-s.link.told >= Window/8 }

func (s *Stream) send(l *link) {
	var frame []byte
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.drop(l)
	for last := false; s.link == l && !last; {
		kind, number, body := frameData, uint64(0), []byte(nil)
		switch {
		case l.answer:
			kind, last = frameEnd, true
		case l.beat || s.owesAck():
			l.beat, l.told = false, s.taken()
			kind, number = frameAck, l.told
		case l.sent-s.acked < uint64(len(s.out)):
			body = s.out[l.sent-s.acked:]
			body = body[:min(len(body), maxData)]
			l.sent += uint64(len(body))
		case s.closed && !l.ended:
			kind, body, l.ended = frameEnd, []byte(s.reason), true
		default:
			_ = s.wait(deadline{})
			continue
		}
		s.mu.Unlock()
		frame = append(binary.BigEndian.AppendUint64(append(frame[:0], kind), number+uint64(len(body))), body...)
		_, err := l.conn.Write(frame)
		s.mu.Lock()
		if err != nil {
			s.broke(l)
		}
	}
}

// receive never waits for the reader, so it always hears heartbeats.
func (s *Stream) receive(l *link) {
	var header [headerSize]byte
	var body []byte
	for more := true; more; {
		_, err := io.ReadFull(l.conn, header[:])
		kind, number := header[0], binary.BigEndian.Uint64(header[1:])
		if body = body[:0]; err == nil && kind != frameAck && number <= maxData {
			body = append(body, make([]byte, number)...)
			_, err = io.ReadFull(l.conn, body)
		}
		s.mu.Lock()
		if err != nil {
			s.broke(l)
		} else if s.link == l && !s.take(l, kind, number, body) {
			s.finish(ErrProtocol)
			s.drop(l)
		}
		more = s.link == l && !l.answer
		s.mu.Unlock()
	}
}

// take reports whether a frame keeps the rules.
func (s *Stream) take(l *link, kind byte, number uint64, body []byte) bool {
	s.hear()
	defer s.wake()
	_, l.final = l.conn.(Direct)
	switch {
	case kind == frameData && number <= maxData && s.in.Len()+len(body) <= Window:
		if s.received += number; !s.closed {
			s.in.Write(body)
		}
	case kind == frameAck && s.acked <= number && number <= l.sent:
		s.out, s.acked = s.out[number-s.acked:], number
	case kind == frameEnd && number == 0:
		l.answer = true
		s.finish(io.EOF)
	case kind == frameEnd && number <= maxReason:
		l.answer = true
		s.finish(&ClosedError{string(body)})
	default:
		return false
	}
	return true
}
