package test

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cloister/cloister/launcher/host/remote"
)

// countUntilTold prints numbers, and sends them on one connection, until it is told to stop.
const countUntilTold = `
import itertools, socket, time
server = socket.create_connection(("count.test", 7))
server.sendall(b"start\n")
for n in itertools.count():
    print(n, flush=True)
    server.sendall(b"%d\n" % n)
    if server.recv(1) != b"+": break
    time.sleep(0.1)
open("/out/last", "w").write(str(n))
`

// A countServer answers countUntilTold, and stops it once enough is closed.
type countServer struct {
	transcript
	mapping string
	enough  chan struct{}
}

func newCountServer(t *testing.T) *countServer {
	c := &countServer{enough: make(chan struct{})}
	c.mapping = "count.test:7=" + listenRaw(t, func(conn net.Conn) {
		for lines := bufio.NewScanner(conn); lines.Scan(); {
			if _, _ = fmt.Fprintln(c, lines.Text()); lines.Text() == "start" {
				continue
			}
			select {
			case <-c.enough:
				return
			default:
				_, _ = conn.Write([]byte("+"))
			}
		}
	})
	return c
}

// wantSilence returns the line that shows that the count has gone on afterwards.
func (c *countServer) wantSilence(t *testing.T) (later string) {
	t.Helper()
	// At most the number that was on its way arrives, as the next needs an answer.
	before := strings.Count(c.String(), "\n")
	if time.Sleep(1500 * time.Millisecond); strings.Count(c.String(), "\n") > before+1 {
		t.Error("the job's egress is open with no runner")
	}
	return fmt.Sprintln(before + 3)
}

// wantOneCount holds what the job printed and sent against the last number, which it saved.
func (c *countServer) wantOneCount(t *testing.T, printed, out string) {
	t.Helper()
	saved, err := os.ReadFile(filepath.Join(out, "last"))
	check(t, err)
	last, err := strconv.Atoi(string(saved))
	check(t, err)
	var want strings.Builder
	for n := range last + 1 {
		fmt.Fprintln(&want, n)
	}
	if printed != want.String() || c.String() != "start\n"+want.String() {
		t.Errorf("the job counted to %d, and printed %q, and sent %q", last, printed, c)
	}
}

// newOwner returns a state folder of its own, and what makes commands that use it.
func newOwner(t *testing.T) (home string, command func(args ...string) *exec.Cmd) {
	home = ownHome(t, filepath.Join(t.TempDir(), "owner"))
	return home, func(args ...string) *exec.Cmd {
		cmd := runCommand(t)
		cmd.Args, cmd.Env, cmd.Dir = append(cmd.Args[:1], args...), append(cmd.Env, "CLOISTER_HOME="+home), home
		return cmd
	}
}

func TestAPrivateRunnerThatIsKilledComesBack(t *testing.T) {
	needVM(t)
	t.Parallel()
	heard := newCountServer(t)
	home, owner := newOwner(t)
	settings := []string{"--simulate", "--kernel", "stock", "--accel", "tcg", "--allow-map", heard.mapping, "--allow", "tcp://count.test:7"}
	job := succeed(t, owner(slices.Concat([]string{"run", "--detach"}, settings, []string{"--", "python3", "-c", countUntilTold})...))
	t.Cleanup(func() { _ = owner("wait", "--cancel", job).Run() })
	runners := func() []int {
		return slices.DeleteFunc(processesWith("--allow-map="+heard.mapping), isHolder)
	}
	kill := func() {
		all := runners()
		if len(all) != 1 {
			t.Fatalf("the runners with the job's settings are %v", all)
		}
		check(t, syscall.Kill(all[0], syscall.SIGKILL))
		// Its files are closed only when its last thread has ended.
		eventually(func() bool {
			threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", all[0]))
			return len(threads) <= 1 && procFile(all[0], "cmdline") == ""
		})
	}
	heard.await(t, "1\n")
	kill()
	later := heard.wantSilence(t)
	if list := succeed(t, owner("sandbox", "ls")); !strings.Contains(list, "running") {
		t.Errorf("the list is\n%s", list)
	}

	var printed, said transcript
	wait := owner("wait", job, "--out", "result")
	wait.Stdout, wait.Stderr = &printed, &said
	check(t, wait.Start())
	printed.await(t, later)
	kill()
	printed.await(t, fmt.Sprintln(strings.Count(heard.String(), "\n")+3))
	close(heard.enough)
	if err := wait.Wait(); err != nil {
		t.Fatalf("wait: %v: %s", err, &said)
	}
	heard.wantOneCount(t, printed.String(), filepath.Join(home, "result"))
	if !eventually(func() bool { return len(processesWith("--allow-map="+heard.mapping)) == 0 }) {
		t.Error("the runner or the holder stays")
	}
	if left, _ := filepath.Glob(filepath.Join(home, "state", "private-runner", "*.vms")); len(left) > 0 {
		t.Errorf("left behind: %q", left)
	}
}

func TestARestartLosesNothing(t *testing.T) {
	t.Parallel()
	restartUnder(t, 2)
}

