//go:build slow

package test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host"
)

// beyondPatience is longer than a guest may be silent.
const beyondPatience = 75 * time.Second

// A stallingHost drops all that its one guest says, once it has stalled.
type stallingHost struct {
	host.Local
	stalled atomic.Bool
}

func (h *stallingHost) Launch(ctx context.Context, spec host.Spec) (host.VM, error) {
	vm, err := h.Local.Launch(ctx, spec)
	return stallingVM{vm, &h.stalled}, err
}

type stallingVM struct {
	host.VM
	stalled *atomic.Bool
}

func (v stallingVM) Dial() (net.Conn, error) {
	conn, err := v.VM.Dial()
	return stallingConn{conn, v.stalled}, err
}

type stallingConn struct {
	net.Conn
	stalled *atomic.Bool
}

func (c stallingConn) Read(p []byte) (int, error) {
	for {
		if n, err := c.Conn.Read(p); err != nil || !c.stalled.Load() {
			return n, err
		}
	}
}

// Each case waits for about a minute and does little else, so they all run at once.
func TestAStall(t *testing.T) {
	needVM(t)
	t.Parallel()
	var all sync.WaitGroup
	defer all.Wait()
	beside := func(name string, test func(*testing.T)) { all.Go(func() { t.Run(name, test) }) }

	for _, c := range []struct{ victim, phase, cause string }{
		{"VMM", "attest", "guest stopped answering"},
		{"VMM", "execute", "guest stopped answering"},
		{"VMM", "account", "guest stopped answering"},
		{"runner", "execute", "runner (ended|at)"},
		{"broker", "release", "broker"},
	} {
		beside("the "+c.victim+" at "+c.phase, func(t *testing.T) {
			g := newKillingGround(t)
			g.stalls = true
			status, said, files := g.run(t, c.victim, c.phase)
			if status != 125 || !regexp.MustCompile("(?m)^cloister: .*"+c.cause).MatchString(said) || strings.Contains(strings.Join(files, " "), "second") {
				t.Errorf("status %d, files %q: %s", status, files, said)
			}
			check(t, errors.Join(g.runner.cmd.Process.Signal(syscall.SIGCONT), g.broker.Process.Signal(syscall.SIGCONT)))
			if !eventually(func() bool { return g.vmm() == 0 }) {
				t.Fatal("a VM is left")
			}
			if status, said, _ := g.run(t, "", ""); status != 0 {
				t.Errorf("the next run gives %d: %s", status, said)
			}
		})
	}

	beside("the link of a sandbox", func(t *testing.T) {
		client, relay := newClient(t), &stallingHost{Local: localHost(t)}
		client.Runner = relay
		sandbox, _, err := client.Start(t.Context(), launcher.Job{Platform: attest.SimSNP})
		check(t, err)
		defer sandbox.Close()
		saved := make(chan error)
		_, err = sandbox.Exec(t.Context(), launcher.Command{Args: []string{"sleep", "1000"}, Started: func(launcher.Result) {
			relay.stalled.Store(true)
			go func() { _, err := sandbox.Checkpoint(t.Context()); saved <- err }()
		}})
		for _, err := range []error{err, <-saved} {
			if !strings.Contains(fmt.Sprint(err), "guest stopped answering") {
				t.Errorf("got %v", err)
			}
		}
	})

	beside("a quiet workload is none", func(t *testing.T) {
		j := startJob(t, nil, "--", "sleep", "75")
		j.wantEnd(t, 0)
	})
	beside("nor is a stopped owner", func(t *testing.T) {
		j := startJob(t, nil, "--", "sh", "-c", "echo ready; sleep 5")
		j.await(t, "ready\n")
		check(t, errors.Join(j.Process.Signal(syscall.SIGSTOP), syscall.Kill(j.vmm, syscall.SIGSTOP)))
		time.Sleep(beyondPatience)
		check(t, errors.Join(j.Process.Signal(syscall.SIGCONT), syscall.Kill(j.vmm, syscall.SIGCONT)))
		j.wantEnd(t, 0)
	})
	beside("nor is a pause", func(t *testing.T) {
		sandbox := startSandbox(t, launcher.Job{})
		result, err := sandbox.Exec(t.Context(), launcher.Command{Args: []string{"sleep", "5"}, Started: func(launcher.Result) {
			check(t, sandbox.Pause(t.Context()))
			time.AfterFunc(beyondPatience, func() { _ = sandbox.Resume(t.Context()) })
		}})
		if err != nil || result.ExitStatus != 0 {
			t.Errorf("status %d: %v", result.ExitStatus, err)
		}
	})
}
