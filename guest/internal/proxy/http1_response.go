//go:build linux && amd64

package proxy

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
)

// responses returns io.EOF at the end of the server's output. It follows where each
// response ends, so that it can mask credentials and put a refusal in its turn.
func (c *http1) responses() error {
	in := &parser{peer: c.server, limit: maxResponseHead}
	for first := true; ; first = false {
		next, err := in.in.Peek(1)
		if err != nil {
			return err
		} else if first && next[0] == 0 { // the length of HTTP/2's first frame
			return c.http2.responses()
		}
		x := new(exchange)
		select {
		case x = <-c.asked:
		default: // such as a 408 before the server closes
			c.busy.Add(1)
		}
		if err := c.passResponse(in, x); err != nil {
			return c.giveUp(in, err)
		} else if c.credentials != nil && in.in.Buffered() > 0 {
			c.lost.Store(true) // no request has asked for this, and the next must not seem to
		}
		if c.finished(x); x.switched == "h2c" {
			return c.http2.responses()
		} else if x.switched == "websocket" {
			return in.forward(c.client, endless)
		}
	}
}

// giveUp leaves it to the workload to make sense of the rest, unless that could hold a credential.
func (c *http1) giveUp(in *parser, err error) error {
	if isDenial(err) {
		c.answer(false, http.StatusBadGateway, err)
		return in.forward(io.Discard, endless)
	} else if c.credentials != nil {
		return err
	}
	if c.client.send(in.take()); errors.Is(err, errSyntax) {
		c.lost.Store(true)
		return in.forward(c.client, endless)
	}
	return err
}

// A response is the head of one.
type response struct {
	status int
	fields fields
	// start and end are HTTP/1's first line, and its empty one.
	start, end string
}

func (r *response) hasBody(method string) bool {
	return method != http.MethodHead && r.status >= 200 && r.status != http.StatusNoContent && r.status != http.StatusNotModified
}

// framing says where the body ends: after its chunks, or after length bytes.
func (r *response) framing(method string) (length int64, chunked bool, err error) {
	codings, lengths := r.fields.list("Transfer-Encoding"), slices.Compact(r.fields.list("Content-Length"))
	switch {
	case !r.hasBody(method):
		return 0, false, nil
	case len(codings) > 0 || len(lengths) == 0:
		return endless, len(codings) > 0 && codings[len(codings)-1] == "chunked", nil
	}
	n, err := strconv.ParseUint(lengths[0], 10, 62)
	if err != nil || len(lengths) > 1 {
		return 0, false, errSyntax
	}
	return int64(n), false, nil
}

func readResponse(in *parser) (r response, err error) {
	if r.start, err = in.line(); err != nil {
		return r, err
	}
	words := strings.Fields(r.start)
	if len(words) < 2 || !strings.HasPrefix(words[0], "HTTP/1.") {
		return r, errSyntax
	}
	if r.status, err = strconv.Atoi(words[1]); err != nil {
		return r, errSyntax
	}
	r.fields, r.end, err = in.fields()
	for i, f := range r.fields {
		r.fields[i].name = strings.TrimSpace(f.name)
	}
	return r, err
}

// passResponse passes on the informational responses, and then the final one.
func (c *http1) passResponse(in *parser, x *exchange) error {
	for {
		r, err := readResponse(in)
		length, chunked, unclear := r.framing(x.method)
		switch err = cmp.Or(err, unclear); {
		case errors.Is(err, errSyntax) && c.credentials != nil:
			return c.deny("read a malformed response from "+c.to.Host, "the agent could not search it for the credential", "")
		case err != nil:
			return err
		case r.status == http.StatusSwitchingProtocols:
			protocol := strings.ToLower(r.fields.get("Upgrade"))
			if !x.maySwitch(protocol) {
				return c.deny("switch protocols with "+c.to.String(), "the agent can hold only WebSockets and HTTP/2 to the rules", "")
			}
			x.switched = protocol
		}
		if c.credentials != nil {
			err = c.passMasked(in, x, r, length, chunked)
		} else {
			err = c.passAsItIs(in, length, chunked)
		}
		if err != nil || r.status >= 200 || x.switched != "" {
			return err
		}
	}
}

func (c *http1) passAsItIs(in *parser, length int64, chunked bool) error {
	if c.client.send(in.take()); !chunked {
		return in.forward(c.client, length)
	}
	if err := in.chunks(c.client, c.client.send); err != nil {
		return err
	}
	_, _, err := in.fields()
	c.client.send(in.take())
	return err
}

// passMasked drops the bytes that are held back if the body is cut short.
func (c *http1) passMasked(in *parser, x *exchange, r response, length int64, chunked bool) error {
	in.take()
	status := r.status
	kept, err := c.credentials.inspect(&r, x.method, x.part)
	if err != nil {
		return err
	} else if r.status != status {
		r.start = fmt.Sprintf("HTTP/1.1 %d %s\r\n", r.status, http.StatusText(r.status))
	}
	c.client.send(c.credentials.text(r.start) + r.fields.String() + r.end)
	body := &masker{mask: c.credentials.mask, to: kept.of(c.client)}
	frame := body.frame
	if kept != nil { // a piece goes with its length
		frame = func(string) {}
	}
	var trailers fields
	var end string
	if !chunked {
		err = in.forward(body, length)
	} else if err = in.chunks(body, frame); err == nil {
		trailers, end, err = in.fields()
		in.take()
	}
	// A workload can have a server end a body by closing, and the host can then cut it anywhere.
	chosen := x.old || x.last && !strings.HasPrefix(r.start, "HTTP/1.0")
	if closed := errors.Is(err, io.EOF) && !chunked && length == endless; closed && chosen && c.server.raw.ended && body.held() > 0 {
		c.log.Deny("read the end of a response from "+c.to.Host, "it has no length and no closing alert of TLS, so it could be a part of the credential", "")
		return errUpstream
	} else if err != nil && !closed {
		return err
	} else if x.method == "" && body.held() > 0 {
		// What comes unasked may be the body of a response to HEAD, with a length that the workload wrote.
		c.log.Deny("read the end of a response from "+c.to.Host, "no request asked for it, so it could be a part of the credential", "")
		return errUpstream
	}
	c.credentials.fields(trailers)
	frame(trailers.String() + end)
	if body.flush(); err == nil && kept != nil && kept.length > 0 {
		return errUpstream
	}
	return err
}
