//go:build slow || soak

package test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
)

// A killingGround is a runner and a broker, each a process of its own behind a relay
// that tells how far a run has got.
type killingGround struct {
	runner     *runnerProcess
	tap        *wiretap
	broker     *exec.Cmd
	brokerHome string
	brokerEnv  []string
	// brokerAt is the broker's own address, and brokerRelay the one that clients are given.
	brokerAt, brokerRelay string
	token                 string
	// reached is called before the bytes that begin a phase are passed on.
	reached  atomic.Pointer[func(phase string)]
	attested atomic.Bool
	// stalls makes a victim stop, with its connections open, where it would die.
	stalls bool
}

var runnerFlags = []string{"--grace", "1s", "--cpus", "4"}

func (g *killingGround) keys(args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(binDir, "cloister"), append([]string{"keys"}, args...)...)
	cmd.Env = append([]string{"CLOISTER_HOME=" + g.brokerHome}, g.brokerEnv...)
	return cmd
}

func (g *killingGround) serveBroker(t *testing.T) {
	var log transcript
	broker := g.keys("serve", "--offline", "--listen", g.brokerAt)
	g.broker, broker.Stderr = broker, &log
	check(t, broker.Start())
	t.Cleanup(func() { _, _ = broker.Process.Kill(), broker.Wait() })
	log.await(t, "https://")
}

func newKillingGround(t *testing.T) *killingGround {
	g := &killingGround{runner: startRunner(t, runnerFlags...), brokerHome: t.TempDir(), brokerAt: loopbackSubnet() + "1:" + unusedPort(t)}
	g.reached.Store(new(func(string) {}))
	roots, err := g.runner.command("serve", "roots").Output()
	check(t, err)
	policy := filepath.Join(g.brokerHome, "policy.yaml")
	check(t, errors.Join(
		os.WriteFile(policy, []byte(anyGuestOf(roots, "any")), 0o600),
		g.keys("init").Run(), g.keys("put", "salt", "--random", "32", "--policy", policy).Run()))
	token, err := g.keys("token", "create", "--scope", "release").Output()
	check(t, err)
	g.token = strings.TrimSpace(string(token))
	g.serveBroker(t)

	// The second stream of a VM is the owner's connection. The broker is next spoken to for the release.
	g.tap = newWiretap(t, g.runner, watcher(func(p []byte) {
		if line, _, _ := bytes.Cut(p, []byte("\r\n")); bytes.HasPrefix(line, []byte("PUT /v1/vms/")) {
			dials := bytes.Contains(line, []byte("/streams/")) && !bytes.Contains(line, []byte("/streams/hold"))
			if g.attested.Store(dials); dials {
				(*g.reached.Load())("attest")
			}
		}
	}))
	g.brokerRelay = listenRaw(t, func(near net.Conn) {
		far, err := net.Dial("tcp", g.brokerAt)
		if err != nil {
			return
		}
		defer func() { _ = far.Close() }()
		go func() { _, _ = io.Copy(near, far); _ = near.Close() }()
		_, _ = io.Copy(io.MultiWriter(watcher(func([]byte) {
			if g.attested.Swap(false) {
				(*g.reached.Load())("release")
			}
		}), far), near)
	})
	return g
}

// A watcher sees what is written to it.
type watcher func([]byte)

func (w watcher) Write(p []byte) (int, error) { w(p); return len(p), nil }

func (g *killingGround) vmm() int { return childRunning(g.runner.cmd.Process.Pid, "\x00-accel\x00") }

