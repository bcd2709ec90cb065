package test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"filippo.io/age"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/receipt"
	"github.com/cloister/cloister/launcher"
)

func startSandbox(tb testing.TB, job launcher.Job) *launcher.Sandbox {
	tb.Helper()
	needVM(tb)
	job.Platform = attest.SimSNP
	sandbox, _, err := newClient(tb).Start(tb.Context(), job)
	check(tb, err)
	tb.Cleanup(sandbox.Close)
	return sandbox
}

// shell returns the output of a script that must succeed.
func shell(tb testing.TB, sandbox *launcher.Sandbox, script string) string {
	var out strings.Builder
	result, err := sandbox.Exec(tb.Context(), launcher.Command{Args: []string{"sh", "-c", script}, Stdout: &out, Stderr: &out})
	if err != nil || result.ExitStatus != 0 {
		tb.Errorf("%s: status %d, %v\n%s", script, result.ExitStatus, err, out.String())
	}
	return out.String()
}

const echoServer = `
import os, socket
server = socket.create_server(("127.0.0.1", 7000))
if os.fork() == 0:
    while True:
        with server.accept()[0] as c:
            c.sendall(b"hello")
            c.sendall(c.makefile("rb").read())
`

func TestSandbox(t *testing.T) {
	t.Parallel()
	sandbox, ctx := startSandbox(t, launcher.Job{Limits: launcher.Limits{Memory: 256 << 20}}), t.Context()

	// Neither command can end unless both run at once.
	shell(t, sandbox, "mkfifo pipe")
	var writer sync.WaitGroup
	writer.Go(func() { shell(t, sandbox, "echo through >pipe") })
	if got := shell(t, sandbox, "cat pipe"); got != "through\n" {
		t.Errorf("the pipe gave %q", got)
	}
	writer.Wait()

	// The sandbox outlives a command that is cancelled, or runs out of memory.
	doomed, cancel := context.WithCancel(ctx)
	result, err := sandbox.Exec(doomed, launcher.Command{Args: []string{"yes"}, Stdout: writerFunc(func([]byte) { cancel() })})
	if cancel(); !errors.Is(err, context.Canceled) || result.Outcome != launcher.Canceled {
		t.Errorf("a cancelled command ended as %s, %v", result.Outcome, err)
	}
	shell(t, sandbox, "for i in $(seq 300); do grep -qx yes /proc/*/comm || exit 0; sleep 0.1; done; exit 1")
	if result, err := sandbox.Exec(ctx, launcher.Command{Args: []string{"tail", "/dev/zero"}}); err != nil || result.Outcome != launcher.OutOfMemory {
		t.Errorf("a memory bomb ended as %s, %v", result.Outcome, err)
	}

	// The server speaks first, and answers only when the client has finished.
	if _, err := sandbox.Dial(ctx, 7000); err == nil || !strings.Contains(err.Error(), "refused") {
		t.Errorf("a closed port gives %v", err)
	}
	shell(t, sandbox, "python3 -c '"+echoServer+"'")
	conn, err := sandbox.Dial(ctx, 7000)
	check(t, err)
	noise := make([]byte, 2<<20)
	_, _ = rand.Read(noise)
	_, err = conn.Write(noise)
	check(t, errors.Join(err, conn.(interface{ CloseWrite() error }).CloseWrite()))
	if got, err := io.ReadAll(conn); err != nil || !bytes.Equal(got, append([]byte("hello"), noise...)) {
		t.Errorf("the port gave %d bytes, %v", len(got), err)
	}
	check(t, conn.Close())

	// Finishing does not wait for a command, and the receipt has that one too.
	started := make(chan struct{})
	writer.Go(func() {
		_, _ = sandbox.Exec(ctx, launcher.Command{Args: []string{"sleep", "1000"}, Started: func(launcher.Result) { close(started) }})
	})
	<-started
	result, err = sandbox.Finish(ctx, launcher.Collection{Receipt: true})
	check(t, err)
	writer.Wait()
	signed, _, err := receipt.Open(result.Receipt)
	check(t, err)
	var details []string
	for _, step := range signed.Later {
		detail, _ := result.Disclosure.Openings.Open(step.Detail)
		details = append(details, step.Kind+" "+detail)
	}
	for _, want := range []string{"mkfifo pipe", "cat pipe", `["yes"]`, `"outcome":"out_of_memory"`, `forward {"port":7000}`, `["sleep","1000"]`} {
		if all := strings.Join(details, "\n"); len(details) != 9 || !strings.Contains(all, want) {
			t.Fatalf("the receipt lacks %s, or has not 9 steps:\n%s", want, all)
		}
	}
	if _, err := sandbox.Exec(ctx, launcher.Command{Args: []string{"true"}}); err == nil || !strings.Contains(err.Error(), "finished") {
		t.Errorf("a command after the receipt gives %v", err)
	}
}

type writerFunc func([]byte)

func (f writerFunc) Write(p []byte) (int, error) {
	f(p)
	return len(p), nil
}

func TestASealedSandboxShowsNothing(t *testing.T) {
	t.Parallel()
	identity, err := age.GenerateX25519Identity()
	check(t, err)
	sandbox := startSandbox(t, launcher.Job{Recipients: []string{identity.Recipient().String()}, Limits: launcher.Limits{Timeout: time.Minute}})
	ctx, dir := t.Context(), t.TempDir()

	var out strings.Builder
	result, err := sandbox.Exec(ctx, launcher.Command{Args: []string{"sh", "-c", "echo " + canary + " | tee f; exit 42"}, Stdout: &out, Stderr: &out})
	if err != nil || out.Len() > 0 || result.ExitStatus == 42 || result.ExitStatus == 0 || result.Usage.CPUMillis > 0 {
		t.Errorf("a command showed %q, %+v, %v", out.String(), result, err)
	}
	_, dialErr := sandbox.Dial(ctx, 80)
	_, terminalErr := sandbox.Exec(ctx, launcher.Command{Args: []string{"cat", "f"}, Terminal: new(launcher.Terminal)})
	_, checkpointErr := sandbox.Checkpoint(ctx)
	for name, err := range map[string]error{"copy": sandbox.CopyOut(ctx, "f", dir), "checkpoint": checkpointErr, "port": dialErr, "terminal": terminalErr} {
		if _, ok := errors.AsType[*launcher.RefusedError](err); !ok {
			t.Errorf("%s: got %v, want a refusal", name, err)
		}
	}

	_, err = sandbox.Finish(ctx, launcher.Collection{OutDir: dir})
	check(t, err)
	sealed, err := os.ReadFile(filepath.Join(dir, receipt.SealedName))
	check(t, err)
	opened, err := age.Decrypt(bytes.NewReader(sealed), identity)
	check(t, err)
	if archive, err := io.ReadAll(opened); err != nil || !bytes.Contains(archive, []byte(canary+"\n")) {
		t.Errorf("the recipient does not get the command's output: %v", err)
	}
}
