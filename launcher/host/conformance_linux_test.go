package host_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host"
)

// TestConformance puts every VMM through the same cases.
func TestConformance(t *testing.T) {
	if testing.Short() {
		t.Skip("boots VMs")
	}
	client, spec := realGuest(t)
	for _, target := range []struct {
		name, vmm, accel string
		prepare          func(*testing.T)
	}{
		{"qemu-tcg", "qemu", "tcg", func(*testing.T) {}},
		{"qemu-kvm-vsock", "qemu", "kvm", needVsock},
		{"qemu-kvm-restored", "qemu", "kvm", needVsock},
		{"firecracker", "firecracker", "kvm", needFirecracker},
		{"standin", "firecracker", "kvm", func(t *testing.T) { useStandin(t, false) }},
		{"standin-jailed", "firecracker", "kvm", func(t *testing.T) { useStandin(t, true) }},
	} {
		t.Run(target.name, func(t *testing.T) {
			target.prepare(t)
			for name, test := range conformance {
				t.Run(name, func(t *testing.T) {
					// The path is too long for a socket's, and has what splits options.
					scratch := filepath.Join(t.TempDir(), strings.Repeat("a b,", 30))
					s := subject{T: t, client: *client, spec: spec}
					s.local = &host.Local{VMM: target.vmm, Accel: target.accel, CacheDir: scratch, SimulatorDir: client.Dirs.Simulator()}
					if s.client.Runner = s.local; target.name == "qemu-kvm-vsock" {
						host.RememberKVM(s.local)
						s.local.Cold = true // a copy's link is virtio-serial
					}
					test(s)
					s.wantGone(descendants(os.Getpid()))
				})
			}
		})
	}
}

type subject struct {
	*testing.T
	local  *host.Local
	client launcher.Client
	spec   host.Spec
}

var conformance = map[string]func(subject){
	// The policy pins the bundle, so this also shows that one measurement serves all.
	"runs a job": func(s subject) {
		const canary = "CANARY-51c0"
		s.Setenv("PLANTED", canary)
		input := make([]byte, 2<<20)
		_, _ = rand.Read(input)
		var stdout, stderr bytes.Buffer
		var processes []int
		result, err := s.client.Run(s.Context(), launcher.Job{
			Platform: attest.SimSNP, Limits: launcher.Limits{CPUs: 2, Memory: 512 << 20, Disk: 300 << 20}, // more than memory holds, so on a scratch disk
			Command: []string{"sh", "-c", "cat >file; sync file; cat file; { nproc; grep -c '^MemTotal: *4..... kB' /proc/meminfo; cat /proc/cmdline; } >&2"},
			Stdin:   bytes.NewReader(input), Stdout: &stdout, Stderr: &stderr,
			Started: func(launcher.Result) {
				processes = descendants(os.Getpid())
				for _, pid := range processes {
					if strings.Contains(procFile(pid, "environ"), canary) {
						s.Errorf("%q has the owner's environment", procFile(pid, "cmdline"))
					}
				}
				if left := s.files(); len(left) > 0 {
					s.Errorf("a running VM has files: %v", left)
				}
				s.wantItsKind(processes)
			},
		})
		check(s.T, err)
		if !bytes.Equal(stdout.Bytes(), input) {
			s.Errorf("%d bytes went in, and %d others came out", len(input), stdout.Len())
		}
		// A VMM may add to the command line, but only at its end.
		if want := "2\n1\n" + s.spec.Cmdline; !strings.HasPrefix(stderr.String(), want) || strings.Contains(stderr.String(), "root=") {
			s.Errorf("the guest saw %q, want %q", &stderr, want)
		}
		if u := result.HostUsage; u.CPUMillis < 100 || u.WallMillis < 100 || u.PeakMemory < 32<<20 || min(u.BytesIn, u.BytesOut) < int64(len(input)) {
			s.Errorf("the host metered %+v", u)
		}
		if result.VMM != s.local.VMM || result.Accel != s.local.Accel {
			s.Errorf("reported %s with %s", result.VMM, result.Accel)
		}
		if saved, _ := filepath.Glob(s.local.CacheDir + "/snapshots/*.snapshot"); (len(saved) == 0) != s.local.Cold || result.Restored == s.local.Cold {
			cause, _ := exec.Command("sh", "-c", `cat "$0"/snapshots/*.failed`, s.local.CacheDir).Output()
			s.Errorf("restored: %v, from %v\n%s", result.Restored, saved, cause)
		}
		s.wantGone(processes)
	},

	"pauses, and goes on": func(s subject) {
		sandbox, _, err := s.client.Start(s.Context(), launcher.Job{Platform: attest.SimSNP, Limits: launcher.Limits{Memory: 256 << 20}})
		check(s.T, err)
		defer sandbox.Close()
		processes := descendants(os.Getpid())
		pause := func() {
			check(s.T, sandbox.Pause(s.Context()))
			for _, pid := range processes {
				if !eventually(func() bool { return strings.Contains(procFile(pid, "status"), "\nState:\tT") }) {
					s.Errorf("%q runs on", procFile(pid, "cmdline"))
				}
			}
		}
		if pause(); len(s.files()) > 0 {
			s.Errorf("a paused VM has files: %v", s.files())
		}
		check(s.T, sandbox.Resume(s.Context()))
		result, err := sandbox.Exec(s.Context(), launcher.Command{Args: []string{"true"}})
		if err != nil || result.ExitStatus != 0 {
			s.Errorf("after a pause: %+v, %v", result, err)
		}
		pause()
		sandbox.Close()
		s.wantGone(processes)
	},

	"an agent that cannot start says why": func(s subject) {
		s.spec.Cmdline = strings.ReplaceAll(s.spec.Cmdline, "cloister.platform", "cloister.other")
		_, err := s.local.Launch(s.Context(), s.spec)
		s.wantError(err, "must name exactly one cloister.platform")
	},

	"a guest that dies is noticed": func(s subject) {
		s.spec.Initrd = filepath.Join(s.TempDir(), "no init")
		check(s.T, os.WriteFile(s.spec.Initrd, make([]byte, 4096), 0o600))
		if _, err := s.local.Launch(s.Context(), s.spec); !errors.Is(err, host.ErrDiedBooting) {
			s.Errorf("got %v", err)
		} else if s.local.Accel == "tcg" {
			s.wantError(err, "the guest's kernel or its agent failed (run state shutdown, reason guest-reset, instruction pointer 0xffffffff")
		}
	},

	"a missing file is named": func(s subject) {
		s.spec.RootDisk = filepath.Join(s.TempDir(), "absent disk")
		_, err := s.local.Launch(s.Context(), s.spec)
		s.wantError(err, "absent disk")
	},

	"a VMM that is killed is noticed": func(s subject) {
		s.spec.Cold = true // or a boot might take the place of the one that failed
		launched := s.launch(s.Context())
		processes := s.awaitVMM(os.Getpid())
		for _, pid := range processes {
			if process, err := os.FindProcess(pid); err == nil && !strings.Contains(procFile(pid, "cmdline"), "cloister-janitor") {
				_ = process.Kill()
			}
		}
		s.wantError(<-launched, " failed (")
		s.wantGone(processes)
	},

	"a boot can be cancelled": func(s subject) {
		ctx, cancel := context.WithCancelCause(s.Context())
		defer cancel(nil)
		launched := s.launch(ctx)
		processes := s.awaitVMM(os.Getpid())
		cancel(errors.New("out of time"))
		s.wantError(<-launched, "out of time")
		s.wantGone(processes)
	},

	"nothing outlives a killed owner": func(s subject) {
		order, err := json.Marshal(ownerOrder{s.local.VMM, s.local.Accel, s.local.CacheDir, s.local.SimulatorDir, s.spec})
		check(s.T, err)
		owner := exec.Command(os.Args[0], "-test.run=^TestOwner$")
		owner.Env = append(os.Environ(), "CLOISTER_TEST_OWNER="+string(order))
		check(s.T, owner.Start())
		processes := s.awaitVMM(owner.Process.Pid)
		check(s.T, owner.Process.Kill())
		_ = owner.Wait()
		s.wantGone(processes)
	},
}

