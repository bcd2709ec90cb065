//go:build linux && amd64

package guest

import (
	"sync"
	"time"
)

// A clock gives the time at which upstreams' certificates are judged: the latest
// that the host, the owner or a broker has given, plus what has passed since. Any of
// them may lie, so none can put it back. To put it ahead refuses more certificates,
// and accepts only those that would have become valid by waiting.
//
// The guest's own clock is left alone. The workload reads that, and an owner who
// could set it would have an input that no manifest shows.
type clock struct {
	mu    sync.Mutex // guards the rest
	floor time.Time
	// raised is when floor was set, and is read only for its monotonic part.
	raised time.Time
}

// raise makes sure that now is never again earlier than t.
func (c *clock) raise(t time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if t.After(c.earliest()) {
		c.floor, c.raised = t, time.Now()
	}
}

func (c *clock) now() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	if earliest := c.earliest(); earliest.After(time.Now()) {
		return earliest
	}
	return time.Now()
}

func (c *clock) earliest() time.Time {
	if c.raised.IsZero() {
		return time.Time{}
	}
	return c.floor.Add(time.Since(c.raised))
}
