//go:build linux && amd64

package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"slices"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// A session joins one HTTP connection of the workload's to one of its own upstream.
type session struct {
	*Proxy
	*workload
	client, server *peer
	credentials    *credentials // nil if the host has none
}

// serveWeb relays the requests that a rule allows, and their responses.
func (p *Proxy) serveWeb(w *workload) {
	s := &session{Proxy: p, workload: w, client: newPeer(w)}
	var unreachable error
	if w.to.rules[0].HostVisible {
		var upstream *link
		if upstream, _, unreachable = p.dial(w.to.Destination); unreachable == nil {
			s.server = newPeer(upstream)
		}
	} else {
		s.credentials = p.credentialsFor(w.to.Host)
		if !s.handshake(func(offered []string) { unreachable = s.connect(offered) }) {
			return
		}
	}
	if s.server == nil {
		p.local.serve(s, unreachable)
		return
	}
	c := newHTTP1(s)
	p.slots.keptAlive.Store(c, nil)
	defer p.slots.keptAlive.Delete(c)
	wire.Relay(w, s.server.raw.Conn.(*link),
		func() error { return s.client.passEnd(s.server, c.requests()) },
		func() error { return s.server.passEnd(s.client, c.responses()) })
}

// handshake ends the workload's TLS. It calls connect on the way, so that the workload
// gets the protocol that the upstream has chosen.
func (s *session) handshake(connect func(offered []string)) bool {
	greeted := false
	s.client.secure = tls.Server(s.client.raw, &tls.Config{GetConfigForClient: func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
		greeted = true
		if err := s.checkServerName(s.to, manifest.FoldHost(hello.ServerName)); err != nil {
			return nil, err
		}
		if !slices.Contains(s.gateHosts, s.to.Host) {
			connect(hello.SupportedProtos)
		}
		protocols := []string{"http/1.1", "h2"}
		if s.server != nil {
			protocols = slices.DeleteFunc([]string{s.server.secure.ConnectionState().NegotiatedProtocol}, func(p string) bool { return p == "" })
		}
		return &tls.Config{
			NextProtos: protocols, SessionTicketsDisabled: true, DynamicRecordSizingDisabled: true,
			GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return s.authority.certify(s.to.Host) },
		}, nil
	}})
	err := s.client.secure.Handshake()
	raw := allowFlag(manifest.Egress{Host: s.to.Host, Port: s.to.Port, HostVisible: true})
	switch {
	case err == nil:
		return true
	case isDenial(err), !greeted && errors.Is(err, io.EOF):
	case greeted && s.server == nil && !slices.Contains(s.gateHosts, s.to.Host): // it may have tired of waiting
	case greeted:
		s.log.Deny("start TLS with "+s.to.String(), "the program gave up, perhaps as it does not trust the agent's root in $SSL_CERT_FILE", raw)
	default:
		s.log.Deny("speak another protocol to "+s.to.String(), "the rule is for HTTPS", raw)
	}
	if s.server != nil {
		_ = s.server.secure.Close()
	}
	_ = s.Close()
	return false
}

// connect offers only protocols that the proxy can judge. Other names would also carry
// the workload's text to the host, in the clear.
func (s *session) connect(offered []string) (err error) {
	var protocols []string
	for _, name := range offered {
		if slices.Contains([]string{"h2", "http/1.1", "http/1.0"}, name) && !slices.Contains(protocols, name) {
			protocols = append(protocols, name)
		}
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	defer time.AfterFunc(time.Second/2, func() {
		s.await(func() bool { return ctx.Err() != nil })
		cancel()
	}).Stop()
	s.server, err = s.upstream.dialTLS(ctx, s.to.Destination, protocols)
	return err
}
