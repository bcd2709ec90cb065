// Package launchertest runs your jobs, under your policies, from your Go tests.
//
// A job runs in a real VM with simulated evidence, so it needs QEMU and no hardware.
// That hides nothing from this machine: give it test data. The guest agent is built by
// the Go on the PATH, and the guest bundle on first use. Both are kept where
// "cloister run" keeps them. Under -short a test that would boot a VM is skipped.
//
// A job that is meant for hardware needs no change. Its policy makes every check that
// needs no evidence, as in "cloister policy test", and the job then runs on the simulated
// counterpart of its platform. The policy's checks of the machine are not made.
package launchertest

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/policies"
)

// A Result is that of a run, with what the workload wrote.
type Result struct {
	*launcher.Result
	Stdout, Stderr string
	// OutDir has /out. It is the job's own, or else one that goes with the test.
	OutDir string

	t testing.TB
}

// Run runs job, and ends the test if it is refused or Cloister fails. A workload
// that fails does not: see ExitStatus.
func Run(t testing.TB, job launcher.Job) *Result {
	t.Helper()
	r, err := run(t, job)
	if err != nil {
		t.Fatal(explain(err))
	}
	return r
}

// Refused ends the test unless job is refused by the named check, such as "manifest_env"
// or "measurement". To name it keeps the test from passing for another reason.
func Refused(t testing.TB, job launcher.Job, check string) *launcher.RefusedError {
	t.Helper()
	_, err := run(t, job)
	refused, ok := errors.AsType[*launcher.RefusedError](err)
	if err == nil {
		t.Fatalf("the job should fail the check %s, but it ran", check)
	} else if !ok || !slices.ContainsFunc(refused.Checks, func(c attest.Check) bool { return c.Name == check }) {
		t.Fatalf("the job should fail the check %s, but: %s", check, explain(err))
	}
	return refused
}

// Policy reads the policy in a file, and ends the test if it has a fault.
func Policy(t testing.TB, path string) *policies.Policy {
	t.Helper()
	policy, err := policies.Load(path)
	if err != nil {
		t.Fatal(err)
	}
	return policy
}

// File returns the content of /out/name, and ends the test if there is none.
func (r *Result) File(name string) string {
	r.t.Helper()
	data, err := os.ReadFile(filepath.Join(r.OutDir, filepath.FromSlash(name)))
	if err != nil {
		r.t.Fatalf("/out/%s: %v\nthe run ended as %s with status %d, and its stderr was %q", name, err, r.Outcome, r.ExitStatus, r.Stderr)
	}
	return string(data)
}

func run(t testing.TB, job launcher.Job) (*Result, error) {
	t.Helper()
	if testing.Short() {
		t.Skip("boots a VM")
	}
	client := &launcher.Client{Warn: func(message string) { t.Logf("cloister: %q", message) }}
	if forHardware(job.Policy) {
		if err := preview(t, client, job); err != nil {
			return nil, err
		}
	}
	if job.Platform = simulated(job); forHardware(job.Policy) {
		job.Policy = nil // which pins the local bundle
	}
	if job.OutDir == "" {
		job.OutDir = t.TempDir()
	}
	var stdout, stderr strings.Builder
	job.Stdout, job.Stderr = tee(&stdout, job.Stdout), tee(&stderr, job.Stderr)
	result, err := client.Run(t.Context(), job)
	return &Result{Result: result, Stdout: stdout.String(), Stderr: stderr.String(), OutDir: job.OutDir, t: t}, err
}

func forHardware(policy *policies.Policy) bool {
	return policy != nil && !slices.ContainsFunc(policy.Platforms(), func(p attest.Platform) bool { return !p.Confidential() })
}

// preview refuses as a run on hardware would, as far as that is known without one.
func preview(t testing.TB, client *launcher.Client, job launcher.Job) error {
	v, err := client.Preview(t.Context(), job, launcher.PreviewOptions{})
	if err != nil || !v.Refused() {
		return err
	}
	failed := slices.DeleteFunc(v.Checks, func(c attest.Check) bool { return c.OK })
	return &launcher.RefusedError{Checks: failed, NothingSent: true, Err: errors.New("the policy would refuse this job")}
}

// simulated never returns a platform that needs hardware.
func simulated(job launcher.Job) attest.Platform {
	platform := job.Platform
	if platform == "" && job.Policy != nil {
		for _, allowed := range job.Policy.Platforms() {
			if platform == "" || platform.Confidential() && !allowed.Confidential() {
				platform = allowed
			}
		}
	}
	return cmp.Or(platform.Simulation(), attest.DefaultSimulation)
}

func tee(ours, theirs io.Writer) io.Writer {
	if theirs == nil {
		return ours
	}
	return io.MultiWriter(ours, theirs)
}

func explain(err error) string {
	text := err.Error()
	if refused, ok := errors.AsType[*launcher.RefusedError](err); ok {
		for _, c := range refused.Checks {
			text += fmt.Sprintf("\nfailed check %s: expected %q, actual %q", c.Name, c.Expected, c.Actual)
		}
	}
	return text
}
