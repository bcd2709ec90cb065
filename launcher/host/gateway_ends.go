package host

import (
	"context"
	"net"
	"sync/atomic"
	"time"

	"github.com/cloister/cloister/guest/wire"
)

// A guestEnd is the stream on which a guest has asked for a connection.
type guestEnd struct {
	*wire.Chunks
	service byte
}

func (g guestEnd) Write(p []byte) (int, error) {
	if g.service == wire.ServiceEgress {
		return g.Conn.Write(p)
	}
	return g.Chunks.Write(p)
}

func (g guestEnd) CloseWrite() error {
	if g.service == wire.ServiceEgress {
		return g.Close() // yamux closes only this direction
	}
	return g.Chunks.CloseWrite()
}

// An upstreamEnd is the wire.End of a connection to a server.
type upstreamEnd struct {
	net.Conn
	open context.Context
	gone func()
	// steps counts the starts and the ends of writes.
	steps atomic.Int64
}

func newUpstreamEnd(conn net.Conn) *upstreamEnd {
	open, gone := context.WithCancel(context.Background())
	return &upstreamEnd{Conn: conn, open: open, gone: gone}
}

// Write is the only way to learn that a server has closed both directions.
func (u *upstreamEnd) Write(p []byte) (int, error) {
	u.steps.Add(1)
	defer u.steps.Add(1)
	n, err := u.Conn.Write(p)
	if err != nil {
		u.gone()
	}
	return n, err
}

// resetIfStalled gives up on a server that has stopped reading, if its slot is needed. A
// workload's close waits behind what it has sent, and would never be seen.
func (u *upstreamEnd) resetIfStalled(patience time.Duration, needed func() bool) {
	for before := int64(0); ; {
		select {
		case <-u.open.Done():
			return
		case <-time.After(patience):
		}
		now := u.steps.Load()
		if now == before && now%2 == 1 && needed() {
			u.Reset()
		}
		before = now
	}
}

func (u *upstreamEnd) AwaitGone() { <-u.open.Done() }

func (u *upstreamEnd) CloseWrite() error {
	if half, ok := u.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return nil
}

func (u *upstreamEnd) Close() error {
	u.gone()
	return u.Conn.Close()
}

func (u *upstreamEnd) Reset() {
	if tcp, ok := u.Conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	_ = u.Close()
}
