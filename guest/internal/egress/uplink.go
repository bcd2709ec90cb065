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
		slots:    make(chan struct{}, min(max(m.Limits.Memory>>23, 32), 256)),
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
	if _, err := stream.Write(to.Append([]byte{wire.ServiceEgress})); err == nil {
		_, _ = io.ReadFull(stream, reach)
	}
	if wire.Reach(reach[0]) == wire.CapMet && !up.spent() && !down.spent() {
		// The host is ahead by what is still on its way, or else it lies.
		u.log.Deny("connect to "+to.String(), "the host says that a byte cap is met", "")
	}
	if _, _ = local.Write(reach); wire.Reach(reach[0]) != wire.Reached {
		return
	}
	_ = binary.Write(local, binary.BigEndian, u.now().UnixMilli()) // relay notices a proxy that is gone
	up.from, down.from = local, stream
	relay(local, stream, up, down, sent)
	u.log.Connect(activity.Connection{To: to.String(), HostVisible: rules[0].HostVisible, Count: 1, Sent: up.count, Received: down.count})
}

// relay copies both ways. A failure in one direction ends both.
func relay(local, stream net.Conn, up, down *meter, sent func()) {
	abort := func() { _ = local.Close(); _ = stream.Close() }
	var uploading sync.WaitGroup
	uploading.Go(func() {
		defer sent()
		if wire.SendChunks(stream, up) != nil {
			abort()
		}
	})
	if _, err := io.CopyBuffer(struct{ io.Writer }{local}, down, make([]byte, 128<<10)); err != nil {
		abort()
		// What is on its way would stay in memory, and the host has counted it.
		unread, _ := io.Copy(io.Discard, stream)
		down.spend(unread)
	} else if half, ok := local.(*net.UnixConn); ok {
		_ = half.CloseWrite()
	}
	uploading.Wait()
}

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
