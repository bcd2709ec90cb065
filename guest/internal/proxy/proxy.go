//go:build linux && amd64

// Package proxy holds a workload's traffic to the manifest's rules. All that it
// reads is hostile, whether from the workload, the host or an upstream.
package proxy

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cloister/cloister/attest/activity"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/internal/gate"
	"github.com/cloister/cloister/guest/wire"
)

const (
	// lastWords is how long Finish waits.
	lastWords  = 5 * time.Second
	bufferSize = 64 << 10
)

// A Proxy serves one workload. Its methods are for one goroutine.
type Proxy struct {
	rules      []manifest.Egress
	names      *names
	lastDenied string
	log        *activity.Recorder
	dialAgent  func() (net.Conn, error)

	authority  *authority
	headers    []Header
	local      *localServer
	upstream   *upstream
	gate       *gate.Gate
	installers atomic.Int32 // open connections to the gate
	gateHosts  []string

	slots *slots
	// unheard counts the connections on which the workload may have said more.
	unheard sync.WaitGroup
}

// New returns a proxy that reaches upstreams through dialAgent. spool is for the
// package gate.
func New(c Config, dialAgent func() (net.Conn, error), log *activity.Recorder, spool ...*os.File) (p *Proxy, err error) {
	p = &Proxy{
		rules: c.Rules, names: newNames(c.Rules), log: log, dialAgent: dialAgent,
		headers: c.Headers, slots: newSlots(c.MaxUpstreams),
	}
	if c.Authority != nil {
		if p.authority, err = openAuthority(c.Authority, c.AuthorityKey); err != nil {
			return nil, err
		}
	}
	p.upstream = newUpstream(p, c.Roots)
	p.local = newLocalServer(p)
	for _, e := range c.Gate.Hosts() {
		p.gateHosts = append(p.gateHosts, e.Host)
	}
	if len(p.gateHosts) > 0 {
		p.gate = gate.New(c.Gate, p.upstream, log, spool...)
	}
	return p, nil
}

// A target is where one connection of the workload's may go.
type target struct {
	wire.Destination
	rules []manifest.Egress
}

func (p *Proxy) target(at netip.AddrPort) target {
	host := p.names.host(at.Addr())
	return target{wire.Destination{Host: host, Port: at.Port()}, manifest.Match(p.rules, host, at.Port())}
}

// Saw logs a datagram, or an attempt to connect that no rule allows.
func (p *Proxy) Saw(at netip.AddrPort, isTCP bool) {
	if to := p.target(at); !isTCP {
		p.log.Deny("send UDP to "+to.String(), "only TCP can leave the guest", "")
	} else if len(to.rules) == 0 {
		p.log.Deny("connect to "+to.String(), "no rule allows that host and port", destinationFlag(to.Destination))
	}
}

// Take starts to serve a connection that the workload has made to at.
func (p *Proxy) Take(conn *net.TCPConn, at netip.AddrPort) {
	to := p.target(at)
	if len(to.rules) == 0 {
		reset(conn) // Saw has logged it
		return
	}
	if !p.slots.take() {
		p.log.Deny("connect to "+to.String(), fmt.Sprintf("%d connections are open already", maxConnections), "")
		reset(conn)
		return
	}
	p.unheard.Add(1)
	heard := sync.OnceFunc(p.unheard.Done)
	gated := slices.Contains(p.gateHosts, to.Host)
	if gated {
		p.installers.Add(1)
	}
	w := newWorkload(conn, to, heard, func() {
		if gated && p.installers.Add(-1) == 0 {
			p.gate.Settle()
		}
		heard()
		p.slots.free()
	})
	if to.rules[0].IsHTTP() {
		go p.serveWeb(w)
	} else {
		go p.relay(w)
	}
}

