package test

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher"
)

// awaitNo is a script that fails if a program is still running after a while.
func awaitNo(program string) string {
	return "for i in $(seq 600); do grep -qsx " + program + " /proc/[0-9]*/comm || exit 0; usleep 100000; done; exit 1"
}

func wantCause(t *testing.T, what string, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("%s: got %v, want an error with %q", what, err, text)
	}
}

// deafServer neither reads nor closes.
const deafServer = `
import os, socket, time
server = socket.create_server(("127.0.0.1", 7000), backlog=1024)
if os.fork() == 0:
    time.sleep(9999)
`

func TestRequestsThatAreGivenUpHoldNothing(t *testing.T) {
	t.Parallel()
	needVM(t)
	// A transfer whose name is in stall waits, until the channel is closed.
	var stall sync.Map
	stalled := make(chan struct{})
	client, ctx := newClient(t), t.Context()
	client.Progress = func(what string, done, _ int64) {
		if release, ok := stall.Load(what); ok && done > 0 {
			stall.Delete(what)
			stalled <- struct{}{}
			<-release.(chan struct{})
		}
	}
	sandbox, _, err := client.Start(ctx, launcher.Job{Platform: attest.SimSNP})
	check(t, err)
	defer sandbox.Close()

	t.Log("all commands that the limit allows run at once, and end with their callers")
	var started, ended sync.WaitGroup
	doomed, cancel := context.WithCancel(ctx)
	for range wire.MaxRequests {
		started.Add(1)
		ended.Go(func() {
			begin := sync.OnceFunc(started.Done)
			defer begin()
			_, err := sandbox.Exec(doomed, launcher.Command{Args: []string{"sleep", "9999"}, Started: func(launcher.Result) { begin() }})
			if !errors.Is(err, context.Canceled) {
				t.Errorf("one of many commands: %v", err)
			}
		})
	}
	started.Wait()
	_, err = sandbox.Exec(ctx, launcher.Command{Args: []string{"true"}})
	wantCause(t, "one more", err, "256 commands")
	cancel()
	ended.Wait()
	if !eventually(func() bool { _, err := sandbox.Exec(ctx, launcher.Command{Args: []string{"true"}}); return err == nil }) {
		t.Fatal("the sandbox stays full")
	}
	shell(t, sandbox, awaitNo("sleep"))

	t.Log("a connection that was closed is freed, and one that is half closed gives way")
	shell(t, sandbox, "python3 -c '"+deafServer+"'")
	closed, err := sandbox.Dial(ctx, 7000)
	check(t, err)
	check(t, closed.Close())
	// Until the agent closes its socket to that port, the socket has an inode.
	shell(t, sandbox, "for i in $(seq 600); do awk '$3 ~ /:1B58/ && $10 != 0 {exit 1}' /proc/net/tcp && exit 0; usleep 100000; done; exit 1")
	for range wire.MaxRequests {
		conn, err := sandbox.Dial(ctx, 7000)
		check(t, err)
		check(t, conn.(interface{ CloseWrite() error }).CloseWrite())
	}
	shell(t, sandbox, "head -c 8M /dev/zero >/out/big")

	// stalling starts a transfer that stops half way, and returns how to let it go on.
	stalling := func(what string, transfer func() error) func() error {
		release, result := make(chan struct{}), make(chan error, 1)
		stall.Store(what, release)
		go func() { result <- transfer() }()
		<-stalled
		return func() error { close(release); return <-result }
	}
	finish := func(dir string) error {
		_, err := sandbox.Finish(ctx, launcher.Collection{OutDir: dir})
		return err
	}

	t.Log("a retry takes over from a collection that has stalled, and what is cut short hears why")
	copying := stalling("receiving /out/big", func() error { return sandbox.CopyOut(ctx, "/out/big", t.TempDir()) })
	collecting := stalling("receiving /out", func() error { return finish(t.TempDir()) })
	dir := t.TempDir()
	check(t, finish(dir))
	if info, err := os.Stat(filepath.Join(dir, "big")); err != nil || info.Size() != 8<<20 {
		t.Errorf("the retry saved %v, %v", info, err)
	}
	wantCause(t, "the copy", copying(), "the sandbox is finished")
	wantCause(t, "the first collection", collecting(), "had stalled")
}

