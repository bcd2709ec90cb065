// Package resume carries one byte stream over a succession of connections.
//
// Each end keeps what it has sent until the other end's reader has taken it. When
// a connection is lost, the two tell each other how much they have received, and
// go on from there over a new one. Neither end trusts the other.
package resume

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"time"
)

const (
	// Window bounds what an end holds of each direction.
	Window = 2 << 20

	heartbeat = 2 * time.Second
	// late is the silence after which deadlines stand still, and silence the one
	// after which a connection is given up.
	late    = 2 * heartbeat
	silence = 20 * time.Second
)

// ErrLost ends a stream that was without a connection for its grace time, or whose
// Direct connection broke.
var ErrLost = errors.New("it was lost")

// A ClosedError says why the other end closed the stream.
type ClosedError struct{ Reason string }

func (e *ClosedError) Error() string { return e.Reason }

// A Stream is one end. It is a net.Conn, whose deadlines do not count an outage.
type Stream struct {
	grace time.Duration
	done  chan struct{}

	mu sync.Mutex // guards all below, and the fields of link
	// changed is closed, and replaced, whenever a waiter should look again.
	changed  chan struct{}
	link     *link // nil during an outage
	attached bool  // it has had a link
	expiry   *time.Timer
	heard    time.Time
	outage   time.Duration // before heard

	// out is what the other end has not taken, and starts at the offset acked.
	out   []byte
	acked uint64
	// in is what has not been read, and ends at the offset received.
	in       bytes.Buffer
	received uint64

	closed           bool
	reason           string
	err              error // why done is closed
	reading, writing deadline
}

type deadline struct {
	at     time.Time
	outage time.Duration // when it was set
}

// New returns a stream that waits up to grace for each connection, the first too.
func New(grace time.Duration) *Stream {
	s := &Stream{grace: grace, done: make(chan struct{}), changed: make(chan struct{}), heard: time.Now()}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.awaitLink()
	return s
}

func (s *Stream) awaitLink() {
	var timer *time.Timer
	timer = time.AfterFunc(s.grace, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.expiry == timer {
			s.finish(fmt.Errorf("%w for more than %v", ErrLost, s.grace))
		}
	})
	s.expiry = timer
}

func (s *Stream) stopExpiry() {
	if s.expiry != nil {
		s.expiry.Stop()
		s.expiry = nil
	}
}

func (s *Stream) wake() {
	close(s.changed)
	s.changed = make(chan struct{})
}

func (s *Stream) finish(err error) {
	if s.err != nil {
		return
	}
	s.err, s.out = err, nil
	s.stopExpiry()
	close(s.done)
	s.wake()
}

// Done is closed once nothing more can arrive or leave. Some may be left to Read.
func (s *Stream) Done() <-chan struct{} { return s.done }

// Err returns why Done is closed: io.EOF if either end closed it with no reason.
func (s *Stream) Err() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

// Fail ends the stream without a word to the other end.
func (s *Stream) Fail(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.finish(err)
	s.drop(s.link)
}

// Close ends both directions. What was written is still delivered, until Done.
func (s *Stream) Close() error {
	s.CloseWith("")
	return nil
}

// CloseWith is Close, but the other end reads a *ClosedError in place of io.EOF.
func (s *Stream) CloseWith(reason string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.closed {
		s.closed, s.reason, s.in = true, reason[:min(len(reason), maxReason)], bytes.Buffer{}
		s.wake()
		// Else a peer that only sends heartbeats could keep it for ever.
		if s.err == nil {
			limit := time.AfterFunc(s.grace+silence, func() { s.Fail(net.ErrClosed) })
			go func() { <-s.done; limit.Stop() }()
		}
	}
}

func (s *Stream) Read(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for {
		switch {
		case s.closed:
			return 0, net.ErrClosed
		case s.in.Len() > 0:
			n, _ := s.in.Read(p)
			if s.owesAck() {
				s.wake()
			}
			return n, nil
		case s.err != nil:
			return 0, s.err
		}
		if err := s.wait(s.reading); err != nil {
			return 0, err
		}
	}
}

// Write waits while the other end has a whole window unread.
func (s *Stream) Write(p []byte) (written int, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for written < len(p) {
		switch room := Window - len(s.out); {
		case s.closed || errors.Is(s.err, io.EOF):
			return written, net.ErrClosed
		case s.err != nil:
			return written, s.err
		case room > 0:
			n := min(room, len(p)-written)
			// The sender reads out without the lock, so bytes in it never move or change.
			if len(s.out)+n > cap(s.out) {
				s.out = append(make([]byte, 0, min(2*(len(s.out)+n), Window*3/2)), s.out...)
			}
			s.out = append(s.out, p[written:written+n]...)
			written += n
			s.wake()
		default:
			if err := s.wait(s.writing); err != nil {
				return written, err
			}
		}
	}
	return written, nil
}

// wait lets go of the lock until something changes, or the deadline may have passed.
func (s *Stream) wait(d deadline) error {
	var recheck <-chan time.Time
	if !d.at.IsZero() {
		now := time.Now()
		left := d.at.Sub(now) + s.outageAt(now) - d.outage
		if left <= 0 {
			return os.ErrDeadlineExceeded
		} else if now.Sub(s.heard) >= late {
			left = max(left, heartbeat)
		}
		timer := time.NewTimer(left)
		defer timer.Stop()
		recheck = timer.C
	}
	changed := s.changed
	s.mu.Unlock()
	defer s.mu.Lock()
	select {
	case <-changed:
	case <-recheck:
	}
	return nil
}

// Away returns for how long the other end has not been heard, or zero if it is connected.
func (s *Stream) Away() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	// A new stream's first connection is on its way.
	if s.link == nil && s.attached {
		return max(time.Since(s.heard), 1)
	}
	return 0
}

// Outage returns for how long, in all, the other end has been overdue.
func (s *Stream) Outage() time.Duration {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.outageAt(time.Now())
}

func (s *Stream) outageAt(now time.Time) time.Duration {
	return s.outage + max(0, now.Sub(s.heard)-late)
}

// SetDeadline implements net.Conn.
func (s *Stream) SetDeadline(t time.Time) error { return s.setDeadlines(t, &s.reading, &s.writing) }

// SetReadDeadline implements net.Conn.
func (s *Stream) SetReadDeadline(t time.Time) error { return s.setDeadlines(t, &s.reading) }

// SetWriteDeadline implements net.Conn.
func (s *Stream) SetWriteDeadline(t time.Time) error { return s.setDeadlines(t, &s.writing) }

func (s *Stream) setDeadlines(t time.Time, which ...*deadline) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, d := range which {
		*d = deadline{t, s.outageAt(time.Now())}
	}
	s.wake()
	return nil
}

// LocalAddr implements net.Conn. A stream has no one address.
func (s *Stream) LocalAddr() net.Addr { return address{} }

// RemoteAddr implements net.Conn.
func (s *Stream) RemoteAddr() net.Addr { return address{} }

type address struct{}

func (address) Network() string { return "resume" }

func (address) String() string { return "runner" }
