package mcp

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher"
)

const hello = `{"jsonrpc":"2.0","id":0,"method":"initialize","params":{"protocolVersion":"2025-11-25","capabilities":{"sampling":{}},"clientInfo":{"name":"test","version":"1"}}}`

// A wire is a client that sees the very lines that a server writes.
type wire struct {
	t    *testing.T
	to   io.WriteCloser
	from *bufio.Reader
	end  chan error
}

func connect(t *testing.T, serve func(in io.Reader, out io.Writer) error) *wire {
	in, to := io.Pipe()
	from, out := io.Pipe()
	w := &wire{t, to, bufio.NewReader(from), make(chan error, 1)}
	go func() {
		w.end <- serve(in, out)
		_, _ = in.Close(), out.Close()
	}()
	t.Cleanup(func() { _, _ = to.Close(), from.Close() })
	return w
}

func (w *wire) send(line string) { _, _ = io.WriteString(w.to, line+"\n") }

func (w *wire) next() string {
	line, _ := w.from.ReadString('\n')
	return line
}

func (w *wire) ask(line string) string {
	w.send(line)
	return w.next()
}

func callLine(tool, arguments string) string {
	return fmt.Sprintf(`{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":%s,"arguments":%s}}`, encode(tool), arguments)
}

func (w *wire) call(tool, arguments string) string { return w.ask(callLine(tool, arguments)) }

func (w *wire) leave() error {
	_ = w.to.Close()
	return <-w.end
}

// wantText takes a leading "!" for text that must be absent.
func wantText(t *testing.T, got string, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if text, absent := strings.CutPrefix(want, "!"); strings.Contains(got, text) == absent {
			t.Errorf("want %s in %.2000s", want, got)
		}
	}
}

type lines struct {
	mu   sync.Mutex
	text bytes.Buffer
	err  error
}

func (l *lines) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err != nil {
		return 0, l.err
	}
	return l.text.Write(p)
}

func (l *lines) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func testServer(t *testing.T) *Server {
	return &Server{Client: noVMs(t), Job: launcher.Job{Platform: attest.SimSNP}}
}

func (s *Server) connect(t *testing.T) *wire {
	w := connect(t, func(in io.Reader, out io.Writer) error { return s.ServeStdio(t.Context(), in, out) })
	wantText(t, w.ask(hello), `"capabilities":{"tools":{}}`, "not hidden from its host")
	return w
}

func TestAMistakeIsNamedAndTheServerCarriesOn(t *testing.T) {
	w := testServer(t).connect(t)
	for _, c := range [][3]string{
		{"run_code", `{"sandbox":"x","cod":"1"}`, `\"cod\" is unknown; this tool takes code, env, language, sandbox, stdin, timeout_seconds, workdir\nargument \"code\" is missing`},
		{"run_code", `{"Sandbox":"x","code":"1"}`, `\"Sandbox\" is unknown`},
		{"run_code", `{"sandbox":null,"code":"1"}`, `\"sandbox\" must be of type string, not null`},
		{"run_code", `{"sandbox":"x","code":"1","timeout_seconds":"5"}`, `\"timeout_seconds\" must be of type integer, not string`},
		{"run_code", `{"sandbox":"x","code":"1","timeout_seconds":1.5}`, `\"timeout_seconds\" must be of type integer, not number`},
		{"run_code", `{"sandbox":"x","code":"1","timeout_seconds":99999999999999999999}`, `\"timeout_seconds\" has number`},
		{"run_code", `{"sandbox":"x","code":"1","env":{"A":1}}`, `\"env\" has number where it needs string`},
		{"run_code", `{"sandbox":"x","code":"1","timeout_seconds":5.0,"env":null}`, `\"sandbox\" is \"x\", which is none`},
		{"create_sandbox", `{"in":"/etc"}`, `\"in\" is unknown`},
		{"create_sandbox", `{"allow":"a.test"}`, `\"allow\" must be of type array, not string`},
		{"create_sandbox", `{"checkpoint":"../kept/x"}`, `\"checkpoint\" is`},
		{"list_sandboxes", `{"all":true}`, `\"all\" is unknown; this tool takes none`},
		{"list_sandboxes", `[]`, "must be a JSON object"},
	} {
		wantText(t, w.call(c[0], c[1]), c[2], `"isError":true`, "[cloister: simulated", `"cloister/simulated":true`)
	}
	wantText(t, w.call("run_cod", "{}"), `unknown tool \"run_cod\"`)
	for _, line := range []string{"{", "\xff", "null", "[]", `{"id":1}`, strings.Repeat("[", 20000)} {
		wantText(t, w.ask(line), "one JSON-RPC message on each line")
	}
	wantText(t, w.ask(strings.Repeat("x", maxMessage)), "larger than 8M")
	wantText(t, w.ask("\r\n\ufeff"+callLine("list_sandboxes", "null")+"\r"), `"structuredContent":{"sandboxes":[],"checkpoints":[],"simulated":true}`)
	check(t, w.leave())
}

