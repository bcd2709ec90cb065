package oci

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"net/url"
	"time"
)

// patience is how long a registry may stay silent.
const patience = 10 * time.Second

var errPlainHTTP = errors.New("plain HTTP is allowed only for a registry on this machine")

type stallError time.Duration

func (e stallError) Error() string {
	return fmt.Sprintf("the connection was silent for %v", time.Duration(e))
}

// guard sees every request, redirects and token exchanges included. It gives up
// on a silent peer, however long a healthy download takes. And it refuses the
// plain HTTP that go-containerregistry falls back to for private addresses,
// with which anyone on the path could collect the credentials.
type guard struct {
	next     *http.Transport
	loopback bool // the registry is on this machine
	patience time.Duration
}

func newGuard(registry string) *guard {
	return &guard{
		next:     &http.Transport{Proxy: http.ProxyFromEnvironment, ForceAttemptHTTP2: true, DisableCompression: true},
		loopback: isLoopback(&url.URL{Host: registry}),
		patience: patience,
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
	w := &watched{ctx: ctx, cancel: cancel, patience: g.patience}
	w.timer = time.AfterFunc(g.patience, func() { cancel(stallError(g.patience)) })
	resp, err := g.next.RoundTrip(req.WithContext(ctx))
	if err = w.settle(err); err != nil {
		cancel(nil)
		return nil, err
	}
	w.body, resp.Body = resp.Body, w
	return resp, nil
}

// watched is a response body whose timer runs only while it is being waited for.
type watched struct {
	body     io.ReadCloser
	ctx      context.Context
	cancel   context.CancelCauseFunc
	timer    *time.Timer
	patience time.Duration
}

func (w *watched) settle(err error) error {
	w.timer.Stop()
	if err != nil && w.ctx.Err() != nil {
		return context.Cause(w.ctx)
	}
	return err
}

func (w *watched) Read(p []byte) (int, error) {
	w.timer.Reset(w.patience)
	n, err := w.body.Read(p)
	if err = w.settle(err); err != nil && !errors.Is(err, io.EOF) {
		err = fmt.Errorf("the download broke off (%w); check the network and try again", err)
	}
	return n, err
}

func (w *watched) Close() error {
	defer w.cancel(nil)
	return w.body.Close()
}
