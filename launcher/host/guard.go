package host

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
	"sync/atomic"
)

// A guardedLink ends a guest that sends a yamux ping, which no agent does. For each
// one yamux starts a goroutine, which stays until the guest reads the answer.
type guardedLink struct {
	net.Conn
	header [12]byte
	unread []byte // of header
	body   uint32 // what is left of the frame's
	// leaving says that the agent has said goodbye, as it does when its time has run out.
	leaving atomic.Bool
	// ended says that the connection itself has failed, and not a frame on it.
	ended atomic.Bool
}

func (g *guardedLink) Read(p []byte) (n int, err error) {
	const typeData, typePing, typeGoAway = 0, 2, 3
	if len(g.unread) == 0 && g.body == 0 {
		if _, err := g.note(io.ReadFull(g.Conn, g.header[:])); err != nil {
			return 0, err
		}
		switch g.unread = g.header[:]; g.header[1] {
		case typePing:
			return 0, errors.New("the guest sent a ping")
		case typeGoAway:
			g.leaving.Store(binary.BigEndian.Uint32(g.header[8:]) == 0) // any other number is an error's
		case typeData:
			g.body = binary.BigEndian.Uint32(g.header[8:])
		}
	}
	if len(g.unread) > 0 {
		n = copy(p, g.unread)
		g.unread = g.unread[n:]
		return n, nil
	}
	n, err = g.note(g.Conn.Read(p[:min(int64(len(p)), int64(g.body))]))
	g.body -= uint32(n)
	return n, err
}

func (g *guardedLink) Write(p []byte) (int, error) { return g.note(g.Conn.Write(p)) }

func (g *guardedLink) note(n int, err error) (int, error) {
	if err != nil {
		g.ended.Store(true)
	}
	return n, err
}
