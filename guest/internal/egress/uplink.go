//go:build linux && amd64

package egress

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cloister/cloister/attest/activity"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// lastWords is how long the host gets to take what an ended workload had sent.
const lastWords = 5 * time.Second

// An uplink carries the proxy's connections to the host.
type uplink struct {
	rules            []manifest.Egress
	dialHost         func() (net.Conn, error)
	now              func() time.Time
	log              *activity.Recorder
	upload, download allowance
	// slots bounds the agent's memory, of which each stream may hold a megabyte.
	slots chan struct{}
}

func newUplink(m *manifest.Manifest, dialHost func() (net.Conn, error), now func() time.Time, log *activity.Recorder) *uplink {
	return &uplink{
		rules: m.Destinations(), dialHost: dialHost, now: now, log: log,
		upload:   allowance{limit: m.Network.MaxUpload, verb: "send to", flag: "--max-upload"},
		download: allowance{limit: m.Network.MaxDownload, verb: "receive from", flag: "--max-download"},
		slots:    make(chan struct{}, wire.MaxUpstreams(m.Limits.Memory)),
	}
}

// serve starts to carry requests. stop is for when the proxy has ended, and
// returns when every connection is in the log.
func (u *uplink) serve(requests net.Listener) (stop func()) {
	ctx, abandon := context.WithCancel(context.Background())
	var sending, open sync.WaitGroup
	sending.Go(func() {
		for {
			conn, err := requests.Accept()
			if err != nil {
				return
			}
			sending.Add(1)
			open.Go(func() { u.carry(ctx, conn, sync.OnceFunc(sending.Done)) })
		}
	})
	return func() {
		_ = requests.Close()
		defer time.AfterFunc(lastWords, abandon).Stop()
		sending.Wait()
		abandon()
		open.Wait()
	}
}

// carry calls sent once nothing more will go to the host.
func (u *uplink) carry(ctx context.Context, local net.Conn, sent func()) {
	defer sent()
	defer func() { _ = local.Close() }()
	to, err := wire.ReadDestination(local)
	rules := manifest.Match(u.rules, to.Host, to.Port)
	if err != nil || len(rules) == 0 {
		_, _ = local.Write([]byte{byte(wire.NotListed)})
		return
	}
	up, down := &meter{allowance: &u.upload, to: to, log: u.log}, &meter{allowance: &u.download, to: to, log: u.log}
	if up.spent() || down.spent() {
		_, _ = local.Write([]byte{byte(wire.CapMet)})
		return
	}
	select {
	case u.slots <- struct{}{}:
		defer func() { <-u.slots }()
	case <-ctx.Done():
		return
	}
	stream, err := u.dialHost()
	if err != nil {
		return
	}
	defer func() { _ = stream.Close() }()
	defer context.AfterFunc(ctx, func() { _ = stream.SetDeadline(time.Now()); _ = local.Close() })()
	reach := []byte{byte(wire.Unreachable)}
	if _, err := stream.Write(to.Append([]byte{wire.ServiceRelay})); err == nil {
		_, _ = io.ReadFull(stream, reach)
	}
	if wire.Reach(reach[0]) == wire.CapMet && !up.spent() && !down.spent() {
		// The host is ahead by what is still on its way, or else it lies.
		u.log.Deny("connect to "+to.String(), "the host says that a byte cap is met", "")
	}
	if _, _ = local.Write(reach); wire.Reach(reach[0]) != wire.Reached {
		return
	}
	_ = binary.Write(local, binary.BigEndian, u.now().UnixMilli()) // Relay notices a proxy that is gone
	near, far := wire.NewChunks(local), hostEnd{wire.NewChunks(stream), sent}
	up.from, down.from = near, far
	// What is still on its way when the workload hangs up is read too, since the host has counted it.
	wire.Relay(near, far, wire.Pass(far, up, 64<<10), wire.Pass(near, down, 64<<10))
	u.log.Connect(activity.Connection{To: to.String(), HostVisible: rules[0].HostVisible, Count: 1, Sent: up.count, Received: down.count})
}

// A hostEnd calls sent once it will send no more.
type hostEnd struct {
	*wire.Chunks
	sent func()
}

func (h hostEnd) CloseWrite() error { defer h.sent(); return h.Chunks.CloseWrite() }
func (h hostEnd) Close() error      { defer h.sent(); return h.Chunks.Close() }
func (h hostEnd) Reset()            { _ = h.Close() }

// An allowance is the cap on one direction, for all connections together.
type allowance struct {
	limit      int64
	used       atomic.Int64
	verb, flag string
}

// A meter reads one direction of one connection, and not a byte past the cap.
type meter struct {
	*allowance
	from  io.Reader
	count int64
	to    wire.Destination
	log   *activity.Recorder
}

func (m *meter) Read(p []byte) (int, error) {
	n, err := m.from.Read(p)
	if over := m.spend(int64(n)); over > 0 {
		n, err = n-int(over), errors.New("the cap is met")
	}
	m.count += int64(n)
	return n, err
}

// spend returns how many of n bytes are past the cap.
func (m *meter) spend(n int64) (over int64) {
	if over = min(m.used.Add(n)-m.limit, n); m.limit == 0 || over <= 0 {
		return 0
	}
	m.deny()
	return over
}

func (m *meter) spent() bool {
	spent := m.limit > 0 && m.used.Load() >= m.limit
	if spent {
		m.deny()
	}
	return spent
}

func (m *meter) deny() {
	m.log.Deny(m.verb+" "+m.to.String(), fmt.Sprintf("the run's cap of %d bytes is met", m.limit), fmt.Sprintf("%s %dK", m.flag, m.limit>>9+1))
}
