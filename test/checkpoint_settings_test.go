package test

import (
	"bufio"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// A sandbox with an image of its own, a credential and a written policy, by the command line alone.
func TestCheckpointKeepsImageAndCredential(t *testing.T) {
	needVM(t)
	t.Parallel()
	u, token, dir := startUpstreams(t), "sk-"+rand.Text(), t.TempDir()
	writeIn(t, dir, "app/fetch.py", fetchEach)
	image, home := buildImage(t, dir, "--copy", "app").RootHash, "CLOISTER_HOME="+ownHome(t, t.TempDir())
	try := func(args ...string) (status int, stdout, stderr string) {
		cmd := commandIn(t, dir, args...)
		cmd.Env = append(cmd.Env, home)
		return outcome(t, cmd)
	}
	must := func(args ...string) string {
		t.Helper()
		status, stdout, stderr := try(args...)
		if status != 0 {
			t.Fatalf("%q: status %d\n%s", args, status, stderr)
		}
		return strings.TrimSpace(stdout)
	}
	create := func(args ...[]string) string {
		t.Helper()
		id := must(append([]string{"sandbox", "create"}, slices.Concat(args...)...)...)
		t.Cleanup(func() { // when the test's context has ended
			rm := exec.Command(filepath.Join(binDir, "cloister"), "sandbox", "rm", id)
			rm.Env = append(os.Environ(), home)
			_ = rm.Run()
		})
		return id
	}
	secret, route := []string{"--secret", "key=@" + savedFile(t, []byte(token))}, u.flags(map[string]string{"api.test:443": u.https})[2:]
	job := slices.Concat(secret, []string{"--simulate", "--image", image, "--writable", "/app", "--trust-root", u.root, "--allow", "api.test", "--credential", "key=api.test"})
	policy := writeIn(t, dir, "policy.yaml", must(append([]string{"policy", "init", "--restore"}, job...)...))
	must("policy", "test", policy)

	first := create(job, route, []string{"--policy", policy})
	must("sandbox", "exec", first, "--", "sh", "-c", "echo saved >/app/note")
	saved := must("sandbox", "checkpoint", first)
	must("sandbox", "rm", first)
	must("image", "rm", image) // the checkpoint has only the name of /app/fetch.py

	from := []string{"sandbox", "create", "--from", saved}
	for want, args := range map[string][]string{
		"give --secret key=@FILE again":      nil,
		"would let the workload read the se": append([]string{"--allow", "api.test"}, secret...),
	} {
		if status, _, stderr := try(append(from, args...)...); status != 125 || !strings.Contains(stderr, want) {
			t.Errorf("%q: status %d\n%s", args, status, stderr)
		}
	}
	second := create(from[2:], secret, route)
	got := must("sandbox", "exec", second, "--", "sh", "-c", "cat /app/note /run/secrets/key; python3 /app/fetch.py https://api.test/")
	requireAll(t, "the output", got, "saved\ncloister-placeholder-key", "hello from api.test")
	must("sandbox", "checkpoint", "rm", saved)
	if kept, _ := filepath.Glob(strings.TrimPrefix(home, "CLOISTER_HOME=") + "/state/checkpoint-images/*"); len(kept) != 1 {
		t.Errorf("a sandbox that can still make a checkpoint is left with the images %q", kept)
	}
	if !strings.Contains(u.heard.String(), "Bearer "+token) {
		t.Error("the credential did not arrive")
	}

	// The same sandbox serves to try "sandbox forward".
	must("sandbox", "exec", second, "--", "python3", "-c", echoServer)
	forward := commandIn(t, dir, "sandbox", "forward", second, "0:7000")
	forward.Env = append(forward.Env, home)
	pipe, err := forward.StdoutPipe()
	check(t, errors.Join(err, forward.Start()))
	address, err := bufio.NewReader(pipe).ReadString('\n')
	check(t, err)
	for range 2 {
		conn, err := net.Dial("tcp", strings.TrimSpace(address))
		check(t, err)
		_, err = io.WriteString(conn, " there")
		check(t, errors.Join(err, conn.(*net.TCPConn).CloseWrite()))
		if got, err := io.ReadAll(conn); err != nil || string(got) != "hello there" {
			t.Errorf("the port gave %q, %v", got, err)
		}
		check(t, conn.Close())
	}
	check(t, forward.Process.Signal(os.Interrupt))
	if _ = forward.Wait(); forward.ProcessState.ExitCode() != 130 {
		t.Errorf("Ctrl-C ended it with %v", forward.ProcessState)
	}
	must("sandbox", "exec", second, "true")
}
