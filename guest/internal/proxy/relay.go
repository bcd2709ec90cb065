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
	"sync"

	"github.com/cloister/cloister/attest/manifest"
)

// relay carries raw TCP. It connects at once, since many servers speak first.
func (p *Proxy) relay(conn *net.TCPConn, to target, heard func()) {
	upstream, _, err := p.dial(to.Destination)
	if err != nil {
		reset(conn)
		return
	}
	abort := func() { reset(conn); _ = upstream.Close() }
	var sending sync.WaitGroup
	sending.Go(func() {
		defer heard()
		opening, err := p.readOpening(conn, to)
		if err == nil {
			_, err = upstream.Write(opening)
		}
		if err != nil || pass(upstream, conn) != nil {
			abort()
		}
	})
	if pass(conn, upstream) != nil {
		abort()
	}
	sending.Wait()
	_, _ = conn.Close(), upstream.Close()
}

// pass copies, in the kernel, up to the end of src, and passes that end on.
func pass(dst, src net.Conn) error {
	if _, err := io.Copy(dst, src); err != nil {
		return err
	}
	if half, ok := dst.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return nil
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
