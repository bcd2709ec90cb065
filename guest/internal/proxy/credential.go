//go:build linux && amd64

package proxy

import (
	"errors"
	"net/http"
	"slices"
	"strings"
	"sync"
)

func headersFor(all []Header, host string) []Header {
	return slices.DeleteFunc(slices.Clone(all), func(h Header) bool { return h.Host != host })
}

// credentials are those of one host. They are only for verified TLS.
type credentials struct {
	*mask
	proxy   *Proxy
	host    string
	headers []Header
}

// credentialsFor returns nil for a host that has none.
func (p *Proxy) credentialsFor(host string) *credentials {
	c := &credentials{proxy: p, host: host, headers: headersFor(p.headers, host)}
	if len(c.headers) == 0 {
		return nil
	}
	c.mask = &mask{found: sync.OnceFunc(func() { p.log.Deny("read a credential back from "+host, "the agent masked it in the response", "") })}
	for _, h := range c.headers {
		c.hide = append(c.hide, h.Hide...)
	}
	return c
}

// add sets the real headers, whatever the workload put there, and asks for a response
// that can be searched. It returns the part that the workload wants, if any.
func (c *credentials) add(r *request) *part {
	for _, name := range []string{"Accept-Encoding", "Grpc-Accept-Encoding"} {
		if r.fields.values(name) != nil {
			r.fields.set(name, "identity")
		}
	}
	for _, h := range c.headers {
		r.fields.set(h.Name, h.Value)
	}
	return widen(r, int64(c.longest()))
}

// inspect masks the head of a response, or denies one whose body could not be searched.
// It returns the piece of the body that the workload gets, or nil for all of it.
func (c *credentials) inspect(r *response, method string, asked *part) (kept *piece, _ error) {
	if !r.hasBody(method) {
		kept = new(piece) // HTTP/2 lets a careless server send one anyway, and it has had none of these checks
	} else {
		codings := append(r.fields.values("Content-Encoding"), r.fields.values("Grpc-Encoding")...)
		if transfer := r.fields.values("Transfer-Encoding"); len(transfer) != 1 || !strings.EqualFold(transfer[0], "chunked") {
			codings = append(codings, transfer...)
		}
		if err := c.checkCodings(codings); err != nil {
			return nil, err
		}
		if r.status == http.StatusPartialContent {
			if kept = asked.narrow(r); kept == nil {
				return nil, c.proxy.deny("read a part of a response from "+c.host, "the agent could not search its edges for the credential", "")
			}
		}
	}
	c.fields(r.fields)
	return kept, nil
}

func (c *credentials) checkCodings(codings []string) error {
	if slices.ContainsFunc(codings, func(e string) bool { return !strings.EqualFold(e, "identity") }) {
		return c.proxy.deny("read an encoded response from "+c.host, "the agent could not search it for the credential", "")
	}
	return nil
}

// errUpstream stands in for errors that may quote the upstream.
var errUpstream = errors.New("cloister: the upstream gave no valid response")
