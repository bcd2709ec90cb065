//go:build linux && amd64

package proxy

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/attest/activity"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

const patience = 30 * time.Second

// A rig is a proxy with a stand-in for the agent and the host, which sends every
// connection to one server. example.com has a credential.
type rig struct {
	*Proxy
	config   Config
	roots    *x509.CertPool // that the workload trusts
	open     atomic.Int32   // connections to the server
	taking   sync.Mutex
	listener *net.TCPListener
}

func listen(t testing.TB) *net.TCPListener {
	l := must(net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}))
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func newRig(t testing.TB, server net.Addr, root []byte, now func() time.Time, rules ...string) *rig {
	m := new(manifest.Manifest)
	for _, rule := range rules {
		m.Egress = append(m.Egress, must(manifest.ParseEgress(rule)))
	}
	m.Network.Roots = [][]byte{root}
	m.Network.Credentials = []manifest.Credential{{Secret: "key", Host: "example.com", Header: "x-api-key"}}
	r := &rig{config: must(NewConfig(m, map[string][]byte{"key": []byte(secret + "\n")})), roots: x509.NewCertPool(), listener: listen(t)}
	if r.config.Authority != nil {
		r.roots.AddCert(must(x509.ParseCertificate(r.config.Authority)))
	}
	slots := make(chan struct{}, r.config.MaxUpstreams)
	r.Proxy = must(New(r.config, func() (net.Conn, error) {
		near, far := socketPair()
		go func() {
			to := must(wire.ReadDestination(far))
			slots <- struct{}{}
			defer func() { <-slots }()
			conn, err := net.Dial("tcp", server.String())
			if err != nil || to.Host == "down.test" {
				_, _ = far.Write([]byte{byte(wire.Unreachable)})
				return
			}
			r.open.Add(1)
			_, _ = far.Write(binary.BigEndian.AppendUint64([]byte{byte(wire.Reached)}, uint64(now().UnixMilli())))
			guest, upstream := wire.NewChunks(far), newWorkload(conn.(*net.TCPConn), target{}, func() {}, func() { r.open.Add(-1) })
			wire.Relay(guest, upstream, wire.Pass(upstream, guest, bufferSize), wire.Pass(guest, upstream, bufferSize))
		}()
		return near, nil
	}, new(activity.Recorder)))
	return r
}

func socketPair() (a, b net.Conn) {
	var conns [2]net.Conn
	for i, fd := range must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)) {
		file := os.NewFile(uintptr(fd), "")
		conns[i] = must(net.FileConn(file))
		_ = file.Close()
	}
	return conns[0], conns[1]
}

// connect returns a socket of the workload's.
func (r *rig) connect(host string, port uint16) *net.TCPConn {
	r.taking.Lock()
	defer r.taking.Unlock()
	conn := dialAsAGuest(r.listener.Addr())
	r.Take(must(r.listener.AcceptTCP()), netip.AddrPortFrom(fixedAddress(r.rules, host), port))
	return conn
}

// dialAsAGuest sets for one socket what the agent sets for all of a workload's.
func dialAsAGuest(to net.Addr) *net.TCPConn {
	conn := must(net.DialTCP("tcp", nil, to.(*net.TCPAddr)))
	_ = must(conn.SyscallConn()).Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_TCP, unix.TCP_LINGER2, 1) })
	return conn
}

// An end is a client or a server that a test drives byte by byte.
type end struct {
	net.Conn
	tcp *net.TCPConn
}

// A route is a way from a client to a server, which has a root of its own.
type route struct {
	*rig
	server *net.TCPListener
	issuer *authority
}

func newRoute(t *testing.T, rules ...string) *route {
	root, key, err := newAuthority()
	p := &route{server: listen(t), issuer: must(openAuthority(must(root, err), key))}
	p.rig = newRig(t, p.server.Addr(), root, time.Now, rules...)
	p.roots.AddCert(p.issuer.root)
	return p
}

// pair connects to the rule's host, directly or through the proxy. The protocols are for TLS.
func (p *route) pair(t *testing.T, rule manifest.Egress, direct bool, offered, accepted []string) (client, server end) {
	t.Helper()
	if direct {
		client.tcp = dialAsAGuest(p.server.Addr())
	} else {
		client.tcp = p.connect(rule.Host, rule.Port)
	}
	deadline, shaken := time.Now().Add(patience), make(chan error, 1)
	_, _ = client.tcp.SetDeadline(deadline), p.server.SetDeadline(deadline)
	if client.Conn = client.tcp; !rule.HostVisible {
		secure := tls.Client(client.tcp, &tls.Config{ServerName: rule.Host, RootCAs: p.roots, NextProtos: offered})
		client.Conn = secure
		go func() { shaken <- secure.Handshake() }()
	}
	server.tcp = must(p.server.AcceptTCP())
	_ = server.tcp.SetDeadline(deadline)
	t.Cleanup(func() { _, _ = client.tcp.Close(), server.tcp.Close() })
	if server.Conn = server.tcp; !rule.HostVisible {
		secure := tls.Server(server.tcp, &tls.Config{Certificates: []tls.Certificate{*must(p.issuer.certify(rule.Host))}, NextProtos: accepted, SessionTicketsDisabled: true})
		server.Conn = secure
		if err, other := secure.Handshake(), <-shaken; err != nil || other != nil {
			t.Fatalf("the handshakes: %v, %v", err, other)
		}
	}
	return client, server
}

func eventually(t *testing.T, what string, ready func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !ready(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("it never happened that %s", what)
		}
	}
}
