package test

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"image"
	"image/png"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"filippo.io/age"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/mcp"
)

// mcpCommand is "cloister mcp", or with "wrap" first that subcommand, on the platform under test.
func mcpCommand(tb testing.TB, args ...string) (*exec.Cmd, *transcript) {
	words := []string{"mcp"}
	if len(args) > 0 && args[0] == "wrap" {
		words, args = append(words, "wrap"), args[1:]
	}
	cmd, stderr := runCommand(tb), new(transcript)
	cmd.Args, cmd.Stderr = slices.Concat(cmd.Args[:1], words, platformFlags(), args), stderr
	return cmd, stderr
}

// A model makes calls as an agent's would.
type model struct {
	*sdk.ClientSession
	t *testing.T
	// progress counts the reports of it.
	progress atomic.Int64
}

func connectModel(t *testing.T, transport sdk.Transport, version string) *model {
	t.Helper()
	m := &model{t: t}
	client := sdk.NewClient(&sdk.Implementation{Name: "test"}, &sdk.ClientOptions{
		ProgressNotificationHandler: func(context.Context, *sdk.ProgressNotificationClientRequest) { m.progress.Add(1) },
	})
	var err error
	m.ClientSession, err = client.Connect(t.Context(), transport, &sdk.ClientSessionOptions{ProtocolVersion: version})
	check(t, err)
	t.Cleanup(func() { _ = m.Close() })
	return m
}

func overStdio(cmd *exec.Cmd) sdk.Transport {
	return &sdk.CommandTransport{Command: cmd, TerminateDuration: 3 * time.Minute}
}

// A reply has the fields of every tool's structured result.
type reply struct {
	Sandbox, Checkpoint, Outcome, Stdout, Stderr, Content, Encoding string
	Simulated, Truncated                                            bool
	Allow, Secrets, Denied, Images, Checkpoints                     []string
	Sandboxes, Entries                                              []json.RawMessage
	ExitStatus                                                      int      `json:"exit_status"`
	NextOffset                                                      int      `json:"next_offset"`
	NotShown                                                        []string `json:"images_not_shown"`

	raw  *sdk.CallToolResult
	text string
}

// arguments takes names and values in turn.
func arguments(pairs ...any) map[string]any {
	all := map[string]any{}
	for pair := range slices.Chunk(pairs, 2) {
		all[pair[0].(string)] = pair[1]
	}
	return all
}

func (m *model) try(tool string, pairs ...any) (r reply) {
	m.t.Helper()
	var err error
	r.raw, err = m.CallTool(m.t.Context(), &sdk.CallToolParams{Name: tool, Arguments: arguments(pairs...)})
	check(m.t, err)
	structured, err := json.Marshal(r.raw.StructuredContent)
	check(m.t, errors.Join(err, json.Unmarshal(structured, &r)))
	for _, c := range r.raw.Content {
		if text, ok := c.(*sdk.TextContent); ok {
			r.text += text.Text + "\n"
		}
	}
	if simulated := platformFlags()[0] == "--simulate"; simulated && (!strings.Contains(r.text, "[cloister: simulated") || r.raw.Meta["cloister/simulated"] != true) {
		m.t.Errorf("the result of %s is not labelled: %s", tool, r.text)
	}
	return r
}

func (m *model) must(tool string, pairs ...any) reply {
	m.t.Helper()
	r := m.try(tool, pairs...)
	if r.raw.IsError {
		m.t.Fatalf("%s%v failed: %s", tool, pairs, r.text)
	}
	return r
}

func (m *model) refused(why, tool string, pairs ...any) {
	m.t.Helper()
	if r := m.try(tool, pairs...); !r.raw.IsError || !strings.Contains(r.text, why) {
		m.t.Errorf("%s%v: got %s, want an error with %q", tool, pairs, r.text, why)
	}
}

func (m *model) sh(sandbox, line string) string {
	m.t.Helper()
	return m.must("run_command", "sandbox", sandbox, "command", line).Stdout
}

