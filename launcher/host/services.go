package host

import (
	"context"
	"io"
	"net"
	"sync"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/cloister/cloister/guest/wire"
)

// maxRequests bounds what one hostile guest can have the host hold open. Each
// has buffers, which must stay in proportion to the memory that the guest was admitted
// with. It is half as much again as an agent's connections to the network.
func maxRequests(memory int64) int { return wire.MaxUpstreams(memory) * 3 / 2 }

// maxStreams also counts the owner's, and those that only the host has closed, each of
// which may still hold what the guest sent on it.
func maxStreams(memory int64) int { return 2*maxRequests(memory) + MaxClients(memory) }

// serveGuest answers the agent's requests until its link closes. simulator may be nil.
func (l *Local) serveGuest(requests net.Listener, spec Spec, simulator *simulator, link *switchedLink) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	var signing sync.Mutex // a guest gets one core's worth of signatures
	egress := l.Gateway.open(spec)
	slots := make(chan struct{}, maxRequests(spec.Memory))
	for {
		conn, err := requests.Accept()
		if err != nil {
			return
		}
		if mux, ok := requests.(*yamux.Session); ok && mux.NumStreams() > maxStreams(spec.Memory) {
			_ = mux.Close()
		}
		select {
		case slots <- struct{}{}:
		default:
			_ = conn.Close()
			continue
		}
		go func() {
			defer func() { _ = conn.Close(); <-slots }()
			_ = conn.SetDeadline(time.Now().Add(time.Minute))
			var service [1]byte
			_, _ = io.ReadFull(conn, service[:])
			switch {
			case service[0] == wire.ServiceSimulator && simulator != nil:
				signing.Lock()
				defer signing.Unlock()
				_ = simulator.answer(conn) // the agent tells its owner that it got no evidence
			case service[0] == wire.ServiceRelay, service[0] == wire.ServiceEgress:
				spec.EgressSwitch.pass(ctx, conn, func(conn net.Conn) { egress.serve(ctx, conn, service[0]) })
			case service[0] == wire.ServiceIdle:
				link.serveIdle(ctx, conn)
			case service[0] == wire.ServiceFinished:
				link.finished.Store(true)
			case service[0] == wire.ServiceDiskFailed:
				link.diskFailed.Store(true)
			}
		}()
	}
}
