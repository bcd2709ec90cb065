package remote

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cloister/cloister/launcher/host/internal/capacity"
)

// metrics are kept by their labels, which are plain words from small sets.
type metrics struct {
	started                        time.Time
	uploaded, toGuests, fromGuests atomic.Int64

	mu                         sync.Mutex
	requests, seconds, endings series
}

type series map[string]float64

func newMetrics() *metrics {
	return &metrics{started: time.Now(), requests: series{}, seconds: series{}, endings: series{}}
}

func label(name, value string) string { return fmt.Sprintf("{%s=%q}", name, value) }

func (m *metrics) observe(operation, outcome string, took time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.requests[fmt.Sprintf("{operation=%q,outcome=%q}", operation, outcome)]++
	m.seconds[label("operation", operation)] += took.Seconds()
}

func (m *metrics) ended(reason string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.endings[label("reason", reason)]++
}

// serveMetrics writes Prometheus's text format.
func (s *Server) serveMetrics(w http.ResponseWriter, _ *http.Request) {
	var b bytes.Buffer
	family := func(name, kind, help string, values series) {
		fmt.Fprintf(&b, "# HELP cloister_runner_%s %s\n# TYPE cloister_runner_%[1]s %[3]s\n", name, help, kind)
		for _, labels := range slices.Sorted(maps.Keys(values)) {
			fmt.Fprintf(&b, "cloister_runner_%s%s %s\n", name, labels, strconv.FormatFloat(values[labels], 'f', -1, 64))
		}
	}
	m := s.metrics
	family("start_time_seconds", "gauge", "When the server started.", series{"": float64(m.started.Unix())})
	family("capacity_cpus", "gauge", "CPUs that all guests may have.", series{"": float64(s.options.CPUs)})
	family("capacity_memory_bytes", "gauge", "Memory that all guests may have.", series{"": float64(s.options.Memory)})
	keys, freeKeys := series{}, series{}
	s.mu.Lock()
	for _, platform := range s.options.Platforms {
		if total, _ := s.machine.keys(platform); total != capacity.Unlimited {
			l := label("platform", string(platform))
			keys[l], freeKeys[l] = float64(total), float64(max(0, s.freeKeys(platform)))
		}
	}
	s.mu.Unlock()
	family("capacity_keys", "gauge", "Encrypted guests that the processor has keys for.", keys)
	family("free_keys", "gauge", "Those of its keys that no guest has.", freeKeys)
	family("uploaded_bytes_total", "counter", "Bytes of boot files and images received.", series{"": float64(m.uploaded.Load())})
	family("relayed_bytes_total", "counter", "Ciphertext relayed, by where it went.",
		series{label("to", "guest"): float64(m.toGuests.Load()), label("to", "owner"): float64(m.fromGuests.Load())})
	m.mu.Lock()
	family("requests_total", "counter", "Requests, by operation and outcome.", m.requests)
	family("request_seconds_total", "counter", "Time taken to answer, by operation.", m.seconds)
	family("vms_ended_total", "counter", "VMs that have ended, by reason.", m.endings)
	m.mu.Unlock()

	vms, cpus, memory, scratch, streams, storage := series{}, series{}, series{}, series{}, series{}, series{}
	started, cpu, wall, peak, in, out := series{}, series{}, series{}, series{}, series{}, series{}
	pooled, pooledMemory := series{}, series{}
	if register, err := s.roster.current(); err == nil {
		stored := s.store.usage()
		s.mu.Lock()
		for _, t := range register.Tenants {
			a := cmp.Or(s.accounts[t.ID], new(account))
			l, used := label("tenant", t.Name), a.used()
			vms[l], cpus[l], memory[l], scratch[l] = float64(used.vms), float64(used.cpus), float64(used.memory), float64(used.scratch)
			streams[l], storage[l] = float64(len(a.streams)), float64(stored[t.ID])
			pooled[l], pooledMemory[l] = float64(a.spares().vms), float64(a.spares().memory)
			u := s.ledger.of(t.ID)
			started[l], cpu[l], wall[l] = float64(u.VMs), float64(u.CPUMillis)/1000, float64(u.WallMillis)/1000
			peak[l], in[l], out[l] = float64(u.PeakMemory), float64(u.BytesIn), float64(u.BytesOut)
		}
		s.mu.Unlock()
	}
	family("vms", "gauge", "VMs, by tenant.", vms)
	family("cpus", "gauge", "Guests' CPUs, by tenant.", cpus)
	family("memory_bytes", "gauge", "Guests' memory, by tenant.", memory)
	family("scratch_bytes", "gauge", "Guests' scratch disks, by tenant.", scratch)
	family("streams", "gauge", "Streams, by tenant.", streams)
	family("storage_bytes", "gauge", "Uploaded files, by tenant.", storage)
	family("pooled_vms", "gauge", "VMs that are started ahead, by tenant.", pooled)
	family("pooled_memory_bytes", "gauge", "Their memory, by tenant.", pooledMemory)
	family("used_vms_total", "counter", "VMs ever started, by tenant.", started)
	family("used_cpu_seconds_total", "counter", "Time for which processors worked on VMs, by tenant.", cpu)
	family("used_wall_seconds_total", "counter", "Time for which VMs existed, by tenant.", wall)
	family("used_peak_memory_bytes", "gauge", "The most memory that one VM has used, by tenant.", peak)
	family("used_in_bytes_total", "counter", "Bytes sent to guests, by tenant.", in)
	family("used_out_bytes_total", "counter", "Bytes sent by guests, by tenant.", out)
	w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
	_, _ = w.Write(b.Bytes())
}
