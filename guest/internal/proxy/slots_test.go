//go:build linux && amd64

package proxy

import (
	"crypto/tls"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cloister/cloister/attest/manifest"
)

// The server never reads, answers or closes. A half-closed connection beside them is the control.
func TestClosedConnectionsFreeTheirSlots(t *testing.T) {
	t.Parallel()
	const head = "GET / HTTP/1.1\r\nHost: a.test\r\n"
	for _, text := range withoutCredential {
		t.Run(text, func(t *testing.T) {
			t.Parallel()
			p, rule := newRoute(t, text), must(manifest.ParseEgress(text))
			patient, slow := p.pair(t, rule, false, nil, nil)
			must(io.WriteString(patient, head+"\r\n"))
			_ = patient.tcp.CloseWrite()
			for _, sent := range []string{"", head, head + "\r\n", head + "Upgrade: websocket\r\n\r\nearly", head + "\r\nrefused\r\n", preface + "early"} {
				client, _ := p.pair(t, rule, false, nil, nil)
				must(io.WriteString(client, sent))
				_ = client.Close()
			}
			if !rule.HostVisible {
				conn := p.connect(rule.Host, rule.Port)
				_ = conn.SetReadDeadline(time.Now())
				_ = tls.Client(conn, &tls.Config{ServerName: rule.Host}).Handshake() // it gets no answer
				defer func(server net.Conn) { _ = server.Close() }(must(p.server.Accept()))
				_ = conn.Close()
			}
			eventually(t, "only one was left", func() bool { return len(p.slots.taken) == 1 && p.slots.upstreams.Load() == 1 })
			must(io.WriteString(slow, ok[1:]))
			if got, err := io.ReadAll(io.LimitReader(patient, int64(len(ok)-1))); string(got) != ok[1:] {
				t.Errorf("after a half-close: %q, %v", got, err)
			}
		})
	}
}

func TestIdleConnectionsMakeRoom(t *testing.T) {
	t.Parallel()
	const together = 32
	var arrived sync.WaitGroup
	arrived.Add(together)
	client, _ := start(t, false, func(_ http.ResponseWriter, r *http.Request) {
		if r.Host == "example.com" {
			arrived.Done()
			arrived.Wait()
		}
	})
	client.Transport.(*http.Transport).MaxIdleConnsPerHost = together
	var all sync.WaitGroup
	for range together {
		all.Go(func() { _ = must(client.Get("https://example.com")).Body.Close() }) //nolint:bodyclose // it is closed, which must hides from the linter
	}
	all.Wait()
	if seen := everything(t, client, "https://www.example.com"); !strings.Contains(seen, "200 OK") {
		t.Error(seen)
	}
}
