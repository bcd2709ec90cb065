package keys

import (
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// metrics counts and times a server's requests, and serves the figures to Prometheus.
type metrics struct {
	http.Handler
	requests *prometheus.CounterVec
	seconds  *prometheus.HistogramVec
}

func newMetrics() *metrics {
	registry := prometheus.NewRegistry()
	add := promauto.With(prometheus.WrapRegistererWithPrefix("cloister_broker_", registry))
	add.NewGauge(prometheus.GaugeOpts{Name: "start_time_seconds", Help: "When the server started."}).SetToCurrentTime()
	return &metrics{
		Handler:  promhttp.HandlerFor(registry, promhttp.HandlerOpts{}),
		requests: add.NewCounterVec(prometheus.CounterOpts{Name: "requests_total", Help: "Requests, by operation and outcome."}, []string{"operation", "outcome"}),
		seconds: add.NewHistogramVec(prometheus.HistogramOpts{
			Name: "request_duration_seconds", Help: "Time taken to answer, by operation.", Buckets: []float64{0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10},
		}, []string{"operation"}),
	}
}

// observe counts one request. Both labels must come from a small set, and never from a client.
func (m *metrics) observe(operation, outcome string, took time.Duration) {
	m.requests.WithLabelValues(operation, outcome).Inc()
	m.seconds.WithLabelValues(operation).Observe(took.Seconds())
}
