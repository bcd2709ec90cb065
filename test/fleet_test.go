package test

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/sim"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/launcher/host/remote"
	"github.com/cloister/cloister/policies"
)

// counted is a workload that first tells a server outside its VM that it runs.
func counted(then string) []string {
	return []string{"python3", "-S", "-c", "import _socket, os, sys; s = _socket.socket(); s.connect(('count.test', 7)); s.recv(1); " + then}
}

// A fleet is three "cloister serve" with one identity, and room for one VM each. The
// last is a copy of the runner's folder, and has simulated roots that the others lack.
type fleet struct {
	config, shared, home string
	runners              []*runnerProcess
	flags                [][]string
	starts               atomic.Int32
}

// loopbackSubnet returns the start of some addresses that no other test is likely to use.
func loopbackSubnet() string { return fmt.Sprintf("127.%d.%d.", 1+rand.N(250), rand.N(250)) }

func startFleet(t *testing.T) *fleet {
	admin, subnet := &runnerProcess{root: t.TempDir()}, loopbackSubnet()
	f := &fleet{shared: filepath.Join(admin.root, "shared"), home: ownHome(t, t.TempDir())}
	counter := listenRaw(t, func(net.Conn) { f.starts.Add(1) })
	_, port, _ := net.SplitHostPort(counter)
	config, err := admin.command("serve", "init", "--url", fmt.Sprintf("%[1]s1:%[2]s,%[1]s2:%[2]s,%[1]s3:%[2]s", subnet, port)).Output()
	check(t, errors.Join(err, admin.command("serve", "export", f.shared, "--simulate").Run()))
	f.config = strings.TrimSpace(string(config))
	for i := range 3 {
		r := &runnerProcess{root: t.TempDir(), config: f.config, address: fmt.Sprint(subnet, i+1, ":", port)}
		flags := []string{"--cpus", "1", "--grace", "5s", "--drain", "1m", "--allow-map", "count.test:7=" + counter}
		if i < 2 {
			flags = append(flags, "--shared", f.shared)
		} else {
			check(t, errors.Join(
				os.CopyFS(filepath.Join(r.root, "state", "runner"), os.DirFS(filepath.Dir(f.config))),
				os.CopyFS(filepath.Join(r.root, "state", "simulator"), os.DirFS(newClient(t).Dirs.Simulator()))))
		}
		f.runners, f.flags = append(f.runners, r), append(f.flags, flags)
		r.serve(t, flags...)
	}
	return f
}

// latest returns the runner that was last asked for a VM.
func (f *fleet) latest() (found *runnerProcess) {
	var last time.Time
	for _, r := range f.runners {
		for line := range bytes.Lines(r.log()) {
			var record struct {
				Time      time.Time
				Operation string
			}
			if json.Unmarshal(line, &record) == nil && record.Operation == "launch" && record.Time.After(last) {
				found, last = r, record.Time
			}
		}
	}
	return found
}

func (f *fleet) logged(text string) (n int) {
	for _, r := range f.runners {
		n += bytes.Count(r.log(), []byte(text))
	}
	return n
}

func (f *fleet) kill() {
	r := f.latest()
	_, _ = r.cmd.Process.Kill(), r.cmd.Wait()
}

func (f *fleet) drain() {
	r := f.latest()
	_ = r.cmd.Process.Signal(syscall.SIGTERM)
	eventually(func() bool { return bytes.Contains(r.log(), []byte(`"draining"`)) })
}

// step runs a test that must start so many workloads, and then brings back the runners that it ended.
func (f *fleet) step(t *testing.T, name string, starts int32, test func(*testing.T)) {
	f.starts.Store(0)
	t.Run(name, func(t *testing.T) {
		if test(t); f.starts.Load() != starts {
			t.Errorf("%d workloads have started, want %d", f.starts.Load(), starts)
		}
	})
	for i, r := range f.runners {
		if bytes.Contains(r.log(), []byte(`"draining"`)) || r.cmd.ProcessState != nil {
			_, _ = r.cmd.Process.Kill(), r.cmd.Wait()
			r.serve(t, f.flags[i]...)
		}
	}
}

// A mishap befalls a job's runner when the job gets to a stage.
type mishap struct {
	stage  string
	befall func()
}

// An owner runs jobs on a fleet through the Go API, and has its mishaps happen in order.
type owner struct {
	*launcher.Client
	keys.Releaser
	warned  transcript
	mu      sync.Mutex
	mishaps []mishap
}

