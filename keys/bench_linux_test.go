package keys

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys/internal/servertest"
	"github.com/cloister/cloister/policies"
)

const benchClients = 64

// crowd shares out the numbers from first to last, and times the lot.
func crowd(first, last int, do func(client, i int)) time.Duration {
	var next atomic.Int64
	var clients sync.WaitGroup
	start := time.Now()
	for client := range benchClients {
		clients.Go(func() {
			for i := first + int(next.Add(1)) - 1; i < last; i = first + int(next.Add(1)) - 1 {
				do(client, i)
			}
		})
	}
	clients.Wait()
	return time.Since(start)
}

// BenchmarkReleases times challenges and releases over TLS, each with its durable log
// entry, beside the verification of the same evidence alone, and beside that with the
// encrypting and signing that a release cannot do without. The clients share the
// machine, so their work counts against the broker. The guests' does not.
func BenchmarkReleases(b *testing.B) {
	for name, start := range map[string]func(testing.TB) func(testing.TB) string{
		"bolt": func(testing.TB) func(testing.TB) string { return bolt }, "postgres": servertest.Postgres,
	} {
		b.Run(name, func(b *testing.B) {
			ctx, s := b.Context(), serve(b, newHome(b, start(b)(b)), Options{Rate: 1e6})
			putSecret(b, s.operator, "salt", "thirty-two bytes of secret value", anyJob())
			g, verifier := newGuest(s.Key(), "salt"), must(policies.Parse("", anyJob())).Verifier(nil)
			var clients []*Client
			for i := range benchClients {
				clients = append(clients, s.client(b, "", ScopeRelease))
				must(Disclose(ctx, clients[i], g.job))
			}
			requests, evidence := make([]Request, b.N), make([]*attest.Evidence, b.N)
			var floor, sealing, whole time.Duration
			// By turns, so that both meet the same load from elsewhere.
			for first := 0; first < b.N; first += 1000 {
				last := min(first+1000, b.N)
				whole += crowd(first, last, func(c, i int) { requests[i].Nonce = must(clients[c].Challenge(ctx)).Nonce })
				crowd(first, last, func(_, i int) {
					requests[i] = g.answer(wire.Challenge{Broker: s.Key(), Nonce: requests[i].Nonce})
					evidence[i] = must(attest.Parse(requests[i].Evidence))
				})
				floor += crowd(first, last, func(_, i int) { must(verifier.Verify(ctx, evidence[i])) })
				sealing += crowd(first, last, func(_, i int) {
					must(wire.SealRelease(s.core.key, s.Key(), requests[i].Nonce, requests[i].Guest, nil))
					must(wire.SignRecord(s.core.key, wire.Record{}))
				})
				whole += crowd(first, last, func(c, i int) { must(clients[c].Release(ctx, requests[i])) })
				clear(requests[first:last])
				clear(evidence[first:last])
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(b.N)/whole.Seconds(), "releases/s")
			b.ReportMetric(float64(b.N)/floor.Seconds(), "verifications/s")
			b.ReportMetric(floor.Seconds()/whole.Seconds(), "of-verification")
			b.ReportMetric((floor+sealing).Seconds()/whole.Seconds(), "of-cryptography")
		})
	}
}
