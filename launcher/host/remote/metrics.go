package remote

import (
	"cmp"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/cloister/cloister/launcher/host/internal/capacity"
)

// metrics are a runner's counters. Their labels must come from small sets, and never from a client.
type metrics struct {
	started                        time.Time
	uploaded, toGuests, fromGuests atomic.Int64
	requests, seconds, endings     *prometheus.CounterVec
}

func newMetrics() *metrics {
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return prometheus.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	return &metrics{
		started:  time.Now(),
		requests: counter("requests_total", "Requests, by operation and outcome.", "operation", "outcome"),
		seconds:  counter("request_seconds_total", "Time taken to answer, by operation.", "operation"),
		endings:  counter("vms_ended_total", "VMs that have ended, by reason.", "reason"),
	}
}

func (m *metrics) observe(operation, outcome string, took time.Duration) {
	m.requests.WithLabelValues(operation, outcome).Inc()
	m.seconds.WithLabelValues(operation).Add(took.Seconds())
}

func (m *metrics) ended(reason string) { m.endings.WithLabelValues(reason).Inc() }

// serveMetrics makes a registry for each request, since tenants come and go.
func (s *Server) serveMetrics(w http.ResponseWriter, r *http.Request) {
	m, registry := s.metrics, prometheus.NewRegistry()
	runner := prometheus.WrapRegistererWithPrefix("cloister_runner_", registry)
	runner.MustRegister(m.requests, m.seconds, m.endings)
	all := sample{runner}
	all.gauge("start_time_seconds", "When the server started.", m.started.Unix())
	all.gauge("capacity_cpus", "CPUs that all guests may have.", int64(s.options.CPUs))
	all.gauge("capacity_memory_bytes", "Memory that all guests may have.", s.options.Memory)
	all.counter("uploaded_bytes_total", "Bytes of boot files and images received.", float64(m.uploaded.Load()))
	for to, count := range map[string]*atomic.Int64{"guest": &m.toGuests, "owner": &m.fromGuests} {
		all.with("to", to).counter("relayed_bytes_total", "Ciphertext relayed, by where it went.", float64(count.Load()))
	}
	s.sampleKeys(all)
	s.sampleTenants(all)
	promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(w, r)
}

func (s *Server) sampleKeys(all sample) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, name := range s.options.Platforms {
		if total, _ := s.machine.keys(name); total != capacity.Unlimited {
			platform := all.with("platform", string(name))
			platform.gauge("capacity_keys", "Encrypted guests that the processor has keys for.", total)
			platform.gauge("free_keys", "Those of its keys that no guest has.", max(0, s.freeKeys(name)))
		}
	}
}

func (s *Server) sampleTenants(all sample) {
	register, err := s.roster.current()
	if err != nil {
		return // and /healthz says why
	}
	stored := s.store.usage()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, t := range register.Tenants {
		a, total, tenant := cmp.Or(s.accounts[t.ID], new(account)), s.ledger.of(t.ID), all.with("tenant", t.Name)
		used, pooled := a.used(), a.spares()
		tenant.gauge("vms", "VMs, by tenant.", used.vms)
		tenant.gauge("cpus", "Guests' CPUs, by tenant.", used.cpus)
		tenant.gauge("memory_bytes", "Guests' memory, by tenant.", used.memory)
		tenant.gauge("scratch_bytes", "Guests' scratch disks, by tenant.", used.scratch)
		tenant.gauge("streams", "Streams, by tenant.", int64(len(a.streams)))
		tenant.gauge("storage_bytes", "Uploaded files, by tenant.", stored[t.ID])
		tenant.gauge("pooled_vms", "VMs that are started ahead, by tenant.", pooled.vms)
		tenant.gauge("pooled_memory_bytes", "Their memory, by tenant.", pooled.memory)
		tenant.counter("used_vms_total", "VMs ever started, by tenant.", float64(total.VMs))
		tenant.counter("used_cpu_seconds_total", "Time for which processors worked on VMs, by tenant.", float64(total.CPUMillis)/1000)
		tenant.counter("used_wall_seconds_total", "Time for which VMs existed, by tenant.", float64(total.WallMillis)/1000)
		tenant.gauge("used_peak_memory_bytes", "The most memory that one VM has used, by tenant.", total.PeakMemory)
		tenant.counter("used_in_bytes_total", "Bytes sent to guests, by tenant.", float64(total.BytesIn))
		tenant.counter("used_out_bytes_total", "Bytes sent by guests, by tenant.", float64(total.BytesOut))
	}
}

// A sample registers values that are known already.
type sample struct{ to prometheus.Registerer }

func (s sample) with(label, value string) sample {
	return sample{prometheus.WrapRegistererWith(prometheus.Labels{label: value}, s.to)}
}

func (s sample) gauge(name, help string, value int64) {
	promauto.With(s.to).NewGauge(prometheus.GaugeOpts{Name: name, Help: help}).Set(float64(value))
}

func (s sample) counter(name, help string, value float64) {
	promauto.With(s.to).NewCounter(prometheus.CounterOpts{Name: name, Help: help}).Add(value)
}
