//go:build linux && amd64

package proxy

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"net/http"
	"strconv"
	"sync"
	"time"

	"golang.org/x/crypto/x509roots/fallback/bundle"

	"github.com/cloister/cloister/guest/wire"
)

// An upstream sends single requests. It follows no redirect: the workload must, and
// that is a new request to judge.
type upstream struct {
	*Proxy
	roots        func() *x509.CertPool
	sessions     tls.ClientSessionCache
	http1, http2 *http.Transport
}

func newUpstream(p *Proxy, extraRoots [][]byte) *upstream {
	u := &upstream{Proxy: p, sessions: tls.NewLRUClientSessionCache(0)}
	u.roots = sync.OnceValue(func() *x509.CertPool { return trustedRoots(extraRoots) })
	u.http1, u.http2 = u.transport("http/1.1"), u.transport("h2", "http/1.1")
	return u
}

// trustedRoots takes nothing from the image, whose maker is not trusted.
func trustedRoots(extra [][]byte) *x509.CertPool {
	pool := x509.NewCertPool()
	add := func(der []byte, constraint func([]*x509.Certificate) error) {
		if root, err := x509.ParseCertificate(der); err == nil {
			pool.AddCertWithConstraint(root, constraint)
		}
	}
	for root := range bundle.Roots() {
		add(root.Certificate, root.Constraint)
	}
	for _, der := range extra {
		add(der, nil)
	}
	return pool
}

func (u *upstream) transport(protocols ...string) *http.Transport {
	return &http.Transport{
		DialContext: func(_ context.Context, _, address string) (net.Conn, error) {
			conn, _, err := u.dial(destination(address))
			return conn, err
		},
		DialTLSContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			return u.dialTLS(ctx, destination(address), protocols)
		},
		ForceAttemptHTTP2: len(protocols) > 1, DisableCompression: true, MaxResponseHeaderBytes: 256 << 10,
		// Idle connections hold the agent's slots, of which there are at least 32.
		MaxIdleConns: 12, MaxIdleConnsPerHost: 12, IdleConnTimeout: 30 * time.Second,
		ExpectContinueTimeout: time.Second, HTTP2: &http.HTTP2Config{MaxReceiveBufferPerStream: 256 << 10},
	}
}

func destination(address string) wire.Destination {
	host, port, _ := net.SplitHostPort(address) // the agent refuses what is malformed
	n, _ := strconv.ParseUint(port, 10, 16)
	return wire.Destination{Host: host, Port: uint16(n)}
}

func (u *upstream) dialTLS(ctx context.Context, to wire.Destination, protocols []string) (net.Conn, error) {
	raw, now, err := u.dial(to)
	if err != nil {
		return nil, err
	}
	began := time.Now()
	conn := tls.Client(readAhead{raw, bufio.NewReaderSize(raw, bufferSize)}, &tls.Config{
		ServerName: to.Host, RootCAs: u.roots(), NextProtos: protocols, ClientSessionCache: u.sessions,
		Time: func() time.Time { return now.Add(time.Since(began)) },
	})
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if err = conn.HandshakeContext(ctx); err == nil {
		return conn, nil
	}
	_ = raw.Close()
	flag := ""
	if _, ok := errors.AsType[x509.UnknownAuthorityError](err); ok {
		flag = "--trust-root FILE"
	}
	return nil, u.deny("connect to "+to.String(), "the upstream's TLS was not verified: "+err.Error(), flag)
}

// readAhead saves a system call for most TLS records.
type readAhead struct {
	net.Conn
	buffered *bufio.Reader
}

func (r readAhead) Read(p []byte) (int, error) { return r.buffered.Read(p) }

func (u *upstream) RoundTrip(r *http.Request) (*http.Response, error) {
	transport := u.http1
	if r.ProtoMajor == 2 {
		transport = u.http2
	}
	if headers := headersFor(u.headers, r.URL.Hostname()); r.URL.Scheme == "https" && len(headers) > 0 {
		return u.withCredentials(transport, r, headers)
	}
	return transport.RoundTrip(r)
}
