//go:build linux && amd64

package proxy

import (
	"io"
	"net/http"
	"strconv"
	"syscall"
	"testing"
)

// BenchmarkResponse reports processor time, of the client and the server too, since that
// owes less to the machine's load.
func BenchmarkResponse(b *testing.B) {
	used := func() int64 {
		var u syscall.Rusage
		_ = syscall.Getrusage(syscall.RUSAGE_SELF, &u)
		return u.Utime.Nano() + u.Stime.Nano()
	}
	for _, version := range []string{"1", "2"} {
		for _, size := range []int{100, 16 << 20} {
			for _, host := range []string{"www.example.com", "example.com"} {
				b.Run("HTTP"+version+"/"+strconv.Itoa(size)+"/"+host, func(b *testing.B) {
					body := make([]byte, size)
					client, _ := start(b, version == "2", func(w http.ResponseWriter, _ *http.Request) {
						w.Header().Set("Content-Length", strconv.Itoa(size))
						_, _ = w.Write(body)
					})
					before := used()
					for b.Loop() {
						response := must(client.Get("https://" + host)) //nolint:bodyclose // it is closed, which must hides from the linter
						must(io.CopyN(io.Discard, response.Body, int64(size)))
						_ = response.Body.Close()
					}
					b.ReportMetric(float64(used()-before)/1e3/float64(b.N), "cpu-µs/op")
				})
			}
		}
	}
}