// begin makes a call in the background, and returns once that has reported progress.
func (m *model) begin(ctx context.Context, tool string, pairs ...any) <-chan error {
	m.t.Helper()
	params, done, before := &sdk.CallToolParams{Name: tool, Arguments: arguments(pairs...)}, make(chan error, 1), m.progress.Load()
	params.SetProgressToken(rand.Text())
	go func() {
		_, err := m.CallTool(ctx, params)
		done <- err
	}()
	if !eventually(func() bool { return m.progress.Load() > before }) {
		m.t.Fatalf("%s reports no progress", tool)
	}
	return done
}

func wantSame[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %#v, want %#v", what, got, want)
	}
}

func vmmOf(cmd *exec.Cmd) int { return childRunning(cmd.Process.Pid, "\x00-accel\x00") }

func TestMCP(t *testing.T) {
	needVM(t)
	t.Parallel()
	u, out, token := startUpstreams(t), t.TempDir(), "sk-"+rand.Text()
	cmd, stderr := mcpCommand(t, slices.Concat(u.flags(map[string]string{"api.test:443 docs.test:443": u.https}), allowFlags("api.test", "docs.test"), []string{
		"--memory", "256M", "--max-sandboxes", "2", "--max-text", "4K", "--out", out,
		"--in", savedFile(t, []byte("fixed")) + ":data.csv:ro", "--in", savedFile(t, []byte("first")) + ":notes",
		"--secret", "salt=@" + savedFile(t, []byte("pepper")), "--secret", "key=@" + savedFile(t, []byte(token)), "--credential", "key=api.test",
	})...)
	m := connectModel(t, overStdio(cmd), "")

	m.refused(`argument "memroy_mb" is unknown`, "create_sandbox", "memroy_mb", 200)
	m.refused(`"evil.test", which is not within`, "create_sandbox", "allow", []string{"evil.test"})
	made := m.must("create_sandbox", "allow", []string{"GET docs.test/public"})
	id := made.Sandbox

	t.Log("the narrower terms hold in the guest")
	wantSame(t, "the secrets, without the credential's host", m.sh(id, "ls /run/secrets"), "salt\n")
	r := m.must("run_code", "sandbox", id, "code", `
import urllib.request
for url in "docs.test/public", "docs.test/private", "api.test":
    try: print(urllib.request.urlopen("https://" + url).status)
    except OSError: print("no")`)
	if r.Stdout != "200\nno\nno\n" || !strings.Contains(fmt.Sprint(r.Denied), "docs.test:443/private") || strings.Contains(u.heard.String(), "api.test") {
		t.Errorf("the network gave %s", r.text)
	}

	mcpOutput(t, m, id)
	mcpFiles(t, m, id)

	t.Log("a cancelled call ends its processes")
	ctx, cancel := context.WithCancel(t.Context())
	done := m.begin(ctx, "run_command", "sandbox", id, "command", "touch began; exec sleep 9999")
	m.sh(id, "until [ -e began ]; do sleep 0.1; done")
	if cancel(); !errors.Is(<-done, context.Canceled) {
		t.Error("the call was not cancelled")
	}
	m.sh(id, "for i in $(seq 600); do grep -qx sleep /proc/*/comm || exit 0; busybox usleep 100000; done; exit 1")

	t.Log("a checkpoint keeps its sandbox's terms")
	m.sh(id, "echo second >notes; echo kept >/out/result")
	saved := m.must("checkpoint_sandbox", "sandbox", id).Checkpoint
	m.refused("not within", "create_sandbox", "checkpoint", saved, "allow", []string{"docs.test"})
	m.refused(`"secrets" has "key"`, "create_sandbox", "checkpoint", saved, "secrets", []string{"key"})
	again := m.must("create_sandbox", "checkpoint", saved, "allow", []string{}, "secrets", []string{}).Sandbox
	r = m.must("run_command", "sandbox", again, "command", "cat notes; ls /run/secrets; echo x >data.csv || echo read-only; getent hosts docs.test || echo offline")
	if r.Stdout != "second\nread-only\noffline\n" || len(r.Images) > 0 {
		t.Errorf("the restored sandbox gave %s", r.text)
	}
	m.refused("allows 2 sandboxes", "create_sandbox")

	t.Log("the receipt verifies, and the operator has it too")
	r = m.must("get_receipt", "sandbox", id)
	receipt := r.raw.Content[1].(*sdk.EmbeddedResource).Resource.Text
	verify := runCommand(t)
	verify.Args = append(verify.Args[:1], "verify", "--simulate", "--any-outcome", savedFile(t, []byte(receipt)))
	if said, err := verify.CombinedOutput(); err != nil {
		t.Errorf("verify: %v\n%s", err, said)
	}
	m.refused("has given its receipt", "run_command", "sandbox", id, "command", "true")
	m.must("destroy_sandbox", "sandbox", id)
	m.refused("none of this session's", "list_files", "sandbox", id)

	t.Log("what is left goes with the client")
	vmm := vmmOf(cmd)
	if err := m.Close(); err != nil || vmm == 0 || procFile(vmm, "cmdline") != "" {
		t.Errorf("the server ended with %v, and its VMM was %d\n%s", err, vmm, stderr)
	}
	if _, err := os.Stat(filepath.Join(sharedHome(t), "state", "checkpoints", saved+".json")); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the checkpoint is still there: %v", err)
	}
	for name, want := range map[string]string{id + "/receipt.json": receipt, id + "/out/result": "kept\n", again + "/out/result": "kept\n"} {
		got, _ := os.ReadFile(filepath.Join(out, name))
		wantSame(t, name, string(got), want)
	}
	if log := stderr.String(); !strings.Contains(log, `"outcome":"disconnected","sandbox":"`+again) ||
		!strings.Contains(log, `"outcome":"cancelled"`) || strings.Contains(log, "urllib") {
		t.Errorf("the log is\n%s", log)
	}
}