type ownerOrder struct {
	VMM, Accel, CacheDir, SimulatorDir string
	Spec                               host.Spec
}

// TestOwner is the process that another test kills.
func TestOwner(t *testing.T) {
	var order ownerOrder
	if json.Unmarshal([]byte(os.Getenv("CLOISTER_TEST_OWNER")), &order) != nil {
		t.Skip("is run by TestConformance")
	}
	host.PretendKVM(t)
	local := host.Local{VMM: order.VMM, Accel: order.Accel, CacheDir: order.CacheDir, SimulatorDir: order.SimulatorDir}
	_, err := local.Launch(t.Context(), order.Spec)
	check(t, err)
	time.Sleep(time.Hour)
}

// Each VM has a link of its own, which Destroy ends whoever is using it.
func TestTwoVMsOnVsock(t *testing.T) {
	needVsock(t)
	client, spec := realGuest(t)
	local := &host.Local{Cold: true, CacheDir: t.TempDir(), SimulatorDir: client.Dirs.Simulator()}
	host.RememberKVM(local)
	var launches sync.WaitGroup
	vms, errs := make([]host.VM, 2), make([]error, 2)
	for i := range vms {
		launches.Go(func() { vms[i], errs[i] = local.Launch(t.Context(), spec) })
	}
	launches.Wait()
	check(t, errors.Join(errs...))
	if cids := guestCIDs(descendants(os.Getpid())); len(cids) != 2 || cids[0] == cids[1] {
		t.Errorf("the CIDs are %v", cids)
	}
	for _, vm := range vms {
		conn, err := vm.Dial()
		check(t, err)
		go vm.Destroy()
		_, _ = io.Copy(io.Discard, conn)
		vm.Destroy()
	}
	if left := descendants(os.Getpid()); len(left) > 0 {
		t.Errorf("still running: %v", left)
	}
}

// launch boots in the background, and destroys a VM that should not have come up.
func (s subject) launch(ctx context.Context) <-chan error {
	launched := make(chan error, 1)
	go func() {
		vm, err := s.local.Launch(ctx, s.spec)
		if err == nil {
			vm.Destroy()
		}
		launched <- err
	}()
	return launched
}

func (s subject) wantError(err error, want string) {
	s.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		s.Errorf("got %v, want an error with %q", err, want)
	}
}