// restartUnder kills a runner, and then stops the next, under count sandboxes and a
// detached job that has a connection open and a "wait" attached.
func restartUnder(t *testing.T, count int) {
	needVM(t)
	heard := newCountServer(t)
	vms, memory := strconv.Itoa(count+2), []string{"--memory", "256M", "--disk", "16M"}
	flags := []string{"--cpus", vms, "--memory", "1T", "--drain", "0s", "--allow-map", heard.mapping}
	r := startRunner(t, flags...)
	check(t, r.command("serve", "tenant", "set", "default", "--vms", vms, "--cpus", vms).Run())
	home, owner := newOwner(t)
	must := func(cmd *exec.Cmd) string { t.Helper(); return succeed(t, cmd) }
	there := slices.Concat([]string{"--simulate", "--kernel", "stock", "--host", r.address, "--host-token-file", r.config}, memory)
	var sandboxes []string
	for range count {
		id := must(owner(slices.Concat([]string{"sandbox", "create"}, there, []string{"--", "sh", "-c", "echo started >>starts; exec sleep 9999"})...))
		must(owner("sandbox", "exec", id, "--", "sh", "-c", "echo "+id+" >name"))
		sandboxes = append(sandboxes, id)
	}
	must(owner("sandbox", "pause", sandboxes[0]))
	job := must(owner(slices.Concat([]string{"run", "--detach", "--allow", "tcp://count.test:7"}, there, []string{"--", "python3", "-c", countUntilTold})...))
	var printed, said, attachedSaid transcript
	wait := owner("wait", job, "--out", "result")
	wait.Stdout, wait.Stderr = &printed, &said
	attached := owner(slices.Concat([]string{"run"}, there, []string{"--", "sh", "-c", "echo ready; sleep 9999"})...)
	attached.Stdout, attached.Stderr = &attachedSaid, &attachedSaid
	check(t, wait.Start())
	check(t, attached.Start())
	attachedSaid.await(t, "ready")
	printed.await(t, "3\n")
	usage := func() remote.TenantUsage {
		var all []remote.TenantUsage
		check(t, json.Unmarshal([]byte(must(r.command("serve", "usage", "--json"))), &all))
		return all[0]
	}
	if !eventually(func() bool { return usage().VMs == int64(len(sandboxes)+2) }) {
		t.Fatalf("the usage is %+v", usage())
	}

	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		check(t, r.cmd.Process.Signal(signal))
		_ = r.cmd.Wait()
		if !eventually(func() bool { return len(r.holders()) == len(sandboxes)+1 }) {
			t.Fatalf("after %v, %d VMs are left", signal, len(r.holders()))
		}
		later := heard.wantSilence(t)
		began := time.Now()
		r.serve(t, flags...)
		eventually(func() bool { return bytes.Count(r.log(), []byte(`"vm adopted"`)) == count+1 })
		t.Logf("%v: the next runner had all %d VMs after %v", signal, count+1, time.Since(began))
		printed.await(t, later)
	}
	if _ = attached.Wait(); attached.ProcessState.ExitCode() != 125 {
		t.Errorf("the attached run gives %v: %s", attached.ProcessState, &attachedSaid)
	}
	check(t, r.command("serve", "tenant", "set", "default", "--vms", strconv.Itoa(len(sandboxes)+1)).Run())
	if _, _, stderr := outcome(t, owner(slices.Concat([]string{"run"}, there, []string{"true"})...)); !strings.Contains(stderr, "of its quota") {
		t.Errorf("the adopted VMs leave room in the quota: %s", stderr)
	}

	close(heard.enough)
	if err := wait.Wait(); err != nil {
		t.Fatalf("wait: %v: %s", err, &said)
	}
	heard.wantOneCount(t, printed.String(), filepath.Join(home, "result"))
	if list := must(owner("sandbox", "ls")); strings.Count(list, "paused") != 1 {
		t.Errorf("one sandbox should be paused:\n%s", list)
	}
	must(owner("sandbox", "resume", sandboxes[0]))
	for _, id := range sandboxes {
		if got := must(owner("sandbox", "exec", id, "--", "sh", "-c", "cat starts name; grep -lx sleep /proc/*/comm | wc -l")); got != "started\n"+id+"\n1" {
			t.Errorf("the sandbox %s has %q", id, got)
		}
	}

	// The operator stops everything, and the next runner closes the books.
	check(t, r.cmd.Process.Signal(syscall.SIGTERM))
	check(t, r.cmd.Wait())
	ends := slices.Clone(r.log())
	must(r.command("serve", "end-kept"))
	if !eventually(func() bool { return len(r.holders()) == 0 }) {
		t.Fatal("a VM is left")
	}
	r.serve(t, flags...)
	eventually(func() bool { return bytes.Count(r.log(), []byte(`"vm ended"`)) == len(sandboxes) })
	var kept int64
	for line := range bytes.Lines(append(ends, r.log()...)) {
		var entry struct {
			Msg   string
			Usage remote.TenantUsage
		}
		if check(t, json.Unmarshal(line, &entry)); entry.Msg == "vm ended" {
			kept += entry.Usage.BytesIn
		}
	}
	// The rest is the attached run's, which was sent less than any other.
	if got := usage(); got.VMs != int64(len(sandboxes)+2) || got.BytesIn < kept || got.BytesIn > kept+kept/int64(len(sandboxes)+1) {
		t.Errorf("the kept VMs were sent %d bytes, and the usage is %+v", kept, got)
	}
}

// holders lists the processes that hold r's VMs.
func (r *runnerProcess) holders() []int {
	return processes(func(pid int) bool { return isHolder(pid) && strings.Contains(procFile(pid, "cmdline"), r.root) })
}

func isHolder(pid int) bool {
	return strings.HasPrefix(procFile(pid, "cmdline"), "cloister\x00hold-vm\x00")
}
