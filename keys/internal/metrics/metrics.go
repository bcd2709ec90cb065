// Package metrics counts and times requests, and serves that in Prometheus's text format.
package metrics

import (
	"bytes"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"
)

// bounds are the histogram's, in seconds.
var bounds = [...]float64{0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10}

// Requests is safe for concurrent use.
type Requests struct {
	prefix  string
	started time.Time

	mu         sync.Mutex
	operations map[string]*series
}

type series struct {
	outcomes map[string]uint64
	within   [len(bounds)]uint64
	count    uint64
	seconds  float64
}

// New returns metrics whose names start with prefix.
func New(prefix string) *Requests {
	return &Requests{prefix: prefix, started: time.Now(), operations: make(map[string]*series)}
}

// Observe counts one request. Both labels must be plain words from a small set.
func (r *Requests) Observe(operation, outcome string, took time.Duration) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.operations[operation]
	if s == nil {
		s = &series{outcomes: make(map[string]uint64)}
		r.operations[operation] = s
	}
	s.outcomes[outcome]++
	s.count++
	s.seconds += took.Seconds()
	for i, bound := range bounds {
		if took.Seconds() <= bound {
			s.within[i]++
		}
	}
}

func (r *Requests) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
	_, _ = w.Write(r.text())
}

func (r *Requests) text() []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	var b bytes.Buffer
	family := func(suffix, kind, help string) string {
		name := r.prefix + suffix
		fmt.Fprintf(&b, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, kind)
		return name
	}
	name := family("_start_time_seconds", "gauge", "When the server started.")
	fmt.Fprintf(&b, "%s %d\n", name, r.started.Unix())

	operations := slices.Sorted(maps.Keys(r.operations))
	name = family("_requests_total", "counter", "Requests, by operation and outcome.")
	for _, op := range operations {
		outcomes := r.operations[op].outcomes
		for _, outcome := range slices.Sorted(maps.Keys(outcomes)) {
			fmt.Fprintf(&b, "%s{operation=%q,outcome=%q} %d\n", name, op, outcome, outcomes[outcome])
		}
	}
	name = family("_request_duration_seconds", "histogram", "Time taken to answer, by operation.")
	for _, op := range operations {
		s := r.operations[op]
		for i, bound := range bounds {
			fmt.Fprintf(&b, "%s_bucket{operation=%q,le=\"%g\"} %d\n", name, op, bound, s.within[i])
		}
		fmt.Fprintf(&b, "%s_bucket{operation=%q,le=\"+Inf\"} %d\n", name, op, s.count)
		fmt.Fprintf(&b, "%s_sum{operation=%q} %g\n%s_count{operation=%q} %d\n", name, op, s.seconds, name, op, s.count)
	}
	return b.Bytes()
}
