//go:build soak

package test

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/launcher/host/remote"
)

var soakTime = flag.Duration("for", 15*time.Minute, "how long TestSoak runs jobs")

const soakWidth, soakRounds = 20, 5

// serveHere runs a runner in this process, and returns a client of it.
func serveHere(t *testing.T, dirs launcher.Dirs) *remote.Client {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	home := remote.Home{Dir: t.TempDir()}
	check(t, errors.Join(
		home.Init(t.Context(), "https://"+listener.Addr().String()),
		home.SetQuota(t.Context(), remote.DefaultTenant, func(q *remote.Quota) { q.VMs, q.CPUs = 2*soakWidth, 2*soakWidth })))
	server, err := home.Open(t.Context(), remote.Options{
		Runner:    &host.Local{CacheDir: filepath.Join(dirs.Cache, "accel"), SimulatorDir: dirs.Simulator()},
		Platforms: []attest.Platform{attest.SimSNP}, Simulator: dirs.Simulator(), ScratchDir: t.TempDir(), CPUs: 2 * soakWidth, Memory: 64 << 30,
		Logger: slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn})),
	})
	check(t, err)
	done := make(chan error)
	go func() { done <- server.Serve(t.Context(), listener, nil) }()
	t.Cleanup(func() { check(t, <-done); server.Close() })
	config, err := remote.ReadConfig(home.ConfigPath())
	check(t, err)
	client, err := remote.Connect(config)
	check(t, err)
	t.Cleanup(client.Close)
	return client
}

// holdings are what this process has while no job runs.
type holdings struct{ heapKiB, goroutines, descriptors int }

func holdingsAtRest(t *testing.T) holdings {
	time.Sleep(5 * time.Second) // for connections to close
	runtime.GC()
	runtime.GC() // which empties the pools of buffers
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	open, err := os.ReadDir("/proc/self/fd")
	check(t, err)
	if vmm := childRunning(os.Getpid(), "\x00-accel\x00"); vmm != 0 {
		t.Errorf("the VMM %d is left", vmm)
	}
	return holdings{int(memory.HeapAlloc >> 10), runtime.NumGoroutine(), len(open)}
}

// TestSoak has owner, runner and broker in this process, so that it sees what any of them keeps.
func TestSoak(t *testing.T) {
	needVM(t)
	client, dir := newClient(t), t.TempDir()
	client.Runner = serveHere(t, client.Dirs)
	roots, err := os.ReadFile(filepath.Join(client.Dirs.Simulator(), "roots.pem"))
	check(t, err)
	broker := dataOwner(t, "salt", anyGuestOf(roots, "any"))

	var started atomic.Int64
	one := func() error {
		n := started.Add(1)
		var stdout bytes.Buffer
		job := launcher.Job{
			Platform: attest.SimSNP, Secrets: []launcher.Secret{{Name: "salt", Broker: broker}}, Limits: launcher.Limits{Memory: 256 << 20},
			Command: []string{"sh", "-c", fmt.Sprintf("read s </run/secrets/salt; echo $s %d; echo >/out/file", n)},
			Stdout:  &stdout, OutDir: filepath.Join(dir, fmt.Sprint(n)),
		}
		// Failures must leave as little behind as successes.
		if n%10 == 0 {
			job.Fault = host.FaultDebug
		}
		_, err := client.Run(t.Context(), job)
		if _, refused := errors.AsType[*launcher.RefusedError](err); refused && job.Fault != "" {
			return nil
		} else if err != nil || job.Fault != "" || stdout.String() != fmt.Sprintln("canary", n) {
			return errors.Join(fmt.Errorf("run %d printed %q", n, &stdout), err)
		}
		return os.Remove(filepath.Join(job.OutDir, "file"))
	}
	var first, last holdings
	for round := range soakRounds {
		var jobs errgroup.Group
		jobs.SetLimit(soakWidth)
		for end := time.Now().Add(*soakTime / soakRounds); time.Now().Before(end); {
			jobs.Go(func() error {
				// One failure does not end the soak, so that it shows how often they come.
				if err := one(); err != nil {
					t.Error(err)
				}
				return nil
			})
		}
		check(t, jobs.Wait())
		if last = holdingsAtRest(t); round == 0 {
			first = last
		}
		t.Logf("after %d runs: %+v", started.Load(), last)
	}
	// The slack is for idle connections, of which each job in flight may leave some.
	if last.heapKiB > first.heapKiB+2048 || last.goroutines > first.goroutines+3*soakWidth || last.descriptors > first.descriptors+2*soakWidth {
		t.Errorf("%+v has grown to %+v", first, last)
	}
}

// TestSoakDamagedCache spoils each file that a run has cached, in two ways. The next run
// must work, or else name a cure that does.
func TestSoakDamagedCache(t *testing.T) {
	needVM(t)
	home := t.TempDir()
	cache := filepath.Join(home, "cache")
	cloister := func(args ...string) (string, error) {
		cmd := exec.CommandContext(t.Context(), filepath.Join(binDir, "cloister"), args...)
		cmd.Env = append(os.Environ(), "CLOISTER_HOME="+home)
		out, err := cmd.CombinedOutput()
		return string(out), err
	}
	run := []string{"run", "--simulate", "--accel", "tcg", "echo", "ran"}
	if out, err := cloister(run...); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	var files []string
	check(t, filepath.WalkDir(cache, func(path string, e fs.DirEntry, err error) error {
		if err == nil && e.Type().IsRegular() && filepath.Base(filepath.Dir(path)) != "packages" {
			files = append(files, path)
		}
		return err
	}))
	for _, path := range files {
		for how, spoil := range map[string]func([]byte) []byte{
			"cut short":   func(b []byte) []byte { return b[:len(b)/2] },
			"overwritten": func(b []byte) []byte { return bytes.Repeat([]byte{0xa5}, len(b)) },
		} {
			data, err := os.ReadFile(path)
			if errors.Is(err, fs.ErrNotExist) || err == nil && len(data) == 0 {
				continue // a lock, or replaced in an earlier cure
			}
			check(t, errors.Join(err, os.Chmod(path, 0o644), os.WriteFile(path, spoil(data), 0o644)))
			out, err := cloister(run...)
			t.Logf("%s, %s: %s", strings.TrimPrefix(path, cache), how, out)
			if err != nil && strings.Contains(out, "cloister setup") {
				if out, err = cloister("setup"); err == nil {
					out, err = cloister(run...)
				}
			}
			if err != nil || !strings.Contains(out, "ran\n") {
				t.Fatalf("%v: %s", err, out)
			}
		}
	}
}
