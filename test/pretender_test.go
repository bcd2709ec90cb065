package test

import (
	"context"
	"crypto/ed25519"
	"crypto/sha256"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/receipt"
	"github.com/cloister/cloister/attest/sim"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host"
)

// A pretender is a Runner and its VM, with a function in place of the guest.
type pretender struct {
	play func(owner net.Conn, spec host.Spec)

	near, far net.Conn
	playing   sync.WaitGroup
}

func (p *pretender) Launch(_ context.Context, spec host.Spec) (host.VM, error) {
	p.near, p.far = net.Pipe()
	p.playing.Go(func() {
		p.play(p.far, spec)
		_ = p.far.Close()
	})
	return p, nil
}

func (p *pretender) Dial() (net.Conn, error) { return p.near, nil }
func (*pretender) VMM() string               { return "none" }
func (*pretender) Accel() string             { return "none" }

func (p *pretender) Destroy() {
	_ = p.far.Close()
	p.playing.Wait()
}

// A takenGuest is a verified guest whose workload has taken over the kernel, and
// with it the agent's keys.
type takenGuest struct {
	*wire.Conn
	key      ed25519.PrivateKey
	manifest []byte
}

// runTaken runs job against a guest that is honest until the workload starts.
func runTaken(t *testing.T, job launcher.Job, then func(takenGuest)) (*launcher.Result, error) {
	client := newClient(t)
	b, err := client.Bundle(t.Context(), attest.SimSNP)
	check(t, err)
	measurement, err := b.Measurement(string(attest.SimSNP), 1)
	check(t, err)
	authority, err := sim.Open(client.Dirs.Simulator())
	check(t, err)
	client.Runner = &pretender{play: func(owner net.Conn, spec host.Spec) {
		key := newKey()
		secure, keys := tls.Server(owner, tlsConfig(key)), wire.Keys{Signing: manifest.Bytes32(key[ed25519.SeedSize:])}
		_ = secure.Handshake()
		reportData, _ := keys.BindChannel(secure.ConnectionState())
		evidence, _ := authority.Attest(sim.Guest{Platform: spec.Platform, Measurement: measurement.Digest, HostData: spec.Manifest[:]}, reportData)
		conn := wire.NewConn(secure)
		var sent wire.Job
		if errors.Join(conn.Send(&wire.Hello{Version: wire.OwnerVersion, Keys: keys, Evidence: evidence}), conn.Receive(&sent), conn.Receive(new(wire.Begin)), conn.Send(new(wire.Started))) == nil {
			then(takenGuest{conn, key, sent.Manifest})
		}
	}}
	job.Platform, job.Command = attest.SimSNP, []string{"true"}
	return client.Run(t.Context(), job)
}

// A claim is what a guest says of a run in its account.
type claim struct {
	manifest       []byte
	exit           wire.Exit
	output, stdout string
}

// end reports success with one file in /out, and returns a true statement of that.
func (g takenGuest) end(name string, content io.Reader) claim {
	exit := wire.Exit{Outcome: wire.Exited}
	_ = g.Send(&exit)
	var tree manifest.Tree
	_ = g.SendTree(func(send wire.Visitor) error {
		send = wire.Digesting(&tree, send)
		return errors.Join(send(wire.Entry{Kind: manifest.Folder, Path: "."}, nil), send(wire.Entry{Kind: manifest.File, Path: name, Size: 1 << 20}, content))
	})
	return claim{g.manifest, exit, tree.Sum(), emptyDigest}
}

var emptyDigest = fmt.Sprintf("sha256:%x", sha256.Sum256(nil))

func (g takenGuest) sign(c claim, key ed25519.PrivateKey) {
	d := make(manifest.Disclosure)
	log, _ := json.Marshal(c.exit)
	r := receipt.Receipt{Manifest: c.manifest, Command: c.exit.Public(), Output: d.Commit(c.output)}
	r.Command.Stdout, r.Command.Stderr, r.Command.Log = d.Commit(c.stdout), d.Commit(emptyDigest), d.Commit(string(log))
	envelope, _ := r.Sign(key)
	_ = g.Send(&wire.Account{Receipt: envelope, Openings: d})
}