// Finish waits until what an ended workload had sent is passed on or logged.
func (p *Proxy) Finish() {
	finished := make(chan struct{})
	go func() { p.unheard.Wait(); close(finished) }()
	select {
	case <-finished:
	case <-time.After(lastWords):
	}
}

func reset(conn *net.TCPConn) {
	_ = conn.SetLinger(0)
	_ = conn.Close()
}

// A denial is an error that is in the log, and that the workload may read.
type denial struct{ tried, rule, flag string }

func (d *denial) Error() string {
	text := "cloister: denied: " + d.tried + ": " + d.rule
	if d.flag != "" {
		text += " (allow with " + d.flag + ")"
	}
	return text
}

func (p *Proxy) deny(tried, rule, flag string) error {
	p.log.Deny(tried, rule, flag)
	return &denial{tried, rule, flag}
}

// allowFlag is empty unless e is valid, so that no text of the workload's gets into
// a line that a person will paste into a shell.
func allowFlag(e manifest.Egress) string {
	if e.Validate() != nil || strings.Contains(e.Host, "*") {
		return ""
	}
	if strings.ContainsAny(e.String(), " [") {
		return "--allow '" + e.String() + "'"
	}
	return "--allow " + e.String()
}

// destinationFlag guesses the protocol from the port, since no byte of it has been seen.
func destinationFlag(to wire.Destination) string {
	e := manifest.Egress{Host: to.Host, Port: to.Port}
	if _, isAddress := e.Range(); isAddress || e.Port%1000 != 443 {
		if e.HostVisible = true; !isAddress && e.Port == 80 {
			e.Path = "/"
		}
	}
	return allowFlag(e)
}

// dial connects to an upstream, through the agent and the host. It also returns the
// agent's time, which the host cannot put back as it can this process's.
func (p *Proxy) dial(to wire.Destination) (_ *link, now time.Time, _ error) {
	conn, err := p.dialAgent()
	if err != nil {
		return nil, now, err
	}
	conn = readAhead{conn, bufio.NewReaderSize(conn, bufferSize)}
	answered, release := p.slots.ask()
	defer answered()
	l := &link{wire.NewChunks(conn), release}
	var reach [1]byte
	if _, err := conn.Write(to.Append(nil)); err == nil {
		_, _ = io.ReadFull(conn, reach[:])
	}
	rule, flag := "the host could not connect", ""
	switch wire.Reach(reach[0]) {
	case wire.Reached:
		var millis int64
		if binary.Read(conn, binary.BigEndian, &millis) == nil {
			return l, time.UnixMilli(millis), nil
		}
	case wire.CapMet:
		_ = l.Close()
		return nil, now, &denial{tried: "connect to " + to.String(), rule: "the run's byte cap is met"} // the agent has logged it
	case wire.NotListed:
		rule = "the host's list does not allow it"
	case wire.NotPublic:
		rule, flag = "the host found no public address for it", "--allow-map "+to.String()+"=ADDRESS:PORT"
	case wire.NoSuchName:
		rule = "the host could not resolve the name"
	case wire.ProxyFailed:
		rule = "the host's upstream proxy refused, or could not be reached"
	}
	_ = l.Close()
	return nil, now, p.deny("connect to "+to.String(), rule, flag)
}

// A link is a connection to an upstream, for which the agent holds a slot.
type link struct {
	*wire.Chunks
	release func()
}

func (l *link) Close() error { l.release(); return l.Chunks.Close() }
func (l *link) Reset()       { _ = l.Close() }

// SetWriteDeadline does nothing. TLS sets one in the past once it has written its last
// record, which would fail CloseWrite.
func (*link) SetWriteDeadline(time.Time) error { return nil }

// readAhead saves a system call for most chunks and TLS records.
type readAhead struct {
	net.Conn
	buffered *bufio.Reader
}

func (r readAhead) Read(p []byte) (int, error) { return r.buffered.Read(p) }

func isDenial(err error) bool {
	_, ok := errors.AsType[*denial](err)
	return ok
}