// run kills victim as the run reaches phase. It returns the run's status and words, and the files that it saved.
func (g *killingGround) run(t *testing.T, victim, phase string) (status int, said string, files []string) {
	flags, size := []string{"--simulate", "-i", "--out", "result", "--broker", g.brokerRelay, "--secret", "salt"}, "1"
	switch phase {
	case "launch":
		flags = append(flags, "--cold")
	case "account":
		size = "24M" // more than all buffers on the way
	}
	cmd := g.runner.run(t, g.tap.address, append(flags, "--", "sh", "-c", "echo ready; read size; cp /run/secrets/salt /out/first; truncate -s $size /out/second")...)
	var out transcript
	cmd.Dir, cmd.Stdout, cmd.Stderr = t.TempDir(), &out, &out
	cmd.Env = append(cmd.Env, "CLOISTER_BROKER_TOKEN="+g.token, "TMPDIR="+cmd.Dir)
	stdin, err := cmd.StdinPipe()
	check(t, err)

	var owner atomic.Int64
	var struck atomic.Bool
	reached := func(now string) {
		if now != phase || struck.Swap(true) {
			return
		}
		pid := map[string]int{"VMM": g.vmm(), "runner": g.runner.cmd.Process.Pid, "broker": g.broker.Process.Pid, "owner": int(owner.Load())}[victim]
		signal, felt := syscall.SIGKILL, func() bool { return procFile(pid, "cmdline") == "" }
		if g.stalls {
			signal, felt = syscall.SIGSTOP, func() bool { return strings.Contains(procFile(pid, "status"), "(stopped)") }
		}
		if pid <= 0 || syscall.Kill(pid, signal) != nil || !eventually(felt) {
			t.Errorf("the %s could not be %v", victim, signal)
		}
	}
	g.attested.Store(false)
	g.reached.Store(&reached)
	check(t, cmd.Start())
	owner.Store(int64(cmd.Process.Pid))
	var ended atomic.Bool
	go func() { _ = cmd.Wait(); ended.Store(true) }()
	step := func(now string, condition func() bool) {
		if !eventually(func() bool { return ended.Load() || condition() }) {
			t.Fatalf("the run hangs before %q: %s", now, &out)
		} else if !ended.Load() {
			reached(now)
		}
	}
	step("launch", func() bool { return g.vmm() != 0 })
	step("execute", func() bool { return strings.Contains(out.String(), "ready\n") })
	_, _ = fmt.Fprintln(stdin, size) // unless the run has ended
	step("account", func() bool { _, err := os.Stat(filepath.Join(cmd.Dir, "result", "first")); return err == nil })
	step("the end", ended.Load)
	if victim != "" && !struck.Load() {
		t.Fatalf("the run never reached %q: %s", phase, &out)
	}
	for _, pattern := range []string{"*", "result/*"} {
		names, _ := filepath.Glob(filepath.Join(cmd.Dir, pattern))
		for _, name := range names {
			if name := filepath.Base(name); name != "result" {
				files = append(files, name)
			}
		}
	}
	return cmd.ProcessState.ExitCode(), out.String(), files
}

func TestAKillAtEveryPhase(t *testing.T) {
	needVM(t)
	t.Parallel()
	g := newKillingGround(t)
	works := func() {
		if status, said, files := g.run(t, "", ""); status != 0 || len(files) != 2 {
			t.Fatalf("an undisturbed run gives %d and %q: %s", status, files, said)
		}
	}
	works()
	released := 1
	for victim, cause := range map[string]string{"VMM": "guest stopped|QEMU.*killed", "runner": "runner (ended|at)", "broker": "broker", "owner": ""} {
		for i, phase := range []string{"launch", "attest", "release", "execute", "account"} {
			status, said, files := g.run(t, victim, phase)
			wantStatus, wantFiles, wantSaid := 125, "", "(?m)^cloister: .*("+cause+")"
			if phase == "account" {
				wantFiles = "first"
			}
			if i > 2 {
				released++
			}
			if victim == "owner" {
				wantStatus, wantSaid = -1, ""
			} else if victim == "broker" && i > 2 {
				wantStatus, wantFiles, wantSaid = 0, "first second", ""
			}
			if status != wantStatus || strings.Join(files, " ") != wantFiles || !regexp.MustCompile(wantSaid).MatchString(said) {
				t.Errorf("the %s, at %s: status %d, files %q: %s", victim, phase, status, files, said)
			}
			switch victim {
			case "runner":
				_ = g.runner.cmd.Wait()
				g.runner.serve(t, runnerFlags...)
			case "broker":
				_ = g.broker.Wait()
				g.serveBroker(t)
			}
			if !eventually(func() bool { return g.vmm() == 0 && len(processesWith(g.runner.root)) == 0 }) {
				t.Fatalf("the %s, at %s: a VM is left", victim, phase)
			}
		}
		works()
		released++
	}

	check(t, g.broker.Process.Kill())
	_ = g.broker.Wait()
	check(t, g.keys("log", "verify").Run())
	log, err := g.keys("log", "--json").Output()
	check(t, err)
	if n := bytes.Count(log, []byte(`"action":"release","outcome":"ok"`)); n != released {
		t.Errorf("%d releases are logged, and %d workloads ran", n, released)
	}
}
