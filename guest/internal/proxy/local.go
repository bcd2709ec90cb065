//go:build linux && amd64

package proxy

import (
	"context"
	"crypto/tls"
	"io"
	"log"
	"net"
	"net/http"
)

// A localServer answers the connections that are not relayed: those for the package
// gate, and those whose upstream could not be reached.
type localServer struct {
	*Proxy
	conns handOver
}

// A localConn is a connection of the workload's. Unless it is unreachable, it is for the gate.
type localConn struct {
	net.Conn
	to          target
	unreachable error
}

type connKey struct{}

func newLocalServer(p *Proxy) *localServer {
	l := &localServer{p, make(handOver)}
	server := &http.Server{
		Handler: l, ErrorLog: log.New(io.Discard, "", 0), MaxHeaderBytes: maxRequestHead, DisableGeneralOptionsHandler: true,
		HTTP2: &http.HTTP2Config{MaxConcurrentStreams: 32, MaxReceiveBufferPerConnection: 128 << 10, MaxReadFrameSize: 16 << 10},
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			if secure, ok := conn.(*tls.Conn); ok {
				conn = secure.NetConn()
			}
			return context.WithValue(ctx, connKey{}, conn.(*watchedConn).Conn)
		},
	}
	go func() { _ = server.Serve(l.conns) }()
	return l
}

func (l *localServer) serve(s *session, unreachable error) {
	s.client.raw.Conn = &localConn{s.workload, s.to, unreachable}
	l.conns <- s.client.conn()
}

func (l *localServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	conn := r.Context().Value(connKey{}).(*localConn)
	if err := l.judge(&request{method: r.Method, target: r.RequestURI, fields: fields{{name: "Host", value: r.Host}}}, conn.to); err != nil {
		http.Error(w, err.Error(), http.StatusForbidden)
	} else if conn.unreachable != nil {
		w.Header().Set("Connection", "close") // so that the next request tries again
		http.Error(w, conn.unreachable.Error(), http.StatusBadGateway)
	} else {
		if r.Host = conn.to.Host; conn.to.Port != 443 {
			r.Host = conn.to.String()
		}
		l.gate.ServeHTTP(w, r)
	}
}

// handOver is a listener for connections that are already open.
type handOver chan net.Conn

func (h handOver) Accept() (net.Conn, error) { return <-h, nil }
func (handOver) Close() error                { return nil }
func (handOver) Addr() net.Addr              { return new(net.TCPAddr) }
