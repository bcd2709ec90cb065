package test

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/launcher"
)

// millisEach returns the mean time of n calls.
func millisEach(n int, f func()) float64 {
	start := time.Now()
	for range n {
		f()
	}
	return time.Since(start).Seconds() * 1000 / float64(n)
}

func execTrue(b *testing.B, sandbox *launcher.Sandbox) {
	if result, err := sandbox.Exec(b.Context(), launcher.Command{Args: []string{"/bin/true"}}); err != nil || result.ExitStatus != 0 {
		b.Fatalf("true: %+v, %v", result, err)
	}
}

// BenchmarkExec times a command in a live sandbox. Its floor is a shell's fork and
// exec of the same program in that guest, plus a request that the agent turns
// down unread, which is one round trip.
func BenchmarkExec(b *testing.B) {
	const n = 50
	sandbox := startSandbox(b, launcher.Job{})
	execTrue(b, sandbox)
	var exec, fork, trip, floor samples
	for b.Loop() {
		empty := millisEach(1, func() { shell(b, sandbox, ":") })
		loop := millisEach(1, func() { shell(b, sandbox, fmt.Sprintf("i=0; while [ $i -lt %d ]; do /bin/true; i=$((i+1)); done", n)) })
		f, t := (loop-empty)/n, millisEach(n, func() { _, _ = sandbox.Dial(b.Context(), 0) })
		fork, trip, floor = append(fork, f), append(trip, t), append(floor, f+t)
		exec = append(exec, millisEach(n, func() { execTrue(b, sandbox) }))
	}
	reportMedians(b, map[string]samples{"exec-ms": exec, "fork-ms": fork, "trip-ms": trip, "exec/floor": exec.over(floor)})
}

// BenchmarkManySandboxes gives what each sandbox costs when 5 are live, and when 50 are.
func BenchmarkManySandboxes(b *testing.B) {
	job := launcher.Job{Limits: launcher.Limits{Memory: 256 << 20}}
	startSandbox(b, job).Close() // which makes the snapshot
	figures := map[string]samples{}
	for b.Loop() {
		var live []*launcher.Sandbox
		for _, n := range []int{5, 50} {
			var start, exec samples
			for len(live) < n {
				start.time(func() { live = append(live, startSandbox(b, job)) })
				execTrue(b, live[len(live)-1])
			}
			for _, sandbox := range live[n-5:] {
				exec = append(exec, millisEach(20, func() { execTrue(b, sandbox) }))
			}
			for name, value := range map[string]float64{"start-ms": start[len(start)-5:].quantile(0.5), "exec-ms": exec.quantile(0.5), "MiB": childMemory(b) / float64(n)} {
				name += "-of-" + strconv.Itoa(n)
				figures[name] = append(figures[name], value)
			}
		}
		for _, sandbox := range live {
			sandbox.Close()
		}
	}
	for _, name := range []string{"start-ms", "exec-ms", "MiB"} {
		figures[name+"-50/5"] = figures[name+"-of-50"].over(figures[name+"-of-5"])
	}
	reportMedians(b, figures)
}

// childMemory sums the private memory of this process's children, in MiB.
func childMemory(b *testing.B) (total float64) {
	processes, err := filepath.Glob("/proc/[0-9]*/status")
	check(b, err)
	for _, name := range processes {
		status, _ := os.ReadFile(name) // unless it has ended
		if _, rest, ok := strings.Cut(string(status), "RssAnon:"); ok && strings.Contains(string(status), fmt.Sprintf("PPid:\t%d\n", os.Getpid())) {
			var kib float64
			_, err := fmt.Sscan(rest, &kib)
			check(b, err)
			total += kib / 1024
		}
	}
	return total
}
