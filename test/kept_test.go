package test

import (
	"context"
	"crypto/ed25519"
	"encoding/json"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host"
)

// ownHome is a CLOISTER_HOME with the shared cache and a state folder of its own.
func ownHome(tb testing.TB, dir string) string {
	check(tb, errors.Join(os.MkdirAll(dir, 0o700), os.Symlink(filepath.Join(sharedHome(tb), "cache"), filepath.Join(dir, "cache"))))
	return dir
}

// TestKept runs the scripts whose VMs outlive a command.
func TestKept(t *testing.T) {
	needVM(t)
	t.Parallel()
	testscript.Run(t, keptParams(t, "testdata/kept"))
}

// keptParams adds two commands. "keep NAME" sets a variable to the id just printed,
// and removes that VM when the script ends. "remember NAME" only sets the variable.
func keptParams(t *testing.T, dir string) testscript.Params {
	params := vmParams(t, dir)
	setup := params.Setup
	params.Setup = func(env *testscript.Env) error {
		err := setup(env)
		env.Setenv("CLOISTER_HOME", ownHome(t, filepath.Join(env.WorkDir, ".home")))
		return err
	}
	params.Cmds["keep"] = func(ts *testscript.TestScript, _ bool, args []string) {
		id := strings.TrimSpace(ts.ReadFile("stdout"))
		ts.Setenv(args[0], id)
		ts.Defer(func() { _ = ts.Exec("cloister", "sandbox", "rm", "--discard", id) })
	}
	params.Cmds["remember"] = func(ts *testscript.TestScript, _ bool, args []string) {
		ts.Setenv(args[0], strings.TrimSpace(ts.ReadFile("stdout")))
	}
	return params
}

// A keeper holds one VM in this process.
type keeper struct {
	host.Local
	spec host.Spec
	vm   host.VM
}

func newKeeper(t *testing.T) (*launcher.Client, *keeper) {
	client, k := newClient(t), &keeper{Local: localHost(t)}
	client.Dirs.State = t.TempDir()
	client.Runner, k.SimulatorDir = k, client.Dirs.Simulator()
	return client, k
}

func (k *keeper) Launch(ctx context.Context, spec host.Spec) (_ host.VM, err error) {
	k.spec = spec
	if k.vm, err = k.Local.Launch(ctx, spec); err != nil {
		return nil, err
	}
	return k.Find(ctx, "")
}

func (k *keeper) Keep(context.Context, host.VM, time.Duration) (string, error) { return "it", nil }

func (k *keeper) Find(context.Context, string) (host.VM, error) {
	life, end := context.WithCancel(context.Background())
	return heldVM{k.vm, life, end}, nil
}

func (k *keeper) Remove(context.Context, string) error {
	if k.vm != nil {
		k.vm.Destroy()
	}
	return nil
}

type heldVM struct {
	host.VM
	life context.Context
	end  func()
}

func (v heldVM) Destroy() { v.end() }

func (v heldVM) Dial() (net.Conn, error) {
	conn, err := v.VM.Dial()
	if err == nil {
		context.AfterFunc(v.life, func() { _, _ = conn.Close(), conn.SetDeadline(time.Now()) })
	}
	return conn, err
}

// approach sends job to the agent of vm under key, and returns the agent's answer.
func approach(t *testing.T, vm host.VM, key ed25519.PrivateKey, job wire.Job) error {
	conn, _, err := greet(vm, key)
	check(t, err)
	check(t, conn.Send(&job))
	return conn.Receive(new(wire.Started))
}

func TestOnlyItsOwnerReturnsToOnlyThatGuest(t *testing.T) {
	needVM(t)
	t.Parallel()
	client, k := newKeeper(t)
	defer func() { _ = k.Remove(t.Context(), "") }()
	id, _, err := client.Detach(t.Context(), launcher.Job{Platform: attest.SimSNP, Command: []string{"echo", canary}})
	check(t, err)

	var ticket struct {
		Manifest  []byte
		OwnerSeed manifest.Bytes32 `json:"owner_seed"`
	}
	data, err := os.ReadFile(filepath.Join(client.Dirs.State, "kept", id+".json"))
	check(t, errors.Join(err, json.Unmarshal(data, &ticket)))
	owner, stranger := ed25519.NewKeyFromSeed(ticket.OwnerSeed[:]), ed25519.NewKeyFromSeed(make([]byte, 32))
	wantAnswer := func(vm host.VM, key ed25519.PrivateKey, mode wire.Mode, want string) {
		t.Helper()
		if err := approach(t, vm, key, wire.Job{Manifest: ticket.Manifest, Mode: mode}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("mode %q: got %v, want %q", mode, err, want)
		}
	}
	wantAnswer(k.vm, stranger, wire.Resume, "owner key")
	wantAnswer(k.vm, owner, "", "run its manifest already")
	wantAnswer(k.vm, owner, wire.Sandbox, "run its manifest already")

	// The twin has the same measurement and manifest, and passes the policy.
	genuine := k.vm
	defer genuine.Destroy()
	k.vm, err = k.Local.Launch(t.Context(), k.spec)
	check(t, err)
	result, err := client.Wait(t.Context(), id, launcher.Collection{})
	wantRefused(t, result, err, "guest_key")

	// Nor can the owner make a sandbox of a manifest that is not interactive.
	wantAnswer(k.vm, owner, wire.Sandbox, "does not allow further commands")
	k.vm.Destroy()

	k.vm = genuine
	var stdout strings.Builder
	if result, err := client.Wait(t.Context(), id, launcher.Collection{Stdout: &stdout}); err != nil || stdout.String() != canary+"\n" {
		t.Errorf("the real guest gives %q, %+v, %v", stdout.String(), result, err)
	}
}
