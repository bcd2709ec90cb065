package host

import (
	"context"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

const connectTimeout = 30 * time.Second

// A Gateway makes the connections that guests ask for. It holds each to the run's
// egress list and byte caps a second time, in case the workload has taken over its
// guest. The zero value connects directly.
type Gateway struct {
	// Map sends an allowed NAME:PORT to ADDRESS:PORT, which may be a private one.
	// Its keys are spelled as rules are, and may be wildcards. It allows nothing.
	Map map[string]string
	// Proxy, if set, returns the HTTP proxy for a HOST:PORT, or nil for none.
	Proxy func(destination string) (*url.URL, error) `json:"-"`
	// PublicOnly refuses an address that is not public even if a rule names it. It
	// is for a runner whose network is not the job owner's. Map still applies.
	PublicOnly bool

	// resolve and dial stand in for the network in tests.
	resolve func(ctx context.Context, name string) ([]netip.Addr, error)
	dial    func(ctx context.Context, address string) (net.Conn, error)
}

// A guestGateway serves one VM.
type guestGateway struct {
	Gateway
	rules            []manifest.Egress
	upload, download byteCap
	// free is how many more connections the agent would open.
	free atomic.Int64
	// stallLimit is how long a server may read nothing while none is free.
	stallLimit time.Duration

	mu    sync.Mutex
	names map[string][]string // that each wildcard has stood for
}

func (g Gateway) open(spec Spec) *guestGateway {
	if g.resolve == nil {
		g.resolve = func(ctx context.Context, name string) ([]netip.Addr, error) {
			return net.DefaultResolver.LookupNetIP(ctx, "ip", name)
		}
	}
	if g.dial == nil {
		g.dial = func(ctx context.Context, address string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "tcp", address)
		}
	}
	opened := &guestGateway{
		Gateway: g, rules: spec.Egress, names: make(map[string][]string), stallLimit: 30 * time.Second,
		// With the one byte more, the agent sees that the cap was passed, and can say so.
		upload: byteCap{limit: spec.MaxUpload}, download: byteCap{limit: spec.MaxDownload, grace: 1},
	}
	opened.free.Store(int64(wire.MaxUpstreams(spec.Memory)))
	return opened
}

// serve carries one connection, until the guest is done with it or ctx ends.
func (g *guestGateway) serve(ctx context.Context, guest net.Conn, service byte) {
	to, err := wire.ReadDestination(guest)
	if err != nil {
		return
	}
	upstream, reach := g.connect(ctx, to)
	_ = guest.SetDeadline(time.Time{})
	_, _ = guest.Write([]byte{byte(reach)}) // a guest that is gone is noticed below
	if reach != wire.Reached {
		return
	}
	g.free.Add(-1)
	defer g.free.Add(1)
	near, far := guestEnd{wire.NewChunks(guest), service}, newUpstreamEnd(upstream)
	go far.resetIfStalled(g.stallLimit, func() bool { return g.free.Load() <= 0 })
	defer context.AfterFunc(ctx, func() { _ = far.Close() })()
	// Large writes to the guest, since each costs it an interrupt.
	wire.Relay(near, far, wire.Pass(far, g.upload.apply(near), 64<<10), wire.Pass(near, g.download.apply(far), 256<<10))
}

func (g *guestGateway) connect(ctx context.Context, to wire.Destination) (net.Conn, wire.Reach) {
	rules := manifest.Match(g.rules, to.Host, to.Port)
	if len(rules) == 0 || !g.admitName(rules[0].Host, to.Host) {
		return nil, wire.NotListed
	} else if g.upload.met() || g.download.met() {
		return nil, wire.CapMet
	}
	ctx, cancel := context.WithTimeout(ctx, connectTimeout)
	defer cancel()
	if mapped, ok := g.mapping(to); ok {
		return g.dialAny(ctx, []string{mapped})
	}
	addresses, reach := g.addresses(ctx, to)
	if g.Proxy != nil && reach != wire.NotPublic {
		// Behind a proxy, this machine often cannot resolve names at all.
		if proxy, err := g.Proxy(to.String()); err != nil {
			return nil, wire.ProxyFailed
		} else if proxy != nil {
			return g.tunnel(ctx, proxy, to)
		}
	}
	if reach != wire.Reached {
		return nil, reach
	}
	return g.dialAny(ctx, addresses)
}

func (g *guestGateway) admitName(pattern, name string) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !strings.HasPrefix(pattern, "*.") || slices.Contains(g.names[pattern], name) {
		return true
	}
	if len(g.names[pattern]) == manifest.MaxWildcardNames {
		return false
	}
	g.names[pattern] = append(g.names[pattern], name)
	return true
}

func (g *guestGateway) mapping(to wire.Destination) (string, bool) {
	if mapped, ok := g.Map[to.String()]; ok {
		return mapped, true
	}
	_, parent, _ := strings.Cut(to.Host, ".")
	mapped, ok := g.Map[wire.Destination{Host: "*." + parent, Port: to.Port}.String()]
	return mapped, ok
}

// addresses resolves once, and what it has judged is what is dialled, so a name
// cannot change its answer in between.
func (g *guestGateway) addresses(ctx context.Context, to wire.Destination) ([]string, wire.Reach) {
	var found []netip.Addr
	if addr, err := netip.ParseAddr(to.Host); err == nil {
		found = append(found, addr)
	} else if found, err = g.resolve(ctx, to.Host); err != nil || len(found) == 0 {
		return nil, wire.NoSuchName
	}
	var allowed []string
	for _, addr := range found {
		if addr = addr.Unmap(); g.mayReach(addr, to.Port) {
			allowed = append(allowed, netip.AddrPortFrom(addr, to.Port).String())
		}
	}
	if len(allowed) == 0 {
		return nil, wire.NotPublic
	}
	return allowed, wire.Reached
}

// mayReach takes an address that is not public as named only by a rule that lies
// within its block. So 0.0.0.0/0 means the Internet, and no metadata service.
func (g *guestGateway) mayReach(addr netip.Addr, port uint16) bool {
	bits, special := specialBlock(addr)
	return !special || !g.PublicOnly && slices.ContainsFunc(g.rules, func(e manifest.Egress) bool {
		prefix, ok := e.Range()
		return ok && e.Port == port && prefix.Contains(addr) && prefix.Bits() >= bits
	})
}

// dialAny gives each address its share of the time that is left.
func (g *guestGateway) dialAny(ctx context.Context, addresses []string) (net.Conn, wire.Reach) {
	deadline, _ := ctx.Deadline()
	for i, address := range addresses {
		attempt, cancel := context.WithTimeout(ctx, max(2*time.Second, time.Until(deadline)/time.Duration(len(addresses)-i)))
		conn, err := g.dial(attempt, address)
		cancel()
		if err == nil {
			return conn, wire.Reached
		}
	}
	return nil, wire.Unreachable
}
