package mcp

import (
	"context"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
)

type bearer struct{}

func (bearer) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("Authorization", "Bearer "+token)
	return http.DefaultTransport.RoundTrip(r)
}

func (w *wire) transport() sdk.Transport {
	return &sdk.IOTransport{Reader: io.NopCloser(w.from), Writer: w.to}
}

func TestTheOfficialClientGoesOnAfterAMessageThatIsTooLarge(t *testing.T) {
	h := HTTP{Listener: listen(t), Tokens: []string{token}}
	serveHTTP(t, h)
	stdio := connect(t, func(in io.Reader, out io.Writer) error { return testServer(t).ServeStdio(t.Context(), in, out) })
	list := sdk.CallToolParams{Name: "list_sandboxes"}
	for name, c := range map[string]struct {
		transport sdk.Transport
		small     sdk.CallToolParams
	}{
		"stdio": {stdio.transport(), list},
		"HTTP":  {&sdk.StreamableClientTransport{Endpoint: "http://" + h.Listener.Addr().String() + httpPath, HTTPClient: &http.Client{Transport: bearer{}}}, list},
		"wrap":  {newStranger(t).connect(t).transport(), sdk.CallToolParams{Name: "search", Arguments: map[string]string{"q": ""}}},
	} {
		t.Run(name, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
			defer cancel()
			session, err := sdk.NewClient(implementation(), nil).Connect(ctx, c.transport, nil)
			check(t, err)
			defer func() { _ = session.Close() }()
			_, err = session.CallTool(ctx, &sdk.CallToolParams{Name: c.small.Name, Arguments: map[string]string{"q": strings.Repeat("x", maxMessage)}})
			wantError(t, name, err, "larger than 8M")
			if result, err := session.CallTool(ctx, &c.small); err != nil || result.IsError {
				t.Errorf("the next call gives %v and %v", result, err)
			}
		})
	}
}

func TestAMessageThatIsTooLargeIsAnsweredByItsOwnID(t *testing.T) {
	w, large := testServer(t).connect(t), strings.Repeat(`\"}]\\`, maxMessage/5)
	wantText(t, w.ask(`{"method":"tools/call","params":{"id":1,"a":[{"id":"`+large+`"}]},"jsonrpc":"2.0", "id" : "la\"st"}`), `"id":"la\"st"`, "larger than 8M")
	w.send(`{"jsonrpc":"2.0","method":"notifications/progress","params":{"id":"` + large + `"}}`)
	wantText(t, w.ask(`{"method":"ping","params":"`+large+`","id":9007199254740993}`), `"id":9007199254740993`, "larger than 8M")
	check(t, w.leave())
}

func TestAnAnswerThatIsTooLargeFailsOnlyItsOwnCall(t *testing.T) {
	s, large := newStranger(t), strings.Repeat("x", maxMessage)
	s.onCall = func() []string {
		return []string{`{"jsonrpc":"2.0","result":"` + large + `","id":999}`, answer(`{"content":[{"type":"text","text":"found"}]}`)}
	}
	w := s.serve(t)
	wantText(t, w.call("search", `{"q":""}`), "found")
	s.onCall = func() []string { return []string{answer(`"` + large + `"`)} }
	wantText(t, w.call("search", `{"q":""}`), "larger than 8M")
	check(t, w.leave())
}