func (f *fleet) owner(t *testing.T, mishaps ...mishap) *owner {
	config, err := remote.ReadConfig(f.config)
	check(t, err)
	runners, err := remote.ConnectFleet(config)
	check(t, err)
	o := &owner{Client: newClient(t), mishaps: mishaps}
	o.Runner, o.Dirs.State = runners, t.TempDir()
	o.Progress, o.Warn = func(what string, _, _ int64) { o.reach(what) }, func(message string) { _, _ = fmt.Fprintln(&o.warned, message) }
	runners.Progress, runners.Warn = func(what string, _, _ int64) { o.reach("runner: " + what) }, o.Warn
	t.Cleanup(func() {
		if runners.Close(); len(o.mishaps) > 0 {
			t.Errorf("the job never got to %q", o.mishaps[0].stage)
		}
	})
	return o
}

func (o *owner) reach(stage string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.mishaps) > 0 && strings.HasPrefix(stage, o.mishaps[0].stage) {
		o.mishaps[0].befall()
		o.mishaps = o.mishaps[1:]
	}
}

// Release makes the owner its job's broker too, for the sake of that stage.
func (o *owner) Release(ctx context.Context, request keys.Request) (*wire.Release, error) {
	defer o.reach("release")
	return o.Releaser.Release(ctx, request)
}

func countedJob(t *testing.T, then string) (launcher.Job, *transcript) {
	rule, err := manifest.ParseEgress("tcp://count.test:7")
	check(t, err)
	out := new(transcript)
	return launcher.Job{Platform: attest.SimSNP, Command: counted(then), Network: launcher.Network{Allow: []manifest.Egress{rule}}, Stdout: out, Stderr: out}, out
}

// survives requires that a job runs with all its stdin, its input and its secret, whatever befell it.
func (f *fleet) survives(t *testing.T, mishaps ...mishap) {
	o := f.owner(t, mishaps...)
	policy, err := policies.Parse("any", []byte(anyGuest("manifest: any")))
	check(t, err)
	shared, err := sim.Roots(f.shared)
	check(t, err)
	own, err := sim.Roots(newClient(t).Dirs.Simulator())
	check(t, err)
	broker, err := keys.NewBroker()
	check(t, err)
	check(t, broker.Put(t.Context(), "salt", manifest.NewOpening([]byte("secret")), policy, policy.Verifier(append(shared, own...))))

	job, out := countedJob(t, "print(sys.stdin.read(), os.stat('data').st_size, open('/run/secrets/salt').read())")
	job.Inputs = []launcher.Input{{Path: savedFile(t, make([]byte, 3<<20)), Name: "data"}}
	o.Releaser, job.Secrets, job.Stdin = broker, []launcher.Secret{{Name: "salt", Broker: o}}, strings.NewReader("stdin")
	result, err := o.Run(t.Context(), job)
	if err != nil || out.String() != "stdin 3145728 secret\n" || len(result.Releases) != 1 {
		t.Errorf("got %v, %q and %d releases\n%s", err, out, len(result.Releases), &o.warned)
	}
	if moves := strings.Count(o.warned.String(), "goes to another"); moves != len(mishaps) {
		t.Errorf("told of %d moves:\n%s", moves, &o.warned)
	}
}

// A muffled fleet loses all that a guest says once it has been told to start.
type muffled struct{ *remote.Fleet }

type muffledVM struct {
	host.Movable
	deaf *atomic.Bool
}

type muffledConn struct {
	net.Conn
	deaf *atomic.Bool
}

func (m muffled) Launch(ctx context.Context, spec host.Spec) (host.VM, error) {
	vm, err := m.Fleet.Launch(ctx, spec)
	if err != nil {
		return nil, err
	}
	return muffledVM{vm.(host.Movable), new(atomic.Bool)}, nil
}

func (v muffledVM) Stay(ctx context.Context) error {
	defer v.deaf.Store(true)
	return v.Movable.Stay(ctx)
}

func (v muffledVM) Dial() (net.Conn, error) {
	conn, err := v.Movable.Dial()
	return muffledConn{conn, v.deaf}, err
}

func (c muffledConn) Read(p []byte) (int, error) {
	for {
		if n, err := c.Conn.Read(p); err != nil || !c.deaf.Load() {
			return n, err
		}
	}
}

