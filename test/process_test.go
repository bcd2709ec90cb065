package test

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// A transcript collects output while a test waits for parts of it.
type transcript struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (tr *transcript) Write(p []byte) (int, error) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	return tr.text.Write(p)
}

func (tr *transcript) String() string {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	return tr.text.String()
}

func (tr *transcript) await(t *testing.T, want string) {
	t.Helper()
	if !eventually(func() bool { return strings.Contains(tr.String(), want) }) {
		t.Fatalf("no %q in %q", want, tr)
	}
}

// eventually's limit only keeps a broken test from hanging.
func eventually(condition func() bool) bool {
	for deadline := time.Now().Add(3 * time.Minute); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		if condition() {
			return true
		}
	}
	return false
}

// A job is a "cloister run" in progress, with a folder in which it must leave nothing.
type job struct {
	*exec.Cmd
	transcript
	vmm int
}

func startJob(t *testing.T, stdin io.Reader, args ...string) *job {
	j := &job{Cmd: runCommand(t, append([]string{"--out", "result"}, args...)...)}
	j.Dir, j.Stdin, j.Stdout, j.Stderr = t.TempDir(), stdin, &j.transcript, &j.transcript
	j.Env = append(j.Env, "TMPDIR="+j.Dir, "XDG_RUNTIME_DIR="+j.Dir, "PLANTED="+canary)
	// As a shell would, so that Ctrl-C can be sent to the whole group.
	j.SysProcAttr, j.WaitDelay = &syscall.SysProcAttr{Setpgid: true}, time.Second
	check(t, j.Start())
	if !eventually(func() bool { j.vmm = childRunning(j.Process.Pid, "\x00-accel\x00"); return j.vmm != 0 }) {
		t.Fatalf("no VMM started: %s", &j.transcript)
	}
	return j
}

func procFile(pid int, name string) string {
	data, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name))
	return string(data)
}

// processes lists those of this machine that match.
func processes(match func(pid int) bool) (pids []int) {
	dirs, _ := filepath.Glob("/proc/[0-9]*")
	for _, dir := range dirs {
		if pid, _ := strconv.Atoi(filepath.Base(dir)); match(pid) {
			pids = append(pids, pid)
		}
	}
	return pids
}

func isChild(pid, parent int) bool {
	return strings.Contains(procFile(pid, "status"), fmt.Sprintf("\nPPid:\t%d\n", parent))
}

// childRunning returns a child of parent, or of one of its holders, that has the given argument, or 0.
func childRunning(parent int, argument string) int {
	parents := append(processes(func(pid int) bool { return isChild(pid, parent) && isHolder(pid) }), parent)
	return cmp.Or(processes(func(pid int) bool {
		return slices.ContainsFunc(parents, func(parent int) bool { return isChild(pid, parent) }) && !isHolder(pid) && strings.Contains(procFile(pid, "cmdline"), argument)
	})...)
}

func (j *job) signal(t *testing.T, sig syscall.Signal) { check(t, syscall.Kill(-j.Process.Pid, sig)) }

// wantEnd requires the status, where -1 is death by a signal, and no VM or file left.
func (j *job) wantEnd(t *testing.T, status int) {
	t.Helper()
	_ = j.Wait()
	if got := j.ProcessState.ExitCode(); got != status {
		t.Errorf("exit status %d, want %d: %s", got, status, &j.transcript)
	}
	// An orphan that is dead but not yet reaped has no command line.
	if !eventually(func() bool { return procFile(j.vmm, "cmdline") == "" }) {
		t.Errorf("the VMM, process %d, is still running", j.vmm)
	}
	_ = os.Remove(filepath.Join(j.Dir, "result")) // if empty
	if left, _ := os.ReadDir(j.Dir); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

type endless struct{}

func (endless) Read(p []byte) (int, error) { return len(p), nil }

func TestSignals(t *testing.T) {
	needVM(t)
	t.Parallel()
	for name, test := range map[string]func(*testing.T){
		"reach the workload past input that it does not read": func(t *testing.T) {
			j := startJob(t, endless{}, "-i", "sh", "-c", `trap "echo got USR1" USR1; trap "exit 7" TERM; echo ready; while :; do sleep 0.1; done`)
			j.await(t, "ready")
			j.signal(t, syscall.SIGUSR1)
			j.await(t, "got USR1")
			j.signal(t, syscall.SIGTERM)
			j.wantEnd(t, 7)
		},
		"Ctrl-C ends an ordinary workload": func(t *testing.T) {
			j := startJob(t, nil, "bash", "-c", "sh -c 'echo ready; exec sleep 600'; echo went on")
			j.await(t, "ready")
			j.signal(t, syscall.SIGINT)
			j.wantEnd(t, 130)
		},
		"a second Ctrl-C ends a stubborn one": func(t *testing.T) {
			j := startJob(t, nil, "sh", "-c", `trap "sleep 0.2; echo never" INT; echo ready; while :; do sleep 1; done`)
			j.await(t, "ready")
			j.signal(t, syscall.SIGINT)
			j.await(t, "never")
			j.signal(t, syscall.SIGINT)
			j.wantEnd(t, 130)
		},
		"Ctrl-C during the boot": func(t *testing.T) {
			j := startJob(t, nil, "--cold", "sleep", "600")
			j.signal(t, syscall.SIGINT)
			j.wantEnd(t, 130)
		},
		"SIGKILL": func(t *testing.T) {
			j := startJob(t, nil, "sh", "-c", "echo "+canary+" >/out/file; echo ready; sleep 600")
			j.await(t, "ready")
			j.vmm = childRunning(j.Process.Pid, "\x00-accel\x00") // the first may have made a snapshot
			if status := procFile(j.vmm, "status"); !strings.Contains(status, "Seccomp:\t2") {
				t.Errorf("the VMM has no seccomp filter:\n%s", status)
			}
			if strings.Contains(procFile(j.vmm, "cmdline")+procFile(j.vmm, "environ"), canary) {
				t.Error("the VMM was given the owner's command or environment")
			}
			j.signal(t, syscall.SIGKILL)
			j.wantEnd(t, -1)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t)
		})
	}
}

