package oci

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/netip"
	"net/url"
	"sync/atomic"
	"time"
)

const (
	// connectLimit is for a connection and for its handshake. A registry that gives neither is unreachable.
	connectLimit = 10 * time.Second
	// answerLimit is for a response's header. A pull-through cache may fetch a whole layer first.
	answerLimit = 2 * time.Minute
	// stallLimit is for the first silence within a body, which is then resumed. Later ones have answerLimit.
	stallLimit = 30 * time.Second
)

var errPlainHTTP = errors.New("plain HTTP is allowed only for a registry on this machine")

// A droppedError is a request that got a connection and no answer. HTTP/2 has many
// ways to say so, and exports none.
type droppedError struct{ error }

type stallError time.Duration

func (e stallError) Error() string {
	return fmt.Sprintf("the connection was silent for %v", time.Duration(e))
}

// guard sees every request, redirects and token exchanges included. It gives up
// on a silent peer, however long a healthy download takes. And it refuses the
// plain HTTP that go-containerregistry falls back to for private addresses,
// with which anyone on the path could collect the credentials.
type guard struct {
	next                    *http.Transport
	loopback                bool // the registry is on this machine
	answerLimit, stallLimit time.Duration
}

func newGuard(registry string) *guard {
	return &guard{
		next: &http.Transport{
			Proxy: http.ProxyFromEnvironment, ForceAttemptHTTP2: true, DisableCompression: true,
			DialContext: (&net.Dialer{Timeout: connectLimit}).DialContext, TLSHandshakeTimeout: connectLimit,
			// Else a download would be resumed on the shared connection that has just stalled.
			HTTP2: &http.HTTP2Config{SendPingTimeout: connectLimit, PingTimeout: connectLimit},
		},
		loopback: isLoopback(&url.URL{Host: registry}), answerLimit: answerLimit, stallLimit: stallLimit,
	}
}

func isLoopback(u *url.URL) bool {
	addr, err := netip.ParseAddr(u.Hostname())
	return u.Hostname() == "localhost" || err == nil && addr.IsLoopback()
}

func (g *guard) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.URL.Scheme != "https" && (!g.loopback || !isLoopback(req.URL)) {
		return nil, errPlainHTTP
	}
	ctx, cancel := context.WithCancelCause(req.Context())
	w := &watched{ctx: ctx, cancel: cancel, limit: g.stallLimit}
	w.timer = time.AfterFunc(g.answerLimit, func() { cancel(stallError(g.answerLimit)) })
	var connected atomic.Bool
	trace := &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { connected.Store(true) }}
	resp, err := g.next.RoundTrip(req.WithContext(httptrace.WithClientTrace(ctx, trace)))
	// A server that wants a client's certificate says so only after the handshake.
	if op, ok := errors.AsType[*net.OpError](err); err != nil && connected.Load() && ctx.Err() == nil && (!ok || op.Op != "remote error") {
		err = droppedError{err}
	}
	if err = w.settle(err); err != nil {
		cancel(nil)
		return nil, err
	}
	w.body, resp.Body = resp.Body, w
	return resp, nil
}

// watched is a response body whose timer runs only while it is being waited for.
type watched struct {
	body   io.ReadCloser
	ctx    context.Context
	cancel context.CancelCauseFunc
	timer  *time.Timer
	limit  time.Duration
}

func (w *watched) settle(err error) error {
	w.timer.Stop()
	if err != nil && w.ctx.Err() != nil {
		return context.Cause(w.ctx)
	}
	return err
}

func (w *watched) Read(p []byte) (int, error) {
	w.timer = time.AfterFunc(w.limit, func() { w.cancel(stallError(w.limit)) })
	n, err := w.body.Read(p)
	return n, w.settle(err)
}

func (w *watched) Close() error {
	defer w.cancel(nil)
	return w.body.Close()
}
