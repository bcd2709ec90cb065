package debian

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"time"
)

// Mirror downloads files from a copy of Debian's main and security archives.
type Mirror struct {
	main, security *url.URL
	client         *http.Client
	cure           string
	// Stall is how long a request may go without receiving a byte.
	Stall time.Duration
	// Backoff is the wait before the second attempt. It doubles after that.
	Backoff time.Duration
}

const (
	attempts       = 3
	connectTimeout = 5 * time.Second
	mirrorCure     = "check the network and HTTPS_PROXY, or name another mirror in CLOISTER_DEBIAN_MIRROR"
)

// NewMirror takes the URL of the main archive, optionally followed by a comma
// and that of the security archive, which is otherwise the first plus "-security".
func NewMirror(spec string) (*Mirror, error) {
	var urls []*url.URL
	for text := range strings.SplitSeq(spec, ",") {
		u, ok := parseURL(text)
		if !ok || len(urls) == 2 {
			// The text is not repeated, for it may hold a password.
			return nil, errors.New("the Debian mirror must be a URL such as https://deb.debian.org/debian, or two with a comma between")
		}
		urls = append(urls, u)
	}
	if urls[0].Path == "" {
		urls[0].Path = "/debian"
	}
	security := *urls[0]
	security.Path += "-security"
	urls = append(urls, &security)
	return &Mirror{main: urls[0], security: urls[1], cure: mirrorCure, Stall: 20 * time.Second, Backoff: 300 * time.Millisecond,
		client: &http.Client{Transport: &http.Transport{
			Proxy:               http.ProxyFromEnvironment,
			DialContext:         (&net.Dialer{Timeout: connectTimeout}).DialContext,
			TLSHandshakeTimeout: 2 * connectTimeout,
			MaxIdleConnsPerHost: parallelDownloads,
			DisableCompression:  true,
		}}}, nil
}

func parseURL(text string) (*url.URL, bool) {
	u, err := url.Parse(strings.TrimRight(strings.TrimSpace(text), "/"))
	return u, err == nil && (u.Scheme == "http" || u.Scheme == "https") && u.Host != ""
}

// Close drops idle connections.
func (m *Mirror) Close() { m.client.CloseIdleConnections() }

func (m *Mirror) url(suite, path string) *url.URL {
	if strings.HasSuffix(suite, "-security") {
		return below(m.security, path)
	}
	return below(m.main, path)
}

func below(root *url.URL, path string) *url.URL {
	u := *root
	u.Path += "/" + path
	// Object stores read a bare plus sign as a space.
	u.RawPath = strings.ReplaceAll((&url.URL{Path: u.Path}).EscapedPath(), "+", "%2B")
	return &u
}

// UnavailableError reports that the mirror did not deliver a file. It is never
// about a file that arrived and failed a check.
type UnavailableError struct {
	URL    string
	Status int // of HTTP, or zero
	Err    error
	cure   string
}

func (e *UnavailableError) Error() string {
	return fmt.Sprintf("cannot download %s: %v: %s", e.URL, e.Err, e.cure)
}

func (e *UnavailableError) Unwrap() error { return e.Err }

var errStalled = errors.New("the mirror has fallen silent")

func (e *UnavailableError) worthRetrying() bool {
	var timeout net.Error
	if errors.As(e.Err, &timeout) && timeout.Timeout() {
		return false // the user has waited once already
	}
	return e.Status == 0 || e.Status >= 500 || e.Status == http.StatusTooManyRequests || e.Status == http.StatusRequestTimeout
}

// download writes at most limit bytes of u to f, which must be empty. It calls
// advance with each change in the length of f.
func (m *Mirror) download(ctx context.Context, u *url.URL, f *os.File, limit int64, advance func(int64)) error {
	t := transfer{file: f, limit: limit, advance: advance}
	for attempt := 1; ; attempt++ {
		err := m.try(ctx, u, &t)
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		var failed *UnavailableError
		if !errors.As(err, &failed) || !failed.worthRetrying() || attempt == attempts || t.have == 0 && errors.Is(err, errStalled) {
			return err
		}
		select {
		case <-time.After(m.Backoff << (attempt - 1)):
		case <-ctx.Done():
		}
	}
}

type transfer struct {
	file        *os.File
	have, limit int64
	advance     func(int64)
}

// try makes one request, which continues where the last one broke off.
func (m *Mirror) try(ctx context.Context, u *url.URL, t *transfer) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watchdog := time.AfterFunc(m.Stall, func() { cancel(errStalled) })
	defer watchdog.Stop()
	unavailable := func(status int, err error) error {
		var withURL *url.Error
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		} else if errors.As(err, &withURL) {
			err = withURL.Err
		}
		shown := *u
		shown.User = nil
		return &UnavailableError{URL: shown.String(), Status: status, Err: err, cure: m.cure}
	}

	req, err := http.NewRequestWithContext(ctx, http.MethodGet, u.String(), nil)
	if err != nil {
		return err
	}
	if t.have > 0 {
		req.Header.Set("Range", fmt.Sprintf("bytes=%d-", t.have))
	}
	resp, err := m.client.Do(req)
	if err != nil {
		return unavailable(0, err)
	}
	defer func() { _ = resp.Body.Close() }()
	switch resp.StatusCode {
	case http.StatusPartialContent:
	case http.StatusOK:
		t.advance(-t.have)
		t.have = 0
		if err := t.file.Truncate(0); err != nil {
			return err
		}
	default:
		return unavailable(resp.StatusCode, fmt.Errorf("HTTP status %d", resp.StatusCode))
	}

	body, buf := io.LimitReader(resp.Body, t.limit-t.have), make([]byte, 64<<10)
	for {
		watchdog.Reset(m.Stall)
		n, readErr := body.Read(buf)
		if _, err := t.file.WriteAt(buf[:n], t.have); err != nil {
			return err
		}
		t.have += int64(n)
		t.advance(int64(n))
		if readErr == io.EOF {
			return nil
		} else if readErr != nil {
			return unavailable(0, readErr)
		}
	}
}
