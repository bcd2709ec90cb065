package mcp

import (
	"context"
	"crypto/rand"
	"net/http"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
)

// requestHeader leads from a call to its HTTP request, of which the SDK passes on only the header.
const requestHeader = "Cloister-Request"

// watch notes whether the client of a session stays for the answer to r, until done is called.
func (t *tenant) watch(session string, r *http.Request) (done func()) {
	id := rand.Text()
	r.Header.Set(requestHeader, id)
	t.requests.Store(id, r.Context())
	t.setAbsent(session, false)
	return func() {
		t.requests.Delete(id)
		if r.Method == http.MethodGet && r.Context().Err() != nil {
			t.setAbsent(session, true)
		}
	}
}

func (t *tenant) setAbsent(session string, absent bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if o := t.owners[session]; o != nil && session != "" {
		o.absent = absent
	}
}

// requestContext ends when the client of a call hangs up. No stream can be resumed here,
// so nobody could get the answer after that.
func (t *tenant) requestContext(call *sdk.CallToolRequest) context.Context {
	if call.Extra == nil || call.Extra.Header.Get(requestHeader) == "" {
		return context.Background()
	}
	if ctx, ok := t.requests.Load(call.Extra.Header.Get(requestHeader)); ok {
		return ctx.(context.Context)
	}
	ended, end := context.WithCancel(context.Background())
	end()
	return ended
}

// dismissAbsent ends one session that has sandboxes and seems to have lost its client, and
// reports whether there was one. Its results are saved, as at any other end.
func (t *tenant) dismissAbsent() bool {
	t.mu.Lock()
	for session, o := range t.owners {
		if o.absent && len(o.boxes) > 0 {
			t.mu.Unlock()
			t.dismiss(session, "disconnected")
			return true
		}
	}
	t.mu.Unlock()
	return false
}
