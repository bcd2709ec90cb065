package remote

import (
	"cmp"
	"slices"
	"time"
)

const (
	// drainReminder is how often a drain repeats what it waits for.
	drainReminder = 30 * time.Second
	// maxAwaited bounds the VMs in one line of the log.
	maxAwaited = 50
)

// An awaited VM is one that a server waits for before it stops.
type awaited struct {
	Tenant string `json:"tenant"`
	VM     string `json:"vm"`
	Why    string `json:"why"`
	// Until is when a kept VM's time runs out.
	Until time.Time `json:"until,omitzero"`
}

// awaited needs the lock. It also counts the VMs that will outlive the server.
func (s *Server) awaited() (all []awaited, outliving int) {
	all = []awaited{} // and not null in the log
	for _, a := range s.accounts {
		connected := make(map[string]bool)
		for id := range a.streams {
			connected[id.vm] = connected[id.vm] || id.stream != holdStream
		}
		for id, v := range a.vms {
			one := awaited{Tenant: a.name, VM: id, Why: "it is not kept, and its client has not finished"}
			switch {
			case v.spare:
				continue
			case v.ctx.Err() != nil:
				one.Why = "it is being destroyed"
			case s.outlives(v):
				if outliving++; !connected[id] {
					continue
				}
				one.Why = "it will outlive the runner, but a client is connected to it"
			case v.kept:
				one.Why, one.Until = "it is kept and cannot outlive this runner: its owner must collect or remove it", v.expires.UTC().Truncate(time.Second)
			}
			all = append(all, one)
		}
	}
	slices.SortFunc(all, func(a, b awaited) int { return cmp.Or(cmp.Compare(a.Tenant, b.Tenant), cmp.Compare(a.VM, b.VM)) })
	return all, outliving
}

// A drain is the time between the signal to stop and the stop.
type drain struct {
	deadline time.Time
	// said is what the log has last told, at saidAt.
	said   []awaited
	saidAt time.Time
}

// tellCutShort logs what the end of a drain's time has not let finish.
func (s *Server) tellCutShort() {
	s.mu.Lock()
	all, _ := s.awaited()
	s.mu.Unlock()
	for _, one := range all {
		s.log.Warn("drain cut short", "tenant", one.Tenant, "vm", one.VM, "why", one.Why)
	}
}

// tell logs what d waits for, whenever that changes.
func (s *Server) tell(d *drain) {
	s.mu.Lock()
	all, outliving := s.awaited()
	s.mu.Unlock()
	if slices.Equal(all, d.said) && time.Since(d.saidAt) < drainReminder {
		return
	}
	d.said, d.saidAt = all, time.Now()
	s.log.Info("draining", "vms", len(all), "outliving", outliving, "deadline", d.deadline.UTC().Truncate(time.Second), "waiting_for", all[:min(len(all), maxAwaited)])
}
