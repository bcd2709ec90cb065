package host

import (
	"encoding/binary"
	"errors"
	"io"
	"net"
)

// A guardedLink ends a guest that sends a yamux ping, which no agent does. For each
// one yamux starts a goroutine, which stays until the guest reads the answer.
type guardedLink struct {
	net.Conn
	header [12]byte
	unread []byte // of header
	body   uint32 // what is left of the frame's
}

func (g *guardedLink) Read(p []byte) (n int, err error) {
	const typeData, typePing = 0, 2
	if len(g.unread) == 0 && g.body == 0 {
		if _, err := io.ReadFull(g.Conn, g.header[:]); err != nil {
			return 0, err
		}
		switch g.unread = g.header[:]; g.header[1] {
		case typePing:
			return 0, errors.New("the guest sent a ping")
		case typeData:
			g.body = binary.BigEndian.Uint32(g.header[8:])
		}
	}
	if len(g.unread) > 0 {
		n = copy(p, g.unread)
		g.unread = g.unread[n:]
		return n, nil
	}
	n, err = g.Conn.Read(p[:min(int64(len(p)), int64(g.body))])
	g.body -= uint32(n)
	return n, err
}