// command is "cloister ARGS..." by one user of the fleet.
func (f *fleet) command(t *testing.T, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), filepath.Join(binDir, "cloister"), args...)
	cmd.Env = append(os.Environ(), "CLOISTER_HOME="+f.home, "CLOISTER_HOST="+filepath.Join(f.home, "fleet.json"))
	return cmd
}

// succeed returns cmd's standard output, trimmed.
func succeed(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%q: %v\n%s%s", cmd.Args, err, out, &stderr)
	}
	return strings.TrimSpace(string(out))
}

func wantFailure(t *testing.T, cmd *exec.Cmd, status int, text string) {
	t.Helper()
	if out, _ := cmd.CombinedOutput(); cmd.ProcessState.ExitCode() != status || !bytes.Contains(out, []byte(text)) {
		t.Errorf("%q: got %v, want status %d and %q\n%s", cmd.Args, cmd.ProcessState, status, text, out)
	}
}

// publish writes the user's config, with one address in place of another.
func (f *fleet) publish(t *testing.T, old, now string) {
	config, err := os.ReadFile(f.config)
	check(t, errors.Join(err, os.WriteFile(filepath.Join(f.home, "fleet.json"), bytes.Replace(config, []byte(old), []byte(now), 1), 0o600)))
}

func TestAFleetRunsEachWorkloadOnce(t *testing.T) {
	needVM(t)
	t.Parallel()
	f := startFleet(t)
	f.publish(t, "", "")

	f.step(t, "killed during the upload and the boot", 1, func(t *testing.T) {
		f.survives(t, mishap{"runner: uploading", f.kill}, mishap{"runner: starting the VM", f.kill})
	})
	f.step(t, "killed during attestation and release", 1, func(t *testing.T) {
		f.survives(t, mishap{"verifying the VM", f.kill}, mishap{"release", f.kill})
	})
	f.step(t, "killed or draining while the inputs are sent", 1, func(t *testing.T) {
		f.survives(t, mishap{"sending the inputs", f.kill}, mishap{"release", f.drain})
	})
	f.step(t, "a refusal is final, also if the runner then dies", 0, func(t *testing.T) {
		o := f.owner(t)
		o.Runner = dying{o.Runner.(*remote.Fleet), f.kill}
		job, _ := countedJob(t, "")
		job.Fault = host.FaultMeasurement
		before := f.logged(`"vm started"`)
		result, err := o.Run(t.Context(), job)
		if wantRefused(t, result, err, "measurement"); f.logged(`"vm started"`) != before+1 {
			t.Errorf("%d VMs were started", f.logged(`"vm started"`)-before)
		}
	})
	for name, pool := range map[string]int{"run": 0, "pooled run": 1} {
		f.step(t, "killed after the start of a "+name+", whose answer was lost", 1, func(t *testing.T) {
			o := f.owner(t)
			o.Runner = muffled{o.Runner.(*remote.Fleet)}
			job, _ := countedJob(t, "")
			job.Pool.Size, job.Started = pool, func(launcher.Result) { t.Error("the answer was not lost") }
			var killing sync.WaitGroup
			killing.Go(func() {
				eventually(func() bool { return f.starts.Load() > 0 })
				f.kill()
			})
			_, err := o.Run(t.Context(), job)
			if killing.Wait(); err == nil || !strings.Contains(err.Error(), "may have started") {
				t.Errorf("got %v", err)
			}
		})
	}
	f.step(t, "the command line", 3, func(t *testing.T) { f.commandLine(t) })
}

// A dying fleet's runner dies just before its client gives up a VM.
type dying struct {
	*remote.Fleet
	kill func()
}

type dyingVM struct {
	host.Movable
	kill func()
}

func (d dying) Launch(ctx context.Context, spec host.Spec) (host.VM, error) {
	vm, err := d.Fleet.Launch(ctx, spec)
	if err != nil {
		return nil, err
	}
	return dyingVM{vm.(host.Movable), sync.OnceFunc(d.kill)}, nil
}

func (v dyingVM) Destroy() { v.kill(); v.Movable.Destroy() }

