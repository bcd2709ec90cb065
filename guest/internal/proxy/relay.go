//go:build linux && amd64

package proxy

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// relay carries raw TCP. It connects at once, since many servers speak first.
func (p *Proxy) relay(w *workload) {
	upstream, _, err := p.dial(w.to.Destination)
	if err != nil {
		w.Reset()
		return
	}
	wire.Relay(w, upstream, func() error {
		opening, err := p.readOpening(w, w.to)
		if err != nil {
			return err
		}
		return wire.Pass(upstream, io.MultiReader(bytes.NewReader(opening), w), bufferSize)()
	}, wire.Pass(w, upstream, 2*bufferSize))
}

// readOpening returns the workload's first bytes. If they start TLS, they must ask
// for the allowed name, since one address often serves many.
func (p *Proxy) readOpening(conn net.Conn, to target) ([]byte, error) {
	const handshakeRecord = 22
	var seen bytes.Buffer
	in := io.TeeReader(conn, &seen)
	if _, err := io.CopyN(io.Discard, in, 1); err != nil || seen.Bytes()[0] != handshakeRecord {
		return seen.Bytes(), ignoreEOF(err)
	}
	// The next byte is the major version.
	if _, err := io.CopyN(io.Discard, in, 1); err != nil || seen.Bytes()[1] != 3 {
		return seen.Bytes(), ignoreEOF(err)
	}
	var name string
	_ = tls.Server(listenOnly{conn, io.MultiReader(bytes.NewReader(bytes.Clone(seen.Bytes())), in)}, &tls.Config{
		GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			name = manifest.FoldHost(hello.ServerName)
			return nil, errors.ErrUnsupported // that is all that was wanted
		},
	}).Handshake()
	if _, isRange := to.rules[0].Range(); !isRange {
		return seen.Bytes(), p.checkServerName(to, name)
	} else if slices.Contains(p.gateHosts, name) {
		return nil, p.deny(fmt.Sprintf("start TLS for %q with %s", name, to), "that would bypass the package gate", "")
	}
	return seen.Bytes(), nil
}

func (p *Proxy) checkServerName(to target, name string) error {
	if name == to.Host {
		return nil
	}
	return p.deny(fmt.Sprintf("start TLS for %q with %s", name, to), "the server name must be the name that was connected to", "")
}

func ignoreEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// listenOnly lets package tls parse a ClientHello, and keeps it from answering.
type listenOnly struct {
	net.Conn
	from io.Reader
}

func (l listenOnly) Read(p []byte) (int, error) { return l.from.Read(p) }
func (listenOnly) Write(p []byte) (int, error)  { return len(p), nil }
