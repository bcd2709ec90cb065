//go:build linux && amd64

package proxy

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"time"
)

// endless is the length of what lasts until the connection ends.
const endless = math.MaxInt64

// An http1 relays a session that starts as HTTP/1, or turns out to be HTTP/2. It passes
// on the bytes that it has read, and a request only once all of its head is judged.
type http1 struct {
	*session
	http2 *http2
	// asked holds the requests whose responses have not begun.
	asked chan *exchange
	// busy counts the requests and the responses that are not yet whole.
	busy      atomic.Int32
	idleSince atomic.Pointer[time.Time]
	// lost says that the server's output is no longer HTTP that can be followed.
	lost atomic.Bool
}

// An exchange is what the reader of a response must know of its request.
type exchange struct {
	method string
	// old says that the request is HTTP/1.0, and last that it asks the server to close.
	old, last bool
	part      *part
	upgrades  []string
	// switched is the protocol that the server has changed to. It is set before busy falls.
	switched string
}

func newHTTP1(s *session) *http1 {
	return &http1{session: s, http2: newHTTP2(s), asked: make(chan *exchange, 256)}
}

// requests returns io.EOF at the end of the workload's input.
func (c *http1) requests() error {
	in := &parser{peer: c.client, limit: maxRequestHead}
	for first := true; ; first = false {
		if next, _ := in.in.Peek(1); first && string(next) == "P" {
			// No request is shorter than this, so the wait ends.
			if start, _ := in.in.Peek(len("PRI * HTTP/2")); string(start) == "PRI * HTTP/2" {
				return c.http2.requests(0)
			}
		}
		x, err := c.passRequest(in)
		if err != nil {
			return err
		} else if len(x.upgrades) == 0 {
			continue
		}
		// Only the response says what the next byte means.
		if _, err := in.in.Peek(1); err != nil {
			return err
		} else if !c.awaitQuiet() {
			return errGone
		} else if x.switched == "h2c" {
			return c.http2.requests(1)
		} else if x.switched == "websocket" {
			return c.client.forward(c.server, endless)
		}
	}
}

var errGone = errors.New("the connection cannot go on")

func (c *http1) quiet() bool { return c.busy.Load() == 0 }

// awaitQuiet waits for the end of every response, and returns false if that cannot come.
func (c *http1) awaitQuiet() bool {
	return c.await(func() bool { return c.quiet() || c.lost.Load() }) && !c.lost.Load()
}

func (c *http1) passRequest(in *parser) (*exchange, error) {
	r, start, err := c.readRequest(in)
	switch {
	case errors.Is(err, errSyntax):
		err = c.malformed(c.to, "it is not HTTP/1.0 or 1.1 with lines that end in CR LF, or its head is over 64K or 2,000 lines")
	case r == nil:
		return nil, err
	case err == nil:
		err = c.judge(r, c.to)
	}
	if err != nil {
		return nil, c.refuse(r, err)
	}
	x := &exchange{
		method: r.method, upgrades: r.fields.list("Upgrade"),
		old: strings.HasSuffix(start, "1.0\r\n"), last: slices.Contains(r.fields.list("Connection"), "close"),
	}
	// If a server left out a body that it had announced, as when it takes a request for HEAD, the next
	// response would pass for that body. It would be searched wrongly, and its own body could pass
	// for a switch of protocols, after which nothing is judged. So these go one at a time.
	if (c.credentials != nil || len(x.upgrades) > 0) && !c.awaitQuiet() {
		return nil, errGone
	} else if c.credentials != nil {
		x.part = c.credentials.add(r)
	}
	if !c.await(func() bool { return len(c.asked) < cap(c.asked) || c.lost.Load() }) {
		return nil, errGone
	}
	c.idleSince.Store(nil)
	c.busy.Add(2)
	defer c.finished(x)
	select {
	case c.asked <- x:
	default: // nothing reads it any more
	}
	c.server.send(start + r.fields.String() + "\r\n")
	if length, _ := r.fields.contentLength(); r.fields.values("Transfer-Encoding") == nil {
		return x, in.forward(c.server, length)
	}
	return x, c.passChunks(in)
}