func (f *fleet) commandLine(t *testing.T) {
	do := func(args ...string) string { t.Helper(); return succeed(t, f.command(t, args...)) }
	job := func(verb, then string) []string {
		return slices.Concat(strings.Fields(verb), []string{"--simulate", "--allow", "tcp://count.test:7", "--"}, counted(then))
	}
	// Three VMs fill the three runners.
	sandbox := do("sandbox", "create", "--simulate")
	first := f.latest()
	do("sandbox", "exec", sandbox, "--", "sh", "-c", "echo kept > file")
	checkpoint := do("sandbox", "checkpoint", sandbox)
	detached := do(job("run --detach", "print('later')")...)

	midway, said := f.command(t, job("run -i", "print('running', flush=True); sys.stdin.read()")...), new(transcript)
	midway.Stdout, midway.Stderr = said, said
	_, err := midway.StdinPipe()
	check(t, errors.Join(err, midway.Start()))
	said.await(t, "running")
	third := f.latest()
	wantFailure(t, f.command(t, job("run", "")...), 125, "hint: --host-wait")

	waiting, out := f.command(t, job("run -i --host-wait 10m", "print(sys.stdin.read())")...), new(transcript)
	refusals := f.logged(`"outcome":"busy"`)
	waiting.Stdin, waiting.Stdout = strings.NewReader("piped"), out
	check(t, waiting.Start())
	eventually(func() bool { return f.logged(`"outcome":"busy"`) > refusals+3 })

	// One runner is killed under its workload, which is not run again. Another changes its address.
	_, _ = third.cmd.Process.Kill(), third.cmd.Wait()
	f.publish(t, first.address, newWiretap(t, first, io.Discard).address)
	if got := do("wait", detached, "--out", filepath.Join(t.TempDir(), "out")); got != "later" {
		t.Errorf("the detached run wrote %q", got)
	}
	if err := waiting.Wait(); err != nil || out.String() != "piped\n" {
		t.Errorf("the job that waited: %v, %q", err, out)
	}
	if _ = midway.Wait(); midway.ProcessState.ExitCode() != 125 || !strings.Contains(said.String(), "may have started") {
		t.Errorf("the run that lost its runner: %v\n%s", midway.ProcessState, said)
	}
	if list := do("sandbox", "ls"); !strings.Contains(list, sandbox+"  sandbox  running") || strings.Contains(list, detached) {
		t.Errorf("the list is\n%s", list)
	}
	// The checkpoint's runner is full, so its files go to another.
	restored := do("sandbox", "create", "--from", checkpoint)
	for _, id := range []string{sandbox, restored} {
		if got := do("sandbox", "exec", id, "--", "cat", "file"); got != "kept" {
			t.Errorf("sandbox %s has %q", id, got)
		}
	}
	do("sandbox", "rm", sandbox, restored)
	do("sandbox", "checkpoint", "rm", checkpoint)
	if left, _ := filepath.Glob(filepath.Join(first.root, "state", "runner", "checkpoints", "*", "*")); len(left) > 0 {
		t.Errorf("the runner still has %q", left)
	}
}

// An owner that has not said Begin gives its job to another VM, so this one must not run it.
func TestAnAgentStartsNothingUntold(t *testing.T) {
	needVM(t)
	t.Parallel()
	b, err := newClient(t).Bundle(t.Context(), attest.SimSNP)
	check(t, err)
	for _, mode := range []wire.Mode{wire.Detach, wire.Sandbox} {
		key, local, boot := newKey(), localHost(t), b.Boot(string(attest.SimSNP), 1)
		encoded, err := (&manifest.Manifest{
			Version: manifest.Version, Image: manifest.Image{RootHash: b.Image.RootHash, Blocks: b.Image.Blocks}, Command: []string{"true"},
			Limits: manifest.Limits{CPUs: 1, Memory: 1 << 29, Disk: 1 << 20, PIDs: 64}, Interactive: mode == wire.Sandbox,
			Owner: manifest.Bytes32(key[ed25519.SeedSize:]), Nonce: manifest.Bytes32{1},
		}).Encode()
		check(t, err)
		vm, err := local.Launch(t.Context(), host.Spec{
			Platform: attest.SimSNP, Manifest: manifest.Digest(encoded), CPUs: 1, Memory: 1 << 29,
			Firmware: boot.Firmware, Kernel: boot.Kernel, Initrd: boot.Initrd, Cmdline: boot.Cmdline, RootDisk: b.Image.Path,
		})
		check(t, err)
		t.Cleanup(vm.Destroy)
		conn, _, err := greet(vm, key)
		check(t, err)
		check(t, errors.Join(conn.Send(&wire.Job{Manifest: encoded, Mode: mode}), conn.Send(new(wire.Resize))))
		if err := conn.Receive(new(wire.Started)); err == nil || !strings.Contains(err.Error(), "frame") {
			t.Errorf("%s: got %v", mode, err)
		}
	}
}