func TestTerminal(t *testing.T) {
	needVM(t)
	t.Parallel()
	master, slave := openTerminal(t)
	fd := int(master.Fd())
	check(t, unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: 30, Col: 100}))
	before, err := unix.IoctlGetTermios(fd, unix.TCGETS)
	check(t, err)

	cmd := runCommand(t, "-it", "sh", "-c", `trap "stty size" WINCH; trap "exit 9" INT; stty size; read line; printf '[%s]\033[2K' "$line"; while :; do sleep 0.1; done`)
	cmd.Stdin, cmd.Stdout, cmd.Stderr, cmd.Env = slave, slave, slave, append(cmd.Env, "TERM=xterm")
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	check(t, cmd.Start())
	var screen transcript
	go func() { _, _ = io.Copy(&screen, master) }()
	press := func(keys string) {
		_, err := master.WriteString(keys)
		check(t, err)
	}

	screen.await(t, "\r\x1b[Kcloister: starting the VM")
	screen.await(t, "\n30 100\r\n")
	press("typo\x7f\x7f\x7f\x7fé\r")
	screen.await(t, "[é]\x1b[2K")
	check(t, unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: 40, Col: 120}))
	screen.await(t, "40 120")
	press("\x03")
	_ = cmd.Wait()
	if after, _ := unix.IoctlGetTermios(fd, unix.TCGETS); cmd.ProcessState.ExitCode() != 9 || *after != *before {
		t.Errorf("status %v; terminal %+v, was %+v; screen %q", cmd.ProcessState, after, before, &screen)
	}
}

// pass sends size bytes in as a file and takes them out again, half on stdout and
// half as a file. It returns the peak resident memory of cloister itself.
func pass(tb testing.TB, size int64) (peak int64) {
	dir := tb.TempDir()
	check(tb, os.WriteFile(filepath.Join(dir, "data"), nil, 0o644))
	check(tb, os.Truncate(filepath.Join(dir, "data"), size))
	half := fmt.Sprint(size / 2)
	cmd := runCommand(tb, "--disk", fmt.Sprint(size*2), "--in", "data", "--out", "result", "sh", "-c",
		"dd if=data bs=1M iflag=count_bytes count="+half+" status=none; truncate -s "+half+" data; mv data /out")
	var stdout counter
	cmd.Dir, cmd.Stdout = dir, &stdout
	peak = peakMemory(tb, cmd)
	if info, _ := os.Stat(filepath.Join(dir, "result", "data")); info == nil || info.Size()+int64(stdout) != size {
		tb.Fatalf("%d bytes on stdout and %v as a file", stdout, info)
	}
	return peak
}

// peakMemory runs cmd, which must succeed. Its rusage would include that of its QEMU.
func peakMemory(tb testing.TB, cmd *exec.Cmd) (peak int64) {
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	check(tb, cmd.Start())
	done := make(chan error)
	go func() { done <- cmd.Wait() }()
	highWater := regexp.MustCompile(`VmHWM:\s*(\d+)`)
	for {
		select {
		case err := <-done:
			if err != nil || peak == 0 {
				tb.Fatalf("%v, with a peak of %d: %s", err, peak, &stderr)
			}
			return peak
		case <-time.After(20 * time.Millisecond):
			if m := highWater.FindStringSubmatch(procFile(cmd.Process.Pid, "status")); m != nil {
				kib, _ := strconv.ParseInt(m[1], 10, 64)
				peak = kib << 10
			}
		}
	}
}

type counter int64

func (c *counter) Write(p []byte) (int, error) {
	*c += counter(len(p))
	return len(p), nil
}

func TestDataIsStreamed(t *testing.T) {
	needVM(t)
	t.Parallel()
	const size = 128 << 20
	if peak := pass(t, size); peak > size/2 {
		t.Errorf("cloister held %d MiB while %d MiB passed through", peak>>20, size>>20)
	}
}

// processesWith lists those that have a file below dir mapped or in their arguments.
func processesWith(dir string) []int {
	return processes(func(pid int) bool { return strings.Contains(procFile(pid, "cmdline")+procFile(pid, "maps"), dir) })
}
