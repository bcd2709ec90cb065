//go:build linux && amd64

// Package egress is the workload's only way out.
//
// The workload has no NIC. Every address is routed to its own loopback, where the
// agent has opened a resolver and a listener for each allowed port.
//
//	workload -> proxy -> agent -> host -> upstream
//
// The proxy, in internal/proxy, reads all that the workload and upstreams send. It
// is a process of its own, with no privilege, files or attested keys. The agent's
// part, which is this package, parses none of that. It checks each destination
// again, and counts the bytes.
package egress

import (
	"fmt"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/attest/activity"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/internal/proxy"
	"github.com/cloister/cloister/guest/internal/sys"
)

// ResolvConf is the workload's /etc/resolv.conf.
const ResolvConf = "nameserver " + proxy.Resolver + "\n"

// A Network serves one network namespace, for as many commands as run in it.
type Network struct {
	config proxy.Config
	uplink *uplink
	log    *activity.Recorder
	spool  []int

	closing int // an eventfd
	served  sync.WaitGroup
}

// New prepares a network. secrets holds the values of the manifest's credentials,
// and dialHost opens a stream to the host. Packages wait for their check in spoolDir.
// Upstreams' certificates are judged as of now.
func New(m *manifest.Manifest, secrets map[string][]byte, spoolDir string, dialHost func() (net.Conn, error), now func() time.Time, log *activity.Recorder) (*Network, error) {
	config, err := proxy.NewConfig(m, secrets)
	if err != nil {
		return nil, err
	}
	n := &Network{config: config, uplink: newUplink(m, dialHost, now, log), log: log}
	for range config.SpoolFiles() {
		fd, err := unix.Open(spoolDir, unix.O_TMPFILE|unix.O_RDWR|unix.O_CLOEXEC, 0o600)
		if err != nil {
			return nil, fmt.Errorf("make room for packages: %w", err)
		}
		n.spool = append(n.spool, fd)
	}
	n.closing, err = unix.Eventfd(0, unix.EFD_CLOEXEC)
	return n, err
}

// Authority returns the DER certificate that the workload must trust, or nil if no
// rule has the agent verify TLS. It is made for this run.
func (n *Network) Authority() []byte { return n.config.Authority }

// Attach must be called once, on a thread in the workload's network namespace.
func (n *Network) Attach() error {
	if err := routeAllToLoopback(); err != nil {
		return err
	}
	// The kernel then forgets a closed socket within a second, which is how the proxy tells it from a half-closed one.
	if err := sys.Set("/proc/sys/net/ipv4/tcp_fin_timeout", "0"); err != nil {
		return err
	}
	sockets, err := openSockets(n.config.Listeners())
	if err != nil {
		return err
	}
	n.served.Go(func() {
		// Without rules the proxy only words denials, and most such runs have none.
		if len(n.uplink.rules) == 0 && !awaitTraffic(sockets, n.closing) {
			closeAll(sockets)
		} else if err := n.runProxy(sockets); err != nil {
			n.log.Deny("use the network", "the agent's proxy has ended: "+err.Error(), "")
		}
	})
	return nil
}

// Close is for when the workload has ended. It passes on what the workload had
// already sent, and returns when the log is complete.
func (n *Network) Close() {
	_, _ = unix.Write(n.closing, []byte{1, 0, 0, 0, 0, 0, 0, 0})
	n.served.Wait()
	_ = unix.Close(n.closing)
}

// awaitTraffic returns false if closing comes first.
func awaitTraffic(sockets []int, closing int) bool {
	fds := []unix.PollFd{{Fd: int32(closing), Events: unix.POLLIN}}
	for _, fd := range sockets {
		fds = append(fds, unix.PollFd{Fd: int32(fd), Events: unix.POLLIN})
	}
	for {
		if ready, err := unix.Poll(fds, -1); err == nil {
			return ready > 1 || fds[0].Revents == 0
		}
	}
}
