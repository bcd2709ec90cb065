package vmm

import (
	"net"
	"sync"
)

// A Call is the one connection that a guest is to make to its host.
type Call struct {
	listener net.Listener
	isGuest  func(net.Conn) bool
	stop     func()

	mu     sync.Mutex // guards what follows
	conn   net.Conn
	closed bool
}

// Expect takes over listener. Once that is closed, whether or not the guest
// has called, release is called once.
func Expect(listener net.Listener, isGuest func(net.Conn) bool, release func()) *Call {
	return &Call{listener: listener, isGuest: isGuest, stop: sync.OnceFunc(func() {
		_ = listener.Close()
		release()
	})}
}

// Wait returns the guest's connection, and hangs up on anyone else's. It gives
// up when gone is closed. Afterwards nothing listens.
func (c *Call) Wait(gone <-chan struct{}) (net.Conn, error) {
	defer c.stop()
	go func() {
		<-gone
		c.stop()
	}()
	for {
		conn, err := c.listener.Accept()
		if err != nil {
			return nil, err
		}
		if c.isGuest(conn) && c.keep(conn) {
			return conn, nil
		}
		_ = conn.Close()
	}
}

func (c *Call) keep(conn net.Conn) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.conn = conn
	return !c.closed
}

// Close ends the wait, or the connection.
func (c *Call) Close() {
	c.stop()
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed = true; c.conn != nil {
		_ = c.conn.Close()
	}
}