// A sandboxUser runs commands on the sandboxes that it keeps on one runner.
type sandboxUser struct {
	t      *testing.T
	runner *runnerProcess
	home   string
}

func (o sandboxUser) command(args ...string) (*exec.Cmd, *transcript) {
	cmd, said := runCommand(o.t), new(transcript)
	cmd.Args, cmd.Stdout, cmd.Stderr = append(cmd.Args[:1], args...), said, said
	cmd.Env, cmd.Dir = append(cmd.Env, "CLOISTER_HOME="+o.home), o.t.TempDir()
	return cmd, said
}

func (o sandboxUser) start(args ...string) (*exec.Cmd, *transcript) {
	cmd, said := o.command(args...)
	check(o.t, cmd.Start())
	return cmd, said
}

func (o sandboxUser) want(status int, text string, args ...string) {
	o.t.Helper()
	cmd, said := o.command(args...)
	if _ = cmd.Run(); cmd.ProcessState.ExitCode() != status || !strings.Contains(said.String(), text) {
		o.t.Errorf("%q: want status %d and %q, got %v:\n%s", args, status, text, cmd.ProcessState, said)
	}
}

func (o sandboxUser) create(args ...string) string {
	cmd, said := o.command(append([]string{"sandbox", "create", "--simulate", "--kernel", "stock", "--host", o.runner.address, "--host-token-file", o.runner.config}, args...)...)
	cmd.Stdout = nil
	out, err := cmd.Output()
	if err != nil {
		o.t.Fatalf("%v\n%s", err, said)
	}
	return strings.TrimSpace(string(out))
}

func TestASandboxWhoseDiskFailsSaysSo(t *testing.T) {
	needVM(t)
	t.Parallel()
	// No other test has a disk of this size.
	limits := manifest.Limits{Memory: 192 << 20, Disk: 53 << 20}
	sandbox := startSandbox(t, launcher.Job{Limits: launcher.Limits{Memory: limits.Memory, Disk: limits.Disk}})
	shell(t, sandbox, "dd if=/dev/urandom of=file bs=64K count=1 conv=fsync")
	disk := scratchOf(t, strconv.Itoa(os.Getpid()), limits.Scratch())
	if disk == nil {
		t.Fatal("no process holds the scratch disk")
	}
	check(t, errors.Join(disk.Truncate(0), disk.Truncate(limits.Scratch())))
	for _, what := range []string{"the command that meets it", "a later command"} {
		_, err := sandbox.Exec(t.Context(), launcher.Command{Args: []string{"dd", "if=file", "iflag=direct", "bs=64K"}})
		wantCause(t, what, err, "its scratch disk failed")
	}
}

func TestClientsOfARunnerComeAndGo(t *testing.T) {
	needVM(t)
	t.Parallel()
	o := sandboxUser{t, startRunner(t, "--grace", "10m"), ownHome(t, filepath.Join(t.TempDir(), "home"))}
	id := o.create()

	t.Log("many clients are served at once, and their commands end when they are killed")
	clients := map[*exec.Cmd]*transcript{}
	for range 40 {
		cmd, said := o.start("sandbox", "exec", id, "--", "sh", "-c", "echo began; exec sleep 9999")
		clients[cmd] = said
	}
	for _, said := range clients {
		said.await(t, "began")
	}
	for cmd := range clients {
		_, _ = cmd.Process.Kill(), cmd.Wait()
	}
	o.want(0, "", "sandbox", "exec", id, "--", "sh", "-c", awaitNo("sleep"))

	t.Log("those that are attached hear why the sandbox has ended")
	command, commandSaid := o.start("sandbox", "exec", id, "--", "sh", "-c", "echo began; exec sleep 9999")
	forward, forwardSaid := o.start("sandbox", "forward", id, "0:80")
	commandSaid.await(t, "began")
	forwardSaid.await(t, "127.0.0.1:")
	o.want(0, "", "sandbox", "rm", "--discard", id)
	for cmd, said := range map[*exec.Cmd]*transcript{command: commandSaid, forward: forwardSaid} {
		if _ = cmd.Wait(); cmd.ProcessState.ExitCode() != 125 || !strings.Contains(said.String(), "the VM was removed") {
			t.Errorf("%q ended with %v:\n%s", cmd.Args, cmd.ProcessState, said)
		}
	}
}
