//go:build linux && amd64

package proxy

import (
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

// An upstream makes verified connections, and sends the package gate's requests.
type upstream struct {
	*Proxy
	roots     func() *x509.CertPool
	sessions  tls.ClientSessionCache
	transport *http.Transport
}

func newUpstream(p *Proxy, extraRoots [][]byte) *upstream {
	u := &upstream{Proxy: p, sessions: tls.NewLRUClientSessionCache(0)}
	u.roots = sync.OnceValue(func() *x509.CertPool { return trustedRoots(extraRoots) })
	u.transport = &http.Transport{
		DialContext: func(context.Context, string, string) (net.Conn, error) { return nil, errors.ErrUnsupported },
		DialTLSContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			server, err := u.dialTLS(ctx, destination(address), []string{"http/1.1"})
			if err != nil {
				return nil, err
			}
			return server.secure, nil
		},
		DisableCompression: true, MaxResponseHeaderBytes: maxResponseHead,
		// Idle connections hold the agent's slots, of which there are at least 32.
		MaxIdleConns: 12, MaxIdleConnsPerHost: 12, IdleConnTimeout: 30 * time.Second,
	}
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

func destination(address string) wire.Destination {
	host, port, _ := net.SplitHostPort(address) // the agent refuses what is malformed
	n, _ := strconv.ParseUint(port, 10, 16)
	return wire.Destination{Host: host, Port: uint16(n)}
}

func (u *upstream) dialTLS(ctx context.Context, to wire.Destination, protocols []string) (*peer, error) {
	raw, now, err := u.dial(to)
	if err != nil {
		return nil, err
	}
	began := time.Now()
	server := newPeer(raw)
	server.secure = tls.Client(server.raw, &tls.Config{
		ServerName: to.Host, RootCAs: u.roots(), NextProtos: protocols, ClientSessionCache: u.sessions,
		Time: func() time.Time { return now.Add(time.Since(began)) },
	})
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if err = server.secure.HandshakeContext(ctx); err == nil {
		return server, nil
	}
	if _ = raw.Close(); errors.Is(err, context.Canceled) {
		return nil, err
	}
	flag := ""
	if _, ok := errors.AsType[x509.UnknownAuthorityError](err); ok {
		flag = "--trust-root FILE"
	}
	return nil, u.deny("connect to "+to.String(), "the upstream's TLS was not verified: "+err.Error(), flag)
}

// RoundTrip masks what an index says, since the gate passes some of it on.
func (u *upstream) RoundTrip(r *http.Request) (*http.Response, error) {
	c := u.credentialsFor(r.URL.Hostname())
	if c == nil {
		return u.transport.RoundTrip(r)
	}
	r = r.Clone(r.Context())
	r.Header.Set("Accept-Encoding", "identity")
	for _, h := range c.headers {
		r.Header.Set(h.Name, h.Value)
	}
	response, err := u.transport.RoundTrip(r)
	if isDenial(err) {
		return nil, err
	} else if err != nil {
		return nil, errUpstream
	}
	if err := c.checkCodings(response.Header.Values("Content-Encoding")); err != nil {
		_ = response.Body.Close()
		return nil, err
	}
	for _, values := range response.Header {
		for i, value := range values {
			values[i] = c.text(value)
		}
	}
	response.Body = newMaskedBody(response.Body, c.mask)
	return response, nil
}
