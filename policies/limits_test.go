package policies

import (
	"testing"

	"github.com/cloister/cloister/attest/manifest"
)

// An owner could use either limit to stop a job half way.
func TestOptionalLimitsNeedLeave(t *testing.T) {
	const timeout = "    timeout: {min: 10m}\n"
	silent := mustParse(t, fixture(t))
	bounded := mustParse(t, fixture(t, timeout, timeout+"    cpu_time: {min: 1m}\n    max_output: {max: 1M}\n"))
	with := func(cpuTime, output int64) func(*Job, *manifest.Manifest) {
		return func(_ *Job, m *manifest.Manifest) { m.Limits.CPUTimeMS, m.Limits.Output = cpuTime, output }
	}
	wantVerdict(t, judgeJob(t, silent, with(5, 0)), "manifest_limits", "cpu_time is 5ms, and the policy has unset")
	wantVerdict(t, judgeJob(t, silent, with(0, 1024)), "manifest_limits", "max_output is 1K, and the policy has unset")
	wantVerdict(t, judgeJob(t, bounded, with(60_000, 1<<20)), "", "")
	wantVerdict(t, judgeJob(t, bounded, with(59_999, 1<<20)), "manifest_limits", "at least 1m0s")
	wantVerdict(t, judgeJob(t, bounded, with(0, 0)), "manifest_limits", "max_output is unset, and the policy has at most 1M")
}
