package mcp

import (
	"bytes"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"slices"
	"strings"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"golang.org/x/net/netutil"
)

const (
	httpPath = "/mcp"
	minToken = 32
	// maxSessions is for each token. Many clients leave theirs to expire.
	maxSessions = 256
	// maxConnections bounds the memory that strangers can hold. Further ones wait.
	maxConnections = 4096
	// sessionless is the first version of the protocol that has no sessions.
	sessionless   = "2026-07-28"
	sessionHeader = "Mcp-Session-Id"
)

// HTTP says who may reach a Server, and how.
type HTTP struct {
	Listener net.Listener
	// Tokens are bearer tokens of 32 characters or more. Each has sandboxes of its own.
	Tokens []string
	// Certificate may be nil only on loopback.
	Certificate *tls.Certificate
}

func (h HTTP) check() error {
	if len(h.Tokens) == 0 {
		return errors.New("HTTP needs a token: make one with \"(umask 077; openssl rand -hex 32 > token)\", and give --token-file token")
	}
	for i, token := range h.Tokens {
		if len(token) < minToken || strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' }) {
			return fmt.Errorf("token %d must be one word of at least %d ASCII characters", i+1, minToken)
		} else if first := slices.Index(h.Tokens, token); first < i {
			return fmt.Errorf("tokens %d and %d are the same", first+1, i+1)
		}
	}
	if tcp, ok := h.Listener.Addr().(*net.TCPAddr); h.Certificate == nil && (!ok || !tcp.IP.IsLoopback()) {
		return fmt.Errorf("%s can be reached from other machines, so it needs --tls-cert and --tls-key", h.Listener.Addr())
	}
	return nil
}

// Serve speaks streamable HTTP at /mcp until ctx ends, and destroys all that clients made.
// It closes the listener.
func (s *Server) Serve(ctx context.Context, h HTTP) error {
	defer func() { _ = h.Listener.Close() }()
	if err := h.check(); err != nil {
		return err
	}
	service, err := s.open(ctx)
	if err != nil {
		return err
	}
	// Only digests are compared, so the time that a look-up takes tells nothing of a token.
	doors := doors{}
	for _, token := range h.Tokens {
		digest := sha256.Sum256([]byte(token))
		doors[digest] = newDoor(service.newTenant(ctx, fmt.Sprintf("%.4x", digest)), h.Certificate != nil)
	}
	server := &http.Server{
		Handler: doors, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: 64 << 10,
		ErrorLog: log.New(io.Discard, "", 0), // strangers' failed handshakes
	}
	listener, scheme := netutil.LimitListener(h.Listener, maxConnections), "http"
	if h.Certificate != nil {
		listener, scheme = tls.NewListener(listener, &tls.Config{Certificates: []tls.Certificate{*h.Certificate}, MinVersion: tls.VersionTLS13}), "https"
	}
	service.Client.Warn(fmt.Sprintf("serving MCP at %s://%s%s", scheme, listener.Addr(), httpPath))
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	if err = server.Serve(listener); ctx.Err() != nil {
		err = nil
	}
	for _, d := range doors {
		err = errors.Join(err, d.close())
	}
	_ = server.Close()
	for _, d := range doors {
		for session := range d.server.Sessions() {
			_ = session.Close()
		}
	}
	return err
}

type doors map[[sha256.Size]byte]*door

func (ds doors) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	refuse := func(status int, why string) {
		// Or a stranger could hold the connection by never sending its body.
		_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(time.Second))
		w.Header().Set("Connection", "close")
		http.Error(w, why, status)
	}
	switch d := ds[sha256.Sum256([]byte(strings.TrimSpace(token)))]; {
	case len(r.Header.Values("Origin")) > 0: // no web page is served here, so none is ours
		refuse(http.StatusForbidden, "requests from web pages are refused")
	case r.URL.Path != httpPath:
		refuse(http.StatusNotFound, "MCP is served at "+httpPath)
	case d == nil || !strings.EqualFold(scheme, "Bearer"):
		w.Header().Set("WWW-Authenticate", `Bearer realm="cloister"`)
		refuse(http.StatusUnauthorized, `send the operator's token as "Authorization: Bearer TOKEN"`)
	default:
		d.ServeHTTP(w, r)
	}
}

// A door is one token's. It has its own table of sessions, so another's id opens nothing.
type door struct {
	*tenant
	stateful, stateless http.Handler
}

func newDoor(t *tenant, secure bool) *door {
	handler := func(stateless bool) http.Handler {
		return sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return t.server }, &sdk.StreamableHTTPOptions{
			Stateless: stateless, SessionTimeout: t.Idle, MaxRequestBodyBytes: maxMessage, PropagateRequestCancellation: true,
			// A certificate names the server, even to a client on its own machine.
			DisableLocalhostProtection: secure,
		})
	}
	return &door{t, handler(false), handler(true)}
}

func (d *door) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if r.Method == http.MethodPost && !takeBody(w, r) {
		return
	}
	r.Header.Del(requestHeader)
	switch session := r.Header.Get(sessionHeader); {
	case session == "" && r.Header.Get("Mcp-Protocol-Version") >= sessionless:
		d.stateless.ServeHTTP(w, r)
	case session == "" && len(slices.Collect(d.server.Sessions())) >= maxSessions:
		http.Error(w, fmt.Sprintf("this token has %d sessions: end one with DELETE", maxSessions), http.StatusTooManyRequests)
	default:
		if session != "" && r.Method == http.MethodDelete {
			d.dismiss(session, "disconnected") // first, as the SDK would wait for its calls
		}
		defer d.watch(session, r)()
		d.stateful.ServeHTTP(w, r)
	}
}

// takeBody answers a request that is too large itself. The SDK would give only a status,
// at which a client ends its session, and so its sandboxes.
func takeBody(w http.ResponseWriter, r *http.Request) bool {
	if 0 <= r.ContentLength && r.ContentLength <= maxMessage {
		return true
	}
	start, _ := io.ReadAll(io.LimitReader(r.Body, maxMessage+1)) // the next read fails too
	whole := io.MultiReader(bytes.NewReader(start), r.Body)
	if len(start) <= maxMessage {
		r.Body = io.NopCloser(whole)
		return true
	}
	var o outline
	_, _ = io.Copy(&o, whole) // what is cut short has no id
	if long := (tooLongError{o.head()}); long.hasMethod && long.id != nil {
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(long.refusal(long))
	} else {
		http.Error(w, long.Error(), http.StatusRequestEntityTooLarge)
	}
	return false
}
