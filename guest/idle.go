//go:build linux && amd64

package guest

import (
	"io"
	"time"

	"github.com/cloister/cloister/guest/internal/confine"
	"github.com/cloister/cloister/guest/wire"
)

// glance is how long the agent watches the whole guest before it calls it idle.
const glance = 200 * time.Millisecond

// tellIdleness answers the host's one question, for as long as it asks. The host
// can stop a guest whatever the answer, and can see for itself how busy that is.
func (b *sandbox) tellIdleness() {
	host, err := b.first.dialHost()
	if err != nil {
		return
	}
	defer func() { _ = host.Close() }()
	since, used := time.Now(), time.Duration(0)
	for message := []byte{wire.ServiceIdle}; ; {
		if _, err := host.Write(message); err != nil {
			return
		}
		if _, err := io.ReadFull(host, message); err != nil {
			return
		}
		// The average would miss work that has only just begun, and the agent's own.
		began := time.Now()
		_, before := confine.CPUTimes()
		time.Sleep(glance)
		workload, after := confine.CPUTimes()
		// A server that only polls takes less than a fiftieth of a CPU.
		if message[0] = 0; workload-used < time.Since(since)/50 && after-before < time.Since(began)/4 && !b.serving() {
			message[0] = 1
		}
		since, used = time.Now(), workload
	}
}

// serving reports whether anyone waits for the sandbox.
func (b *sandbox) serving() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.requests) > 0 || b.finished.Load() || b.first.greeting.Load() > 0
}

// tell gives the host a service's name and no more.
func (a *agent) tell(service byte) {
	if host, err := a.dialHost(); err == nil {
		_, _ = host.Write([]byte{service})
		_ = host.Close()
	}
}

// tellFinished leaves out an expiry, which the owner knows of by its clock.
func (s *session) tellFinished(exit wire.Exit) {
	if exit.Outcome != wire.Expired {
		go s.tell(wire.ServiceFinished)
	}
}