func TestAFaultyCeilingIsRefusedAtTheStart(t *testing.T) {
	for want, spoil := range map[string]func(*Server){
		"too little memory":   func(s *Server) { s.Job.Limits.Memory = mib },
		"no-such-input":       func(s *Server) { s.Job.Inputs = []launcher.Input{{Path: "no-such-input"}} },
		"needs a policy":      func(s *Server) { s.Job.Platform = attest.SNP },
		"give --out":          func(s *Server) { s.Job.Recipients = []string{"age1"} },
		"want NAME=IMAGE":     func(s *Server) { s.Images = map[string]string{"default": "x"} },
		"--max-text must":     func(s *Server) { s.MaxText = 1 },
		"--max-sandboxes mus": func(s *Server) { s.MaxSandboxes = -1 },
	} {
		s := testServer(t)
		spoil(s)
		wantError(t, want, s.ServeStdio(t.Context(), strings.NewReader(""), io.Discard), want)
	}
}

func TestTheLog(t *testing.T) {
	s, log := testServer(t), new(lines)
	s.Log.To = log
	w := s.connect(t)
	w.call("list_sandboxes", "{}")
	w.call("x\"}\n{\"event\":\"result\"}\x1b\u009b\u202e\U000e0041", `{"a\nb":"private"}`)
	golden, err := os.ReadFile("testdata/log-v1.jsonl")
	check(t, err)
	if got := regexp.MustCompile(`"time":"[^"]*"|,"ms":\d+`).ReplaceAllStringFunc(log.String(), func(field string) string {
		return map[byte]string{'"': `"time":"2030-01-01T00:00:00Z"`}[field[0]]
	}); got != string(golden) {
		t.Errorf("the log is\n%s", got)
	}
	log.err = errors.New("the disk is full")
	wantText(t, w.call("list_sandboxes", "{}"), "the call log cannot be written", "!structuredContent")

	log = new(lines)
	s = testServer(t)
	s.Log = Log{To: log, Arguments: true}
	s.connect(t).call("run_code", "{\"code\": \"private\u2028\"}")
	wantText(t, log.String(), `"arguments":{"code":"private\u2028"}`)
}

func TestClip(t *testing.T) {
	for _, c := range []struct{ in, want string }{
		{"0123456789abcdef", "0123456789abcdef"},
		{"0123456789abcdefg", "01234567\n[cloister: 1 bytes cut]\n9abcdefg"},
		{strings.Repeat("€", 10), "€€\n[cloister: 18 bytes cut]\n€€"},
		{strings.Repeat("\x80", 99), strings.Repeat(`\x80`, 8) + "\n[cloister: 86 bytes cut]\n" + strings.Repeat(`\x80`, 5)},
	} {
		for _, size := range []int{1, 5, 100} {
			kept := &clip{limit: 16}
			_, _ = io.CopyBuffer(kept, struct{ io.Reader }{strings.NewReader(c.in)}, make([]byte, size))
			if got := plain(kept.String()); got != c.want {
				t.Errorf("%q in writes of %d gives %q", c.in, size, got)
			}
		}
	}
}

// elsewhere claims an address that other machines could reach, and listens on loopback.
type elsewhere struct{ net.Listener }

func (elsewhere) Addr() net.Addr { return &net.TCPAddr{IP: net.IPv4zero, Port: 1} }

var token = strings.Repeat("t", minToken)

func listen(t *testing.T) net.Listener {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	check(t, err)
	return l
}

func TestHTTPNeedsATokenAndOffLoopbackTLS(t *testing.T) {
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	for want, h := range map[string]HTTP{
		"needs a token":    {Listener: listen(t)},
		"at least 32":      {Listener: listen(t), Tokens: []string{token[1:]}},
		"are the same":     {Listener: listen(t), Tokens: []string{token, token}},
		"needs --tls-cert": {Listener: elsewhere{listen(t)}, Tokens: []string{token}},
		"":                 {Listener: elsewhere{listen(t)}, Tokens: []string{token}, Certificate: new(tls.Certificate)},
	} {
		wantError(t, want, testServer(t).Serve(ended, h), want)
	}
}