func mcpOutput(t *testing.T, m *model, id string) {
	r := m.try("run_command", "sandbox", id, "command", `cat; echo "$A" "$PWD"; printf '\377\033[2J\0' >&2; exit 3`, "stdin", "in\n", "env", map[string]string{"A": "é"}, "workdir", "/tmp")
	if !r.raw.IsError || r.ExitStatus != 3 || r.Stdout != "in\né /tmp\n" || r.Stderr != `\xff\x1b[2J\x00` {
		t.Errorf("a failing command gave %s", r.text)
	}
	r = m.must("run_command", "sandbox", id, "args", []string{"seq", "100000"})
	if !r.Truncated || len(r.Stdout) > 4200 || !strings.HasPrefix(r.Stdout, "1\n2\n") || !strings.Contains(r.Stdout, "[cloister: 584799 bytes cut]") || !strings.HasSuffix(r.Stdout, "\n100000\n") {
		t.Errorf("long output gave %s", r.text)
	}
	wantSame(t, "a slow command", m.try("run_command", "sandbox", id, "command", "sleep 999", "timeout_seconds", 1).Outcome, "timed_out")
	m.refused("must be from 1 to 600", "run_command", "sandbox", id, "command", "true", "timeout_seconds", 601)
}

func mcpFiles(t *testing.T, m *model, id string) {
	const odd = "-n $(id) '\"*\n.txt"
	text := strings.Repeat("€", 2000)
	m.must("write_file", "sandbox", id, "path", "a/"+odd, "content", text[:3000])
	m.must("write_file", "sandbox", id, "path", "a/"+odd, "content", text[3000:], "append", true)
	first := m.must("read_file", "sandbox", id, "path", "/sandbox/a/"+odd)
	rest := m.must("read_file", "sandbox", id, "path", "a/"+odd, "offset", first.NextOffset)
	if !first.Truncated || rest.Truncated || first.Content+rest.Content != text {
		t.Errorf("a long file reads as %s and %s", first.text, rest.text)
	}
	m.must("write_file", "sandbox", id, "path", "a/.bin", "content", "/wAb", "encoding", "base64")
	r := m.must("read_file", "sandbox", id, "path", "a/.bin")
	wantSame(t, "a binary file", r.Encoding+" "+r.Content, "base64 /wAb")
	wantSame(t, "the listing", fmt.Sprintf("%s", m.must("list_files", "sandbox", id, "path", "a").Entries),
		`[{"kind":"file","name":"-n $(id) '\"*\n.txt","size":6000} {"kind":"file","name":".bin","size":3}]`)

	m.sh(id, "chmod 700 a/.bin")
	m.must("write_file", "sandbox", id, "path", "a/.bin", "content", "new")
	wantSame(t, "the mode of a file that was replaced", m.sh(id, "stat --printf %a a/.bin"), "700")

	m.refused("no such file", "read_file", "sandbox", id, "path", savedFile(t, []byte("the host's")))
	m.refused("not a plain file", "read_file", "sandbox", id, "path", "/dev/zero")
	m.refused("not a plain file", "write_file", "sandbox", id, "path", "a", "content", "")
	m.refused("not a folder", "list_files", "sandbox", id, "path", "notes")
	m.refused("data.csv", "write_file", "sandbox", id, "path", "data.csv", "content", "changed")

	var plot bytes.Buffer
	check(t, png.Encode(&plot, image.NewGray(image.Rect(0, 0, 3, 2))))
	m.must("write_file", "sandbox", id, "path", "given.png", "content", base64.StdEncoding.EncodeToString(plot.Bytes()), "encoding", "base64")
	r = m.must("run_command", "sandbox", id, "command", "cp given.png 'a/my plot.PNG'; echo '<svg/>' >/tmp/fake.png")
	if got, ok := r.raw.Content[1].(*sdk.ImageContent); !ok || !bytes.Equal(got.Data, plot.Bytes()) || got.MIMEType != "image/png" ||
		fmt.Sprint(r.Images, r.NotShown) != "[/sandbox/a/my plot.PNG] [/tmp/fake.png]" {
		t.Errorf("a plot gave %s", r.text)
	}
	wantSame(t, "plots that were shown", len(m.must("run_command", "sandbox", id, "command", "true").Images), 0)
	wantSame(t, "a picture", m.must("read_file", "sandbox", id, "path", "given.png").Encoding, "image")
}

