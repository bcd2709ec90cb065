package test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"filippo.io/age"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/policies"
)

// A shelvingHost stores checkpoints, and loses the rest of one once it is full.
type shelvingHost struct {
	host.Local
	host.Folder
	full bool
}

func (h *shelvingHost) Shelf() host.Shelf { return h }

func (h *shelvingHost) Put(ctx context.Context, digest manifest.Bytes32, size int64, content io.Reader) error {
	if h.full {
		content = io.LimitReader(content, size/2)
	}
	return h.Folder.Put(ctx, digest, size, content)
}

func wantRefusalWith(t *testing.T, what string, err error, text string) {
	t.Helper()
	if _, ok := errors.AsType[*launcher.RefusedError](err); !ok || !strings.Contains(err.Error(), text) {
		t.Errorf("%s: got %v, want a refusal with %q", what, err, text)
	}
}

// dataOwner serves a broker that has one secret.
func dataOwner(t *testing.T, name, policy string) *keys.Client {
	home := keys.Home{Dir: t.TempDir()}
	_, err := home.Init(t.Context())
	check(t, err)
	server, err := home.Open(t.Context(), keys.Options{})
	check(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	done := make(chan error)
	go func() { done <- server.Serve(t.Context(), listener, nil) }()
	t.Cleanup(func() { check(t, errors.Join(<-done, server.Close())) })
	token, err := keys.ReadToken(filepath.Join(home.Dir, "operator.token"))
	check(t, err)
	operator, err := keys.Connect(listener.Addr().String(), token)
	check(t, err)
	token, _, err = operator.CreateToken(t.Context(), keys.Token{Scopes: []keys.Scope{keys.ScopeAdmin}})
	check(t, errors.Join(err, operator.Close()))
	admin, err := keys.Connect(listener.Addr().String(), token)
	check(t, err)
	t.Cleanup(func() { check(t, admin.Close()) })
	_, err = admin.Put(t.Context(), name, []byte("canary"), []byte(policy))
	check(t, err)
	return admin
}

// shuttle keeps 20 files on the move, so that only a checkpoint of one moment has each once.
const shuttle = `
import os
os.mkdir("a"); os.mkdir("z")
for i in range(20): open(f"a/{i}", "w").close()
if os.fork() == 0:
    while True:
        for old, new in "az", "za":
            for i in range(20): os.rename(f"{old}/{i}", f"{new}/{i}")
`

func TestCheckpointKeepsItsSecretsTerms(t *testing.T) {
	needVM(t)
	t.Parallel()
	ctx, client := t.Context(), newClient(t)
	runner := &shelvingHost{Local: localHost(t), Folder: host.Folder(t.TempDir())}
	roots, err := os.ReadFile(filepath.Join(client.Dirs.Simulator(), "roots.pem"))
	check(t, err)
	client.Runner = runner
	policy := func(terms string) string {
		return anyGuestOf(roots, "{image: any, command: any, limits: any, secrets: any, interactive: true, recipients: any"+terms+"}")
	}
	broker, another := dataOwner(t, "salt", policy("")), dataOwner(t, "pepper", policy(", restore: true"))
	reader, err := age.GenerateX25519Identity()
	check(t, err)
	own, err := policies.Parse("own", []byte(policy(", restore: true")))
	check(t, err)
	first, _, err := client.Start(ctx, launcher.Job{
		Platform: attest.SimSNP, Policy: own, Secrets: []launcher.Secret{{Name: "salt", Broker: broker}, {Name: "pepper", Broker: another}},
		Recipients: []string{reader.Recipient().String()},
	})
	check(t, err)
	defer first.Close()
	shell(t, first, "cp /run/secrets/salt kept; python3 -c '"+shuttle+"'")
	old, err := first.Checkpoint(ctx)
	check(t, err)
	latest, err := first.Checkpoint(ctx)
	check(t, err)
	t.Cleanup(func() { _, _ = client.ForgetCheckpoint(old.ID), client.ForgetCheckpoint(latest.ID) })
	if latest.Size < 64<<10 || len(latest.Lineage) != 2 {
		t.Errorf("got %+v, want it padded and with both secrets in its lineage", latest)
	}
	runner.full = true
	if _, err := first.Checkpoint(ctx); !errors.Is(err, host.ErrNotAsNamed) {
		t.Errorf("a checkpoint that was half stored: %v", err)
	}
	runner.full = false
	first.Close()

	restore := func(from launcher.Origin, job launcher.Job) (*launcher.Sandbox, error) {
		from.Brokers, job.From, job.Platform = []keys.Releaser{broker, another}, &from, attest.SimSNP
		sandbox, _, err := client.Start(ctx, job)
		if err == nil {
			t.Cleanup(sandbox.Close)
		}
		return sandbox, err
	}
	bare, sealed := launcher.Origin{Checkpoint: latest.ID, FilesOnly: true}, launcher.Job{Recipients: []string{reader.Recipient().String()}}
	_, err = restore(bare, sealed)
	wantRefusalWith(t, "a policy without restore", err, "starts from a checkpoint")
	check(t, broker.SetPolicy(ctx, "salt", []byte(policy(", restore: true"))))
	if _, err := restore(bare, launcher.Job{}); err == nil || !strings.Contains(err.Error(), "recipients must be") {
		t.Errorf("unsealed: %v", err)
	}

	// The owner edits its own record, to leave the broker and the sealing out.
	stubPath := filepath.Join(client.Dirs.State, "checkpoints", latest.ID+".json")
	stub, err := os.ReadFile(stubPath)
	check(t, err)
	edited := strings.NewReplacer(`"lineage"`, `"x"`, `"recipients"`, `"y"`).Replace(string(stub))
	check(t, os.WriteFile(stubPath, []byte(edited), 0o600))
	_, err = restore(bare, launcher.Job{})
	wantRefusalWith(t, "a false lineage", err, "does not open")

	// With that record gone, only the broker knows of the latest.
	check(t, os.Remove(stubPath))
	_, err = restore(launcher.Origin{Checkpoint: old.ID}, launcher.Job{})
	wantRefusalWith(t, "an older one", err, "the broker knows of a later checkpoint")
	check(t, os.WriteFile(stubPath, stub, 0o600))

	// A sandbox that never asks for the secret still passes its terms on.
	second, err := restore(bare, sealed)
	check(t, err)
	shell(t, second, "grep -q canary kept && test ! -e /run/secrets/salt && test $(ls -d a/* z/* 2>/dev/null | wc -l) = 20")
	_, _, err = client.Fork(ctx, second, launcher.Job{
		Platform: attest.SimSNP, From: &launcher.Origin{FilesOnly: true}, Recipients: sealed.Recipients,
		Network: launcher.Network{Allow: []manifest.Egress{{Host: "example.invalid", Port: 443}}},
	})
	wantRefusalWith(t, "a fork with egress", err, "example.invalid")

	var log bytes.Buffer
	check(t, broker.ExportLog(ctx, &log))
	var logged []string
	for line := range strings.Lines(log.String()) {
		var e keys.Entry
		if json.Unmarshal([]byte(line), &e) == nil && e.Checkpoint.Version > 0 && e.Outcome == "ok" {
			logged = append(logged, e.Action)
		}
	}
	const made = "record_checkpoint"
	if want := []string{made, made, "release", made}; !slices.Equal(logged, want) {
		t.Errorf("the log has %q, want %q", logged, want)
	}
}

func TestSandboxOutputLimitAndBrokenCopies(t *testing.T) {
	t.Parallel()
	sandbox := startSandbox(t, launcher.Job{Limits: launcher.Limits{Output: 1000, Disk: 4 << 20}})
	ctx, dir := t.Context(), t.TempDir()
	shell(t, sandbox, "head -c 400 /dev/zero | tee file; head -c 3500000 /dev/zero > filler")
	check(t, sandbox.CopyOut(ctx, "file", dir))
	if err := sandbox.CopyOut(ctx, "file", t.TempDir()); err == nil || !strings.Contains(err.Error(), "--max-output") {
		t.Errorf("a copy past the limit: %v", err)
	}
	var out bytes.Buffer
	_, err := sandbox.Exec(ctx, launcher.Command{Args: []string{"cat", "file"}, Stdout: &out})
	if check(t, err); out.Len() != 200 {
		t.Errorf("a later command wrote %d bytes, want the 200 that were left", out.Len())
	}
	check(t, os.WriteFile(filepath.Join(dir, "large"), make([]byte, 2<<20), 0o600))
	if sandbox.CopyIn(ctx, dir, "copy") == nil {
		t.Error("a copy fits on a full disk")
	}
	result, err := sandbox.Finish(ctx, launcher.Collection{Receipt: true})
	check(t, err)
	for _, o := range result.Disclosure.Openings {
		if bytes.Contains(o.Value, []byte(`"tree":`)) && bytes.Contains(o.Value, []byte(`"incomplete":true`)) {
			return
		}
	}
	t.Error("the receipt does not tell of the copy that broke off")
}

func TestCheckpointMovesBetweenRunners(t *testing.T) {
	needVM(t)
	t.Parallel()
	a, b, home := startRunner(t), startRunner(t), ownHome(t, t.TempDir())
	sandbox := func(args ...string) string {
		t.Helper()
		var said strings.Builder
		cmd := exec.CommandContext(t.Context(), filepath.Join(binDir, "cloister"), append([]string{"sandbox"}, args...)...)
		cmd.Env, cmd.Stderr = append(os.Environ(), "CLOISTER_HOME="+home), &said
		out, err := cmd.Output()
		if err != nil {
			t.Fatalf("%q: %v\n%s", args, err, said.String())
		}
		return strings.TrimSpace(string(out))
	}
	stored := func() []string {
		names, err := filepath.Glob(filepath.Join(filepath.Dir(a.config), "checkpoints", "*", "*"))
		check(t, err)
		return names
	}
	first := sandbox("create", "--simulate", "--kernel", "stock", "--host", a.address, "--host-token-file", a.config)
	sandbox("exec", first, "--", "sh", "-c", "head -c 300000 /dev/urandom > file; cksum file > sum")
	saved := sandbox("checkpoint", first)
	sandbox("rm", first)
	if names := stored(); len(names) != 1 {
		t.Fatalf("the first runner has %q", names)
	}
	second := sandbox("create", "--from", saved, "--host", b.address, "--host-token-file", b.config)
	sandbox("exec", sandbox("fork", second), "--", "sh", "-c", "cksum file | cmp - sum")
	if launches := bytes.Count(b.log(), []byte(`"operation":"keep"`)); launches != 2 {
		t.Errorf("the second runner keeps %d VMs, want the restored one and its fork", launches)
	}
	if sandbox("checkpoint", "rm", saved); len(stored()) != 0 {
		t.Error("the first runner still has the checkpoint")
	}
}