func serveHTTP(t *testing.T, h HTTP) {
	s, done := testServer(t), make(chan error)
	go func() { done <- s.Serve(t.Context(), h) }()
	t.Cleanup(func() { check(t, <-done) })
}

func post(t *testing.T, client *http.Client, url, body string, headers ...string) *http.Response {
	r, err := http.NewRequestWithContext(t.Context(), http.MethodPost, url, strings.NewReader(body))
	check(t, err)
	headers = append([]string{"Authorization", "bearer " + token, "Content-Type", "application/json", "Accept", "application/json, text/event-stream"}, headers...)
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	r.Host = r.Header.Get("Host")
	response, err := client.Do(r)
	check(t, err)
	_, _ = io.Copy(io.Discard, response.Body)
	check(t, response.Body.Close())
	return response
}

func TestWhoIsAdmittedOverHTTP(t *testing.T) {
	h := HTTP{Listener: listen(t), Tokens: []string{token, token + "2"}}
	serveHTTP(t, h)
	url := "http://" + h.Listener.Addr().String() + httpPath
	status := func(body string, headers ...string) int {
		return post(t, http.DefaultClient, url, body, headers...).StatusCode //nolint:bodyclose // post does
	}
	session := post(t, http.DefaultClient, url, hello).Header.Get(sessionHeader) //nolint:bodyclose // post does
	list := callLine("list_sandboxes", "{}")
	for _, c := range []struct {
		want    int
		headers []string
	}{
		{200, nil},
		{401, []string{"Authorization", ""}},
		{401, []string{"Authorization", "Bearer " + token[1:]}},
		{401, []string{"Authorization", "Basic " + token}},
		{404, []string{"Authorization", "Bearer " + token + "2"}},
		{403, []string{"Origin", "https://page.test"}},
		{403, []string{"Origin", "null"}},
		{403, []string{"Host", "rebound.test"}},
	} {
		if got := status(list, append(c.headers, sessionHeader, session)...); got != c.want {
			t.Errorf("with %q the status is %d, want %d", c.headers, got, c.want)
		}
	}
	if testing.Short() {
		return
	}
	slow, err := net.Dial("tcp", h.Listener.Addr().String())
	check(t, err)
	defer func() { _ = slow.Close() }()
	_, _ = io.WriteString(slow, "POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n")
	check(t, slow.SetReadDeadline(time.Now().Add(time.Minute)))
	if said, err := io.ReadAll(slow); err != nil || !bytes.Contains(said, []byte("401")) {
		t.Errorf("a stranger who sends no body gets %q, %v", said, err)
	}
	if got := status(strings.Repeat(" ", maxMessage+1), sessionHeader, session); got != http.StatusRequestEntityTooLarge {
		t.Errorf("a large body that is no request has the status %d", got)
	}
	for range maxSessions - 1 {
		status(hello)
	}
	if full, other := status(hello), status(hello, "Authorization", "Bearer "+token+"2"); full != http.StatusTooManyRequests || other != http.StatusOK {
		t.Errorf("one session too many has the status %d, and another token's %d", full, other)
	}
}

func TestHTTPS(t *testing.T) {
	donor := httptest.NewTLSServer(nil)
	defer donor.Close()
	l := listen(t)
	serveHTTP(t, HTTP{Listener: elsewhere{l}, Tokens: []string{token}, Certificate: &donor.TLS.Certificates[0]})
	for scheme, want := range map[string]int{"https": 200, "http": 400} {
		if got := post(t, donor.Client(), scheme+"://"+l.Addr().String()+httpPath, hello, "Host", "example.com").StatusCode; got != want { //nolint:bodyclose // post does
			t.Errorf("%s has the status %d, want %d", scheme, got, want)
		}
	}
}

func TestTheManualHasEveryToolAndArgument(t *testing.T) {
	manual, err := os.ReadFile("../../docs/reference/mcp.md")
	check(t, err)
	var answer struct {
		Result struct {
			Tools []struct {
				Name        string
				InputSchema json.RawMessage
			}
		}
	}
	check(t, json.Unmarshal([]byte(testServer(t).connect(t).ask(`{"jsonrpc":"2.0","id":1,"method":"tools/list"}`)), &answer))
	if len(answer.Result.Tools) == 0 {
		t.Error("there are no tools")
	}
	for _, tool := range answer.Result.Tools {
		wantText(t, string(manual), "`"+tool.Name+"`")
		for name := range readSignature(tool.InputSchema).types {
			wantText(t, string(manual), "`"+name+"`")
		}
	}
}
