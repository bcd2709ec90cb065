package test

import (
	"context"
	"crypto/rand"
	"net/http"
	"os/exec"
	"regexp"
	"sync/atomic"
	"syscall"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
)

// bearer is a transport that sends its token.
type bearer string

func (b bearer) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("Authorization", "Bearer "+string(b))
	return http.DefaultTransport.RoundTrip(r)
}

// listenMCP starts a server that admits two tokens.
func listenMCP(t *testing.T, args ...string) (cmd *exec.Cmd, stderr *transcript, url string, tokens [2]string) {
	for i := range tokens {
		tokens[i] = rand.Text() + rand.Text()
		args = append(args, "--token-file", savedFile(t, []byte(tokens[i]+"\r\n")))
	}
	cmd, stderr = mcpCommand(t, append(args, "--listen", "127.0.0.1:0", "--memory", "256M")...)
	check(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	stderr.await(t, "/mcp\n")
	return cmd, stderr, regexp.MustCompile(`http://\S+`).FindString(stderr.String()), tokens
}

func overHTTP(url, token string) sdk.Transport {
	return &sdk.StreamableClientTransport{Endpoint: url, HTTPClient: &http.Client{Transport: bearer(token)}, MaxRetries: -1}
}

const withSessions, withoutSessions = "2025-11-25", "2026-07-28"

func TestMCPOverHTTP(t *testing.T) {
	needVM(t)
	t.Parallel()
	cmd, stderr, url, tokens := listenMCP(t, "--max-sandboxes", "1")
	first, sibling := connectModel(t, overHTTP(url, tokens[0]), withSessions), connectModel(t, overHTTP(url, tokens[0]), withSessions)
	stranger := connectModel(t, overHTTP(url, tokens[1]), withoutSessions)
	wantSame(t, "the version", stranger.InitializeResult().ProtocolVersion, withoutSessions)

	id := first.must("create_sandbox").Sandbox
	saved := first.must("checkpoint_sandbox", "sandbox", id).Checkpoint
	for _, other := range []*model{sibling, stranger, connectModel(t, overHTTP(url, tokens[0]), withoutSessions)} {
		other.refused("none of this session's", "run_command", "sandbox", id, "command", "true")
		other.refused("none of this session's", "destroy_sandbox", "sandbox", id)
		other.refused("none of this session's", "create_sandbox", "checkpoint", saved)
		other.refused("none of this session's", "delete_checkpoint", "checkpoint", saved)
		r := other.must("list_sandboxes")
		wantSame(t, "what another lists", len(r.Sandboxes)+len(r.Checkpoints), 0)
	}
	sibling.refused("allows 1 sandboxes", "create_sandbox")

	t.Log("a session's end does not wait for its command")
	first.begin(t.Context(), "run_command", "sandbox", id, "command", "sleep 9999")
	end, err := http.NewRequestWithContext(t.Context(), http.MethodDelete, url, nil)
	check(t, err)
	end.Header.Set("Mcp-Session-Id", first.ID())
	for i, want := range []int{http.StatusNotFound, http.StatusNoContent} {
		wantSame(t, "the VM runs", vmmOf(cmd) != 0, true)
		response, err := bearer(tokens[1-i]).RoundTrip(end)
		check(t, err)
		check(t, response.Body.Close())
		wantSame(t, "DELETE", response.StatusCode, want)
	}
	wantSame(t, "the VMM after its session", vmmOf(cmd), 0)

	t.Log("a signal ends all, in mid-call too")
	id = stranger.must("create_sandbox").Sandbox
	stranger.begin(t.Context(), "run_command", "sandbox", id, "command", "sleep 9999")
	check(t, cmd.Process.Signal(syscall.SIGTERM))
	if err := cmd.Wait(); err != nil {
		t.Errorf("%v\n%s", err, stderr)
	}
	stderr.await(t, `"outcome":"stopped","sandbox":"`+id)
}

// A mortal is a transport whose connections end as a killed client's do, with no word.
type mortal struct {
	bearer
	life context.Context
	// calls is the same for all but the session's own stream.
	calls *atomic.Pointer[context.Context]
}

func (m mortal) RoundTrip(r *http.Request) (*http.Response, error) {
	if r.Method == http.MethodPost {
		return m.bearer.RoundTrip(r.WithContext(*m.calls.Load()))
	}
	return m.bearer.RoundTrip(r.WithContext(m.life))
}

func TestAnMCPClientThatIsKilledHoldsNothing(t *testing.T) {
	needVM(t)
	t.Parallel()
	_, stderr, url, tokens := listenMCP(t, "--max-sandboxes", "1")
	life, kill := context.WithCancel(t.Context())
	call, hangUp := context.WithCancel(life)
	transport := mortal{bearer(tokens[0]), life, new(atomic.Pointer[context.Context])}
	transport.calls.Store(&call)
	first := connectModel(t, &sdk.StreamableClientTransport{Endpoint: url, HTTPClient: &http.Client{Transport: transport}}, withSessions)
	retry := connectModel(t, overHTTP(url, tokens[0]), withSessions)

	id := first.must("create_sandbox").Sandbox
	first.begin(t.Context(), "run_command", "sandbox", id, "command", "touch began; exec sleep 9999")
	first.sh(id, "until test -e began; do sleep 0.1; done")
	transport.calls.Store(&life)
	hangUp()
	first.sh(id, awaitNo("sleep"))
	retry.refused("allows 1 sandboxes", "create_sandbox")

	kill()
	if !eventually(func() bool { return !retry.try("create_sandbox").raw.IsError }) {
		t.Error("the sandbox of a client that is gone keeps its place")
	}
	stderr.await(t, `"outcome":"disconnected","sandbox":"`+id)
}

func TestMCPDestroysAnIdleSandbox(t *testing.T) {
	needVM(t)
	t.Parallel()
	cmd, stderr := mcpCommand(t, "--memory", "256M", "--idle", "2s")
	m := connectModel(t, overStdio(cmd), "")
	id := m.must("create_sandbox").Sandbox
	m.sh(id, "sleep 3") // a long call is not idleness
	stderr.await(t, `"outcome":"idle","sandbox":"`+id)
	wantSame(t, "the VMM", vmmOf(cmd), 0)
	m.refused("left idle for 2s", "list_files", "sandbox", id)
}
