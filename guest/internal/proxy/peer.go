//go:build linux && amd64

package proxy

import (
	"bufio"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"
)

// A peer is the client or the server of a connection that carries HTTP.
type peer struct {
	raw    *watchedConn
	secure *tls.Conn // nil for plain HTTP
	in     *bufio.Reader
	failed error // what ended the input
	// writing keeps an HTTP/2 frame whole, since both directions write to both peers.
	writing sync.Mutex
}

func newPeer(raw net.Conn) *peer {
	p := &peer{raw: &watchedConn{Conn: raw}}
	p.in = bufio.NewReaderSize(p, bufferSize/2)
	return p
}

func (p *peer) conn() net.Conn {
	if p.secure != nil {
		return p.secure
	}
	return p.raw
}

// Read is for p.in alone. It repeats an error, which a socket and p.in report only once.
func (p *peer) Read(b []byte) (n int, _ error) {
	if p.failed == nil {
		n, p.failed = p.conn().Read(b)
	}
	return n, p.failed
}

// Write never fails, for the reason that wire.Pass gives.
func (p *peer) Write(b []byte) (int, error) {
	if len(b) > 0 {
		_, _ = p.conn().Write(b)
	}
	return len(b), nil
}

func (p *peer) send(text string) { _, _ = p.Write([]byte(text)) }

// forward passes on the next n bytes as they come.
func (p *peer) forward(to io.Writer, n int64) error {
	for n > 0 {
		if _, err := p.in.Peek(1); err != nil {
			return err
		}
		piece, _ := p.in.Peek(int(min(n, int64(p.in.Buffered()))))
		_, _ = to.Write(piece)
		_, _ = p.in.Discard(len(piece))
		n -= int64(len(piece))
	}
	return nil
}

// passEnd takes the error that ended the reading of p, and returns that for wire.Relay.
// The other peer gets TLS's closing alert only if p sent one, so that it can still tell
// a whole response from one that was cut off.
func (p *peer) passEnd(to *peer, err error) error {
	if !errors.Is(err, io.EOF) {
		return err
	} else if p.raw.ended {
		return nil
	}
	_ = to.secure.CloseWrite()
	_, err = io.Copy(io.Discard, p.raw)
	return err
}

// A watchedConn notes the end of its input.
type watchedConn struct {
	net.Conn
	ended bool
}

func (c *watchedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.ended = errors.Is(err, io.EOF)
	return n, err
}