// A model can work on a broker's data, which it never sees.
func TestMCPWithSealedOutput(t *testing.T) {
	needVM(t)
	t.Parallel()
	identity, err := age.GenerateX25519Identity()
	check(t, err)
	client, out := newClient(t), t.TempDir()
	roots, err := os.ReadFile(filepath.Join(client.Dirs.Simulator(), "roots.pem"))
	check(t, err)
	broker := dataOwner(t, "records", anyGuestOf(roots,
		"{image: any, command: any, limits: any, secrets: any, interactive: true, restore: true, recipients: "+identity.Recipient().String()+"}"))
	server := &mcp.Server{Client: client, Job: launcher.Job{
		Platform: attest.SimSNP, Limits: launcher.Limits{Memory: 256 << 20}, OutDir: out,
		Secrets: []launcher.Secret{{Name: "records", Broker: broker}}, Recipients: []string{identity.Recipient().String()},
	}}
	near, far := net.Pipe()
	done := make(chan error, 1)
	go func() { done <- server.ServeStdio(t.Context(), far, far) }()
	m := connectModel(t, &sdk.IOTransport{Reader: near, Writer: near}, "")

	id := m.must("create_sandbox").Sandbox
	m.must("write_file", "sandbox", id, "path", "job.sh", "content", "cat /run/secrets/records | tee copy")
	if r := m.must("run_command", "sandbox", id, "command", "sh job.sh"); r.Outcome != "withheld" || r.Stdout != "" {
		t.Errorf("a command gave %s", r.text)
	}
	id = m.must("create_sandbox", "checkpoint", m.must("checkpoint_sandbox", "sandbox", id).Checkpoint, "secrets", []string{}).Sandbox
	wantSame(t, "the output after a restore", m.sh(id, "cat copy"), "")
	m.refused("sealed", "read_file", "sandbox", id, "path", "copy")
	check(t, errors.Join(m.Close(), <-done))

	names, _ := filepath.Glob(filepath.Join(out, id, "out", "*.age"))
	if len(names) != 1 {
		t.Fatalf("the sealed output is %q", names)
	}
	sealed, err := os.ReadFile(names[0])
	check(t, err)
	opened, err := age.Decrypt(bytes.NewReader(sealed), identity)
	check(t, err)
	var clear bytes.Buffer
	if _, err := clear.ReadFrom(opened); err != nil || !strings.Contains(clear.String(), "canary") {
		t.Errorf("the recipient cannot read the output: %v", err)
	}
}
