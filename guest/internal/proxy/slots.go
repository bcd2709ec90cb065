//go:build linux && amd64

package proxy

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// maxConnections bounds the proxy's memory, which no limit of the workload's does.
	maxConnections = 512
	// minIdle keeps a connection from being closed under a client that is using it.
	minIdle = time.Second
)

// slots counts the workload's connections, and those to upstreams.
type slots struct {
	taken chan struct{}
	full  bool // the last wait for one was in vain

	maxUpstreams int64
	upstreams    atomic.Int64 // open, or waiting for the agent
	keptAlive    sync.Map     // of *http1
}

func newSlots(maxUpstreams int) *slots {
	return &slots{taken: make(chan struct{}, maxConnections), maxUpstreams: int64(maxUpstreams)}
}

// take waits a little if there is no slot, since a closed connection is not noticed at once.
func (s *slots) take() bool {
	if s.full && len(s.taken) == maxConnections {
		return false
	}
	select {
	case s.taken <- struct{}{}:
		s.full = false
	case <-time.After(5 * time.Second):
		s.full = true
	}
	return !s.full
}

func (s *slots) free() { <-s.taken }

// ask counts a connection to an upstream, until release. Until answered, it makes room
// for it if there is none, or a client's pool of idle connections could hold up all others.
func (s *slots) ask() (answered, release func()) {
	waiting, answered := context.WithCancel(context.Background())
	if s.upstreams.Add(1) > s.maxUpstreams {
		go func() {
			for tick := time.Tick(minIdle / 4); waiting.Err() == nil; <-tick {
				s.keptAlive.Range(func(c, _ any) bool { return s.upstreams.Load() > s.maxUpstreams && !c.(*http1).closeIfIdle() })
			}
		}()
	}
	return answered, sync.OnceFunc(func() { s.upstreams.Add(-1) })
}
