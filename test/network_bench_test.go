package test

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// BenchmarkDownload takes turns, in one guest, between each kind of rule and the
// floor: the owner's own channel to the workload's stdin. "own-tls" is the
// workload's TLS over a tcp rule, and "https" is verified by the agent.
func BenchmarkDownload(b *testing.B) {
	needVM(b)
	const size, rounds = 16 << 20, 5
	u, seconds := startUpstreams(b), map[string]samples{}
	var client samples
	for b.Loop() {
		cmd := runCommand(b, slices.Concat(
			u.flags(map[string]string{"open.test:443 cdn.test:443": u.https, "plain.test:80 plain.test:8080": u.plain}),
			allowFlags("open.test", "tcp://cdn.test:443", "http://plain.test", "tcp://plain.test:8080"),
			[]string{"-i", "--in", u.root + ":root.pem", "--in", "testdata/network/download.py", "python3", "download.py", strconv.Itoa(size), strconv.Itoa(rounds)})...)
		cmd.Stdin = endless{}
		out, err := cmd.Output()
		check(b, err)
		for line := range strings.Lines(string(out)) {
			var way string
			var took, own float64
			_, err := fmt.Sscan(line, &way, &took, &own)
			check(b, err)
			seconds[way] = append(seconds[way], took)
			if way == "https" {
				client = append(client, own)
			}
		}
	}
	b.ReportMetric(0, "ns/op")
	// No proxy could pass this: the workload's own share of an https download, and nothing else.
	b.ReportMetric(seconds["channel"].over(client).quantile(0.5), "client-alone/channel")
	for way, s := range seconds {
		b.ReportMetric(size/1e6/slices.Clone(s).quantile(0.5), way+"-MB/s")
		if way != "channel" {
			b.ReportMetric(seconds["channel"].over(s).quantile(0.5), way+"/channel")
		}
	}
}