// readRequest also returns the first line, with any empty ones before it.
func (c *http1) readRequest(in *parser) (r *request, start string, err error) {
	defer in.take()
	line := "\r\n"
	for line == "\r\n" {
		if line, err = in.line(); err != nil {
			return nil, "", err
		}
	}
	start = string(in.read)
	words := strings.Split(line, " ")
	if len(words) != 3 || words[2] != "HTTP/1.1\r\n" && words[2] != "HTTP/1.0\r\n" {
		return nil, "", errSyntax
	}
	all, end, err := in.fields()
	if err != nil {
		return nil, "", err
	}
	r = &request{method: words[0], target: words[1], fields: all}
	if !wellFormed(all, end) {
		err = c.malformed(c.to, "a header is folded, has no plain name, or does not end in CR LF")
	} else if codings := all.values("Transfer-Encoding"); codings != nil &&
		(len(codings) > 1 || !isToken(codings[0]) || !strings.EqualFold(codings[0], "chunked") || words[2] != "HTTP/1.1\r\n" || all.values("Content-Length") != nil) {
		err = c.malformed(c.to, `Transfer-Encoding must be "chunked", in HTTP/1.1 and without Content-Length`)
	}
	return r, start, err
}

func (c *http1) passChunks(in *parser) error {
	var trailers fields
	var end string
	err := in.chunks(c.server, c.server.send)
	if err == nil {
		trailers, end, err = in.fields()
	}
	if errors.Is(err, errSyntax) || err == nil && !wellFormed(trailers, end) {
		return c.malformed(c.to, "a chunk or a trailer is invalid")
	} else if err != nil {
		return err
	} else if err := c.judgeTrailers(trailers, c.to); err != nil {
		return err
	}
	c.server.send(in.take())
	return nil
}

// refuse answers in its turn and ends the connection, since a body may or may not follow.
// r is nil if it could not be read.
func (c *http1) refuse(r *request, denied error) error {
	if !c.awaitQuiet() {
		return errGone
	}
	c.idleSince.Store(nil)
	c.answer(r != nil && r.method == http.MethodHead, refusalStatus(denied), denied)
	// To close with input unread would reset the connection, and could lose the answer.
	return c.client.forward(io.Discard, endless)
}

// answer is the last that the workload gets on this connection.
func (c *http1) answer(headOnly bool, status int, reason error) {
	body := reason.Error() + "\n"
	head := fmt.Sprintf("HTTP/1.1 %d %s\r\nContent-Type: text/plain; charset=utf-8\r\nContent-Length: %d\r\nConnection: close\r\n\r\n", status, http.StatusText(status), len(body))
	if headOnly {
		body = ""
	}
	if c.client.send(head + body); c.client.secure != nil {
		_ = c.client.secure.CloseWrite()
	}
	_ = c.CloseWrite()
}

// finished notes the end of x's request, or of its response.
func (c *http1) finished(x *exchange) {
	if now := time.Now(); c.busy.Add(-1) == 0 && len(x.upgrades) == 0 {
		c.idleSince.Store(&now)
	}
}

// closeIfIdle closes a connection that is between requests, as any server may.
func (c *http1) closeIfIdle() bool {
	since := c.idleSince.Load()
	if since == nil || time.Since(*since) < minIdle || !c.quiet() || !c.idleSince.CompareAndSwap(since, nil) {
		return false
	}
	go func() { _, _ = c.client.conn().Close(), c.server.conn().Close() }()
	return true
}

// maySwitch reports whether the proxy can hold a protocol to the rules. Others, such as
// TLS, could carry requests that it would not see.
func (x *exchange) maySwitch(protocol string) bool {
	return slices.Contains(x.upgrades, protocol) && (protocol == "websocket" || protocol == "h2c")
}