// lie tells of an honest run, and signs for a changed one.
func lie(change func(*claim)) func(takenGuest) {
	return func(g takenGuest) {
		c := g.end("file", strings.NewReader(strings.Repeat("x", 1<<20)))
		change(&c)
		g.sign(c, g.key)
	}
}

func TestAGuestThatTurnsHostile(t *testing.T) {
	needVM(t)
	t.Parallel()
	whole := func() io.Reader { return strings.NewReader(strings.Repeat("x", 1<<20)) }
	for name, c := range map[string]struct {
		then    func(takenGuest)
		outcome launcher.Outcome
		detail  string
		saved   bool
	}{
		"stays honest": {func(g takenGuest) { g.sign(g.end("file", whole()), g.key) }, launcher.Exited, "", true},
		"signs with another key": {
			func(g takenGuest) { g.sign(g.end("file", whole()), newKey()) }, launcher.Refused, "not signed by the attested key", true,
		},
		"signs for other files":    {lie(func(c *claim) { c.output = "tree-sha256:00" }), launcher.Refused, "differs from what was received", true},
		"signs for other stdout":   {lie(func(c *claim) { c.stdout = "sha256:00" }), launcher.Refused, "differs from what was received", true},
		"signs for another status": {lie(func(c *claim) { c.exit.Code = 1 }), launcher.Refused, "differs from what was received", true},
		"signs for another log":    {lie(func(c *claim) { c.exit.Detail = "x" }), launcher.Refused, "differs from what was received", true},
		"signs for another job":    {lie(func(c *claim) { c.manifest = []byte("{}") }), launcher.Refused, "differs from what was received", true},
		"escapes /out":             {func(g takenGuest) { g.end("../file", whole()) }, launcher.Failed, "not a plain relative path", false},
		"dies in mid-file": {func(g takenGuest) {
			g.end("file", io.MultiReader(io.LimitReader(whole(), 1<<19), iotest.ErrReader(io.ErrClosedPipe)))
		}, launcher.Failed, "stopped unexpectedly", false},
		"invents an outcome":  {func(g takenGuest) { _ = g.Send(&wire.Exit{Outcome: "refused"}) }, launcher.Failed, "unknown outcome", false},
		"ignores its timeout": {func(g takenGuest) { _, _ = g.Next() }, launcher.TimedOut, "timed out after 1s", false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			job := launcher.Job{OutDir: filepath.Join(dir, "out"), Limits: launcher.Limits{Timeout: time.Second}}
			result, _ := runTaken(t, job, c.then)
			if result.Outcome != c.outcome || !strings.Contains(result.Detail, c.detail) {
				t.Errorf("got %s: %q; want %s: %q", result.Outcome, result.Detail, c.outcome, c.detail)
			}
			files, _ := os.ReadDir(job.OutDir)
			if _, err := os.Stat(filepath.Join(dir, "file")); err == nil || (len(files) > 0) != c.saved {
				t.Errorf("saved %v, and outside: %v", files, err)
			}
		})
	}
}

func TestBrokenStdinIsNotTakenForItsEnd(t *testing.T) {
	needVM(t)
	t.Parallel()
	ended := false
	stdin := io.MultiReader(strings.NewReader("half"), iotest.ErrReader(errors.New("disk on fire")))
	_, err := runTaken(t, launcher.Job{Stdin: stdin}, func(g takenGuest) {
		for frame, err := g.Next(); err == nil; frame, err = g.Next() {
			ended = ended || len(frame.Body) == 0
		}
	})
	if ended || err == nil || !strings.Contains(err.Error(), "read stdin: disk on fire") {
		t.Errorf("got %v; the guest was told of an end: %v", err, ended)
	}
}
