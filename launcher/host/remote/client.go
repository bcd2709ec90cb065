package remote

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/launcher/host"
)

// A Client of one runner is a host.Keeper and a host.Remote. Set its fields before its first
// use; from then on it is safe for concurrent use.
type Client struct {
	// Cache, if set, is a folder in which to remember the digests of files.
	Cache string
	// Progress, if set, hears what is taking time. A total of 0 is unknown.
	Progress func(what string, done, total int64)
	// Warn, if set, hears of a connection that is lost, and that is back.
	Warn func(message string)

	base        *url.URL
	name, token string
	transport   *http.Transport
	private     bool
	losses      losses // of a private runner, which may have exited
	// start starts a private runner that is absent.
	start func(context.Context) error
	// place is where a Fleet has this member. hasPeers says that it has others, and
	// lostAt when this one last lost a VM, in Unix time.
	place    string
	hasPeers atomic.Bool
	lostAt   atomic.Int64

	mu    sync.Mutex
	roots map[attest.Platform][]*x509.Certificate
}

var (
	_ host.Keeper = (*Client)(nil)
	_ host.Remote = (*Client)(nil)
)

// Connect returns a client of the server at config's URL, which must hold the key
// that its token names. It does not touch the network.
func Connect(config Config) (*Client, error) {
	credential, err := parseCredential(config.Token)
	if err != nil {
		return nil, err
	}
	base, err := parseURL(config.URL)
	if err != nil {
		return nil, err
	}
	return newClient(base, credential), nil
}

var dialer = &net.Dialer{Timeout: 10 * time.Second}

func newClient(base *url.URL, credential credential) *Client {
	return &Client{
		base: base, name: "the runner at " + base.String(), token: credential.text, roots: make(map[attest.Platform][]*x509.Certificate),
		transport: &http.Transport{
			Proxy:               http.ProxyFromEnvironment,
			DialContext:         dialer.DialContext,
			TLSClientConfig:     pinned(credential.runner),
			TLSHandshakeTimeout: 10 * time.Second,
			// The pool may hold a connection that has had no request, which the server ends soonest.
			IdleConnTimeout:        headerTimeout / 2,
			ExpectContinueTimeout:  requestTimeout / 2,
			MaxResponseHeaderBytes: 8 << 10,
			DisableCompression:     true,
			WriteBufferSize:        64 << 10,
		},
	}
}

// pinned trusts one key and no authority. The handshake proves that the server holds it.
func pinned(key manifest.Bytes32) *tls.Config {
	return &tls.Config{
		MinVersion:                  tls.VersionTLS13,
		InsecureSkipVerify:          true,
		DynamicRecordSizingDisabled: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			if shown, ok := state.PeerCertificates[0].PublicKey.(ed25519.PublicKey); !ok || manifest.Bytes32(shown) != key {
				return refuse(codeUnauthenticated, "the server there is not the token's runner %s, and was sent nothing", key)
			}
			return nil
		},
	}
}

// Close frees the connections that no VM uses.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

// Hardware implements host.Remote.
func (c *Client) Hardware(ctx context.Context) (attest.Platform, error) {
	if c.private {
		return host.Hardware(), nil
	}
	a, err := call[about](ctx, c, 0, http.MethodGet, "runner", none{})
	return a.Hardware, err
}

// Roots implements host.Remote. It asks once, so they cannot change during a run.
func (c *Client) Roots(ctx context.Context, platform attest.Platform) ([]*x509.Certificate, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if roots := c.roots[platform]; roots != nil {
		return roots, nil
	}
	var list rootList
	if err := c.awake(ctx, func() (err error) {
		list, err = call[rootList](ctx, c, 0, http.MethodGet, "roots/"+url.PathEscape(string(platform)), none{})
		return err
	}); err != nil {
		return nil, err
	}
	roots, err := x509.ParseCertificates(bytes.Join(list.Roots, nil))
	if err != nil {
		return nil, fmt.Errorf("the runner's roots: %w", err)
	}
	c.roots[platform] = roots
	return roots, nil
}

// awake runs ask, and again if a private runner first has to be started.
func (c *Client) awake(ctx context.Context, ask func() error) error {
	for tries := 0; ; tries++ {
		err := ask()
		// One that is about to exit refuses, or hangs up.
		_, refused := errors.AsType[*refusal](err)
		switch {
		case err == nil || c.start == nil || tries == 100 || ctx.Err() != nil:
			return err
		case errors.Is(err, errAbsent):
			err = c.start(ctx)
		case !refused || is(err, codeStopping):
			err = sleep(ctx, 50*time.Millisecond)
		}
		if err != nil {
			return err
		}
	}
}

func is(err error, c code) bool {
	refused, ok := errors.AsType[*refusal](err)
	return ok && refused.Code == c
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// persist repeats try, which must be safe to repeat, until the runner answers it or
// has been out of reach for longer than patience. It tries twice in any case, since
// a connection that was idle may be stale.
func persist(ctx context.Context, patience time.Duration, try func() error) error {
	var since time.Time
	for pause := 20 * time.Millisecond; ; pause = min(2*pause, time.Second) {
		err := try()
		first := since.IsZero()
		if first {
			since = time.Now()
		}
		limit := patience
		if is(err, codeLater) {
			limit = max(patience, requestTimeout)
		} else if _, refused := errors.AsType[*refusal](err); refused || err == nil {
			return err
		}
		if !first && time.Since(since) >= limit {
			return err
		} else if err := sleep(ctx, pause); err != nil {
			return err
		}
	}
}

func call[Out, In any](ctx context.Context, c *Client, patience time.Duration, method, path string, in In) (out Out, err error) {
	body, err := json.Marshal(in)
	if err != nil {
		return out, err
	}
	err = persist(ctx, patience, func() error {
		ctx, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		response, err := c.send(c.request(ctx, method, path, io.NopCloser(bytes.NewReader(body)), int64(len(body))), http.StatusOK)
		if err != nil {
			return err
		}
		defer func() { _ = response.Body.Close() }()
		data, err := io.ReadAll(io.LimitReader(response.Body, maxMessage))
		if err == nil && json.Unmarshal(data, &out) != nil {
			err = refuse(codeFailed, "the answer of %s is unreadable", c.name)
		}
		return err
	})
	return out, err
}

func (c *Client) request(ctx context.Context, method, path string, body io.ReadCloser, length int64) *http.Request {
	r := &http.Request{
		Method: method, URL: &url.URL{Scheme: c.base.Scheme, Host: c.base.Host, Path: "/v1/" + path},
		Header: http.Header{"Authorization": {"Bearer " + c.token}}, Body: body, ContentLength: length,
		ProtoMajor: 1, ProtoMinor: 1, // or the transport does not wait for "100 Continue"
	}
	return r.WithContext(ctx)
}

// send follows no redirect. Any answer but want is a *refusal.
func (c *Client) send(r *http.Request, want int) (*http.Response, error) {
	response, err := c.transport.RoundTrip(r)
	if err != nil {
		return nil, fmt.Errorf("reach %s: %w", c.name, err)
	} else if response.StatusCode == want {
		return response, nil
	}
	defer func() { _ = response.Body.Close() }()
	refused := new(refusal)
	if response.StatusCode < http.StatusBadRequest || json.NewDecoder(io.LimitReader(response.Body, 8<<10)).Decode(refused) != nil || refused.Code == "" {
		refused = refuse(codeFailed, "%s answered with status %d, and may be of another release", c.name, response.StatusCode)
	}
	return nil, refused
}

func (c *Client) progress(what string, done, total int64) {
	if c.Progress != nil {
		c.Progress(what, done, total)
	}
}
