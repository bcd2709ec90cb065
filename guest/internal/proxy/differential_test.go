//go:build linux && amd64

package proxy

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/net/http2/hpack"

	"github.com/cloister/cloister/attest/manifest"
)

// A script is a conversation. A step that starts with ">" is the client's, and one with "<"
// the server's. The rest is bytes to send, or one of the ways to close. HOST and KEY are filled in.
type script []string

const (
	halfClose = "(half-close)"
	fullClose = "(close)"
	hangUp    = "(close without TLS's alert)"
	resetNow  = "(reset)"

	get = ">GET / HTTP/1.1\r\nHost: HOST\r\nX-Api-Key: KEY\r\n\r\n"
	ok  = "<HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nok\n"
)

// ask is a request with a line and fields of its own.
func ask(line string, fields ...string) string {
	return ">" + strings.Join(slices.Concat([]string{line, "Host: HOST", "X-Api-Key: KEY"}, fields), "\r\n") + "\r\n\r\n"
}

// play returns all that each side saw. Each step is awaited, so one that is held up fails.
func play(t *testing.T, s script, client, server end, host, key string) (seen []string) {
	closed := map[end]bool{}
	finish := func(e end) string {
		rest, err := io.ReadAll(e)
		if errors.Is(err, syscall.ECONNRESET) {
			return fmt.Sprintf("%q, then a reset", rest)
		}
		return fmt.Sprintf("%q, then the end: %v", rest, err)
	}
	for _, step := range append(slices.Clone(s), ">"+halfClose, "<"+halfClose) {
		from, to, text := client, server, strings.ReplaceAll(step[1:], "HOST", host)
		if step[0] == '<' {
			from, to = server, client
		}
		switch text {
		case halfClose, fullClose, hangUp, resetNow:
			if closed[from] {
				continue
			}
			closed[from] = true
			if secure, ok := from.Conn.(*tls.Conn); ok && (text == halfClose || text == fullClose) {
				_ = secure.CloseWrite()
				seen = append(seen, step+": the alert, after "+finish(to))
			}
			switch text {
			case resetNow:
				reset(from.tcp)
				closed[to] = true
			case halfClose:
				_ = from.tcp.CloseWrite()
			default:
				_, closed[to] = from.tcp.Close(), true
			}
			// Below TLS, an alert that was not sent would show as bytes.
			seen = append(seen, step+": "+finish(end{to.tcp, to.tcp}))
		default:
			go func() { _, _ = io.WriteString(from, strings.ReplaceAll(text, "KEY", key)) }()
			got := make([]byte, len(strings.ReplaceAll(text, "KEY", realKey(host))))
			if n, err := io.ReadFull(to, got); err != nil {
				t.Fatalf("of %.200q there came %.200q: %v", step, got[:n], err)
			}
			seen = append(seen, step[:1]+string(got))
		}
	}
	return seen
}

func realKey(host string) string {
	if host == "example.com" {
		return secret
	}
	return "none"
}

// compare plays each script directly and through the proxy, under each rule. Only the
// direct client knows the credential.
func compare(t *testing.T, scripts map[string]script, protocols []string, rules ...string) {
	for _, text := range rules {
		t.Run(text, func(t *testing.T) {
			t.Parallel()
			p, rule := newRoute(t, text), must(manifest.ParseEgress(text))
			for name, s := range scripts {
				t.Run(name, func(t *testing.T) {
					client, server := p.pair(t, rule, true, protocols, protocols)
					want := play(t, s, client, server, rule.Host, realKey(rule.Host))
					client, server = p.pair(t, rule, false, protocols, protocols)
					if got := play(t, s, client, server, rule.Host, "none"); !slices.Equal(got, want) {
						t.Errorf("through the proxy:\n%.500q\ndirectly:\n%.500q", got, want)
					}
				})
			}
			if denials := p.log.Log().Denials; len(denials) > 0 {
				t.Errorf("the log has %v", denials)
			}
			eventually(t, "every slot was free", func() bool { return p.open.Load() == 0 && len(p.slots.taken) == 0 })
		})
	}
}

var (
	withoutCredential = []string{"tcp://a.test:80", "http://a.test", "a.test"}
	everyKind         = append([]string{"example.com"}, withoutCredential...)
)

func TestHTTP1IsUnchanged(t *testing.T) {
	const chunked = "<HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nTrailer: Sum\r\n\r\n"
	large := strings.Repeat("0123456789abcde\n", 1<<16)
	scripts := map[string]script{
		"order, case and repetition": {
			">GET / HTTP/1.1\r\nzeta: 1\r\nx-API-key: KEY\r\nALPHA:2\r\nhOsT:  HOST \r\nZeta:\t3 \r\nEmpty:\r\nCookie: a=1\r\nCookie: b=2\r\nunder_score: \xff\r\n\r\n",
			"<HTTP/1.1 200 OK\r\nzeta: 1\r\nSet-Cookie: a\r\nALPHA:2 \r\nset-cookie: b\r\ncontent-length: 7\r\n\r\n<html>\n",
		},
		"hop by hop": {
			ask("GET / HTTP/1.1", "Connection: keep-alive, X-Hop", "X-Hop: 1", "Keep-Alive: timeout=5", "TE: trailers", "Proxy-Authorization: a", "Proxy-Connection: close"),
			"<HTTP/1.1 200 OK\r\nConnection: X-Hop\r\nX-Hop: 1\r\nKeep-Alive: timeout=5\r\nProxy-Authenticate: a\r\nContent-Length: 0\r\n\r\n",
		},
		"forwarded":            {ask("GET / HTTP/1.1", "X-Forwarded-For: 192.0.2.1", "X-Forwarded-Proto: ftp", "X-Forwarded-Host: HOST", `Forwarded: for=a;host="HOST"`, "X-Original-URL: /b", "Via: 1.1 a"), ok},
		"spelling of the host": {">GET / HTTP/1.1\r\nHost: HOST.\r\nX-Api-Key: KEY\r\n\r\n", ok},
		"methods":              {ask("OPTIONS * HTTP/1.1"), ok, ask("propfind / HTTP/1.1"), ok, ask("POST / HTTP/1.1"), ok, ask("GET / HTTP/1.1", "Content-Length: 0"), ok},
		"HTTP/1.0":             {ask("GET / HTTP/1.0"), "<HTTP/1.0 200 OK\r\n\r\n", "<to the end\n", "<" + fullClose},
		"HTTP/1.0 kept alive":  {ask("POST / HTTP/1.0", "Connection: Keep-Alive", "Content-Length: 2") + "hi", "<HTTP/1.0 200 OK\r\nConnection: Keep-Alive\r\nContent-Length: 0\r\n\r\n", get, ok},
		"an empty line first":  {get, ok, ">\r\n" + get[1:], ok},
		"careless lengths":     {get, "<HTTP/1.1 200 OK\r\nContent-Length: 003\r\n\r\nok\n", get, "<HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 1\r\n\r\na", get, ok},
		"asked to close":       {ask("GET / HTTP/1.1", "Connection: close"), "<HTTP/1.1 200 OK\r\n\r\nto the end\n", "<" + hangUp},
		"no body":              {ask("HEAD / HTTP/1.1"), chunked, get, "<HTTP/1.1 304 Same\r\nContent-Length: 9\r\n\r\n", get, "<HTTP/1.1 204 \r\n\r\n", get, ok},
		"reason phrases":       {get, "<HTTP/1.1 299 All  is \xe9 well\r\nContent-Length: 0\r\n\r\n", get, "<HTTP/1.1 404\r\nContent-Length: 0\r\n\r\n"},
		"a careless server":    {get, "<HTTP/1.1 200 OK\nFolded: a\n b\nContent-Length: 3\n\nok\n", get, ok},
		"chunks and trailers": {
			ask("POST / HTTP/1.1", "transfer-encoding: Chunked"), ">00A;a=b;c=\"d;e\"\r\n0123", ">456789\r\n1\r\nx\r\n", ">0\r\nsum:  1\r\nSum: 2\r\n\r\n",
			chunked, "<2;x\r\nab\r\n0B\r\n0123456789\n\r\n", "<1\r\nz\r\n000\r\nsum: 1\r\nOther:2\r\n\r\n", get, ok,
		},
		"100 Continue":      {ask("PUT / HTTP/1.1", "Expect: 100-continue", "Content-Length: 2"), "<HTTP/1.1 100 Go on\r\n\r\n", ">hi", ok},
		"no 100 Continue":   {ask("PUT / HTTP/1.1", "Expect: 100-continue", "Content-Length: 2"), "<HTTP/1.1 417 No\r\nContent-Length: 0\r\n\r\n", "<" + fullClose},
		"other 1xx":         {get, "<HTTP/1.1 102 Processing\r\n\r\n", "<HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n", ok},
		"full duplex":       {ask("POST / HTTP/1.1", "Content-Length: 4"), ">ab", chunked, "<2\r\na\n\r\n", ">cd", "<0\r\n\r\n"},
		"large":             {ask("PUT / HTTP/1.1", "Content-Length: 1048576", "Long: "+strings.Repeat("a", 40000)) + large, "<HTTP/1.1 200 OK\r\nContent-Length: 1048576\r\n\r\n" + large},
		"an answer unasked": {get, ok, "<HTTP/1.1 408 Timeout\r\nContent-Length: 0\r\n\r\n", "<" + fullClose},
	}
	for i, target := range []string{
		"/a%2Fb/x|y", "/%2f%2F%41%7e", "/a{b}^`\"<>[]\\", "/caf\xc3\xa9/\xff", "/%zz%", "//a/./b/../c", "/a;b=c/d;", "/a#b",
		"/?", "/??a;b&&c=%zz&d=a+b%20|", "http://HOST/a%2Fb|", "https://HOST?a",
	} {
		scripts[fmt.Sprint("target ", i)] = script{ask("GET " + target + " HTTP/1.1"), ok}
	}
	compare(t, scripts, []string{"http/1.1"}, everyKind...)
}

// A host with a credential allows none of these, since they could not be searched.
func TestWhatIsNotSearchedIsUnchanged(t *testing.T) {
	socket := ask("GET / HTTP/1.1", "Connection: Upgrade", "Upgrade: WebSocket")
	const switched = "<HTTP/1.1 101 Web Socket Protocol Handshake\r\nupgrade: websocket\r\nconnection: upgrade\r\n\r\n"
	compare(t, map[string]script{
		"compressed":         {ask("GET / HTTP/1.1", "Accept-Encoding: br, gzip", "Range: bytes=1-2,4-"), "<HTTP/1.1 206 OK\r\nContent-Encoding: gzip\r\nContent-Length: 2\r\n\r\n\x1f\x8b"},
		"pipelined":          {get + ask("HEAD / HTTP/1.1")[1:] + get[1:], ok, "<HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n", ok},
		"WebSocket":          {socket, switched + "\x81\x00", ">\x81\x80abcd", ">" + halfClose, "<\x88\x00"},
		"WebSocket reset":    {socket, switched, ">\x81\x80abcd", "<" + resetNow},
		"WebSocket declined": {socket, ok, get, ok},
		"h2c declined":       {ask("GET / HTTP/1.1", "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: "), ok, get, ok},
		"not HTTP":           {get, "<220 ready\r\n", ">" + strings.Repeat(get[1:], 300), "<more"},
		"a bad chunk":        {get, "<HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", "<xyz\r\n", "<more"},
		"two lengths":        {get, "<HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab"},
	}, nil, withoutCredential...)
}

func TestEveryOrderOfClosing(t *testing.T) {
	scripts := map[string]script{}
	for at, before := range map[string]script{
		"the start":        {},
		"half a request":   {ask("PUT / HTTP/1.1", "Content-Length: 9") + "half"},
		"half its chunks":  {ask("PUT / HTTP/1.1", "Transfer-Encoding: chunked") + "9\r\nhalf"},
		"a request":        {get},
		"half a response":  {get, "<HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf\n"},
		"half the chunks":  {get, "<HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n9\r\nhalf\n"},
		"a body unbounded": {get, "<HTTP/1.1 200 OK\r\n\r\nsome\n"},
		"a response":       {get, ok},
	} {
		for _, how := range []string{halfClose, fullClose, hangUp, resetNow} {
			scripts["the client's "+how+" after "+at] = append(slices.Clone(before), ">"+how)
			scripts["the server's "+how+" after "+at] = append(slices.Clone(before), "<"+how)
		}
	}
	for _, how := range []string{halfClose, fullClose, hangUp, resetNow} {
		scripts["an answer and "+how+" after a half-close"] = script{get, ">" + halfClose, ok, "<" + how}
		scripts["a body and "+how+" after a half-close"] = script{ask("PUT / HTTP/1.1", "Content-Length: 4"), ok, "<" + halfClose, ">body", ">" + how}
	}
	compare(t, scripts, nil, everyKind...)
}

// A framer spells HTTP/2 for one sender.
type framer struct {
	bytes.Buffer
	encoder *hpack.Encoder
}

func (f *framer) block(pairs ...string) []byte {
	if f.encoder == nil {
		f.encoder = hpack.NewEncoder(f)
	}
	f.Reset()
	for pair := range slices.Chunk(pairs, 2) {
		_ = f.encoder.WriteField(hpack.HeaderField{Name: pair[0], Value: pair[1]})
	}
	return bytes.Clone(f.Bytes())
}

func (f *framer) headers(stream uint32, flags byte, pairs ...string) string {
	return string(newFrame(frameHeaders, flags|flagEndHeaders, stream, f.block(pairs...)))
}

func raw(kind, flags byte, stream uint32, payload string) string {
	return string(newFrame(kind, flags, stream, []byte(payload)))
}

func call(host, method, path string, more ...string) []string {
	return append([]string{":method", method, ":scheme", "https", ":path", path, ":authority", host}, more...)
}

var greeting = script{
	">" + preface + raw(frameSettings, 0, 0, "\x00\x04\x00\x10\x00\x00"), "<" + raw(frameSettings, 0, 0, "\x00\x03\x00\x00\x00\x07"),
	">" + raw(frameSettings, 1, 0, "") + string(windowFrame(0, 1<<20)), "<" + raw(frameSettings, 1, 0, ""),
}

func TestHTTP2IsUnchanged(t *testing.T) {
	grpc := call("a.test", "POST", "/a%2Fb|/Chat?;", "te", "trailers", "zeta", "1", "content-type", "application/grpc", "cookie", "a", "zeta", "2", "cookie", "b")
	const message = "\x00\x00\x00\x00\x02hi"
	scripts := map[string]script{}
	for name, steps := range map[string]func(c, s *framer) script{
		"a stream in both directions": func(c, s *framer) script {
			return script{
				">" + c.headers(1, 0, grpc...), "<" + s.headers(1, 0, ":status", "200", "zeta", "1", "alpha", "2"),
				">" + raw(frameData, 0, 1, message), "<" + raw(frameData, 0, 1, message),
				">" + raw(frameData, flagPadded, 1, "\x02"+message+"\x00\x00"), ">" + raw(frameData, flagEndStream, 1, ""),
				"<" + raw(frameData, 0, 1, message), "<" + s.headers(1, flagEndStream, "grpc-status", "0"),
				">" + c.headers(3, 0, grpc...), "<" + s.headers(3, flagEndStream, ":status", "200", "grpc-status", "5"), "<" + string(resetFrame(3, codeNoError)),
			}
		},
		"the server ends first": func(c, s *framer) script {
			return script{
				">" + c.headers(1, 0, call("a.test", "PUT", "/", "expect", "100-continue", "content-length", "2")...),
				"<" + s.headers(1, 0, ":status", "100"), "<" + s.headers(1, flagEndStream, ":status", "204"),
				">" + raw(frameData, 0, 1, "hi"), ">" + c.headers(1, flagEndStream, "sum", "1"),
			}
		},
		"streams are reset": func(c, _ *framer) script {
			return script{
				">" + c.headers(1, 0, grpc...) + c.headers(5, 0, grpc...), ">" + string(resetFrame(1, codeCancel)), "<" + string(resetFrame(5, 11)),
				"<" + raw(frameGoAway, 0, 0, "\x00\x00\x00\x05\x00\x00\x00\x0btoo_many_pings"),
			}
		},
		"other frames": func(c, s *framer) script {
			long := string(c.block(call("a.test", "HEAD", "/")...))
			return script{
				">" + raw(framePriority, 0, 9, "\x00\x00\x00\x00\x10") + raw(framePing, 0, 0, "12345678") + raw(0x42, 7, 0, "new"),
				">" + raw(frameHeaders, flagEndStream|flagPadded|flagPriority, 1, "\x01\x00\x00\x00\x09\x20"+long[:3]+"\x00") + raw(frameContinuation, flagEndHeaders, 1, long[3:]),
				"<" + raw(framePing, 1, 0, "12345678") + raw(frameHeaders, flagEndStream, 1, "") + raw(frameContinuation, flagEndHeaders, 1, string(s.block(":status", "200"))),
			}
		},
		"half a frame": func(c, _ *framer) script {
			return script{">" + c.headers(1, 0, grpc...), ">" + raw(frameData, 0, 1, message)[:12], "<" + raw(frameData, 0, 1, message)[:12]}
		},
	} {
		for _, how := range []string{halfClose, fullClose, hangUp, resetNow} {
			for _, who := range []string{">", "<"} {
				scripts[name+", "+who+how] = slices.Concat(greeting, steps(new(framer), new(framer)), script{who + how})
			}
		}
	}
	compare(t, scripts, []string{"h2"}, withoutCredential...)
}

func TestAnUpgradeToHTTP2IsUnchanged(t *testing.T) {
	compare(t, map[string]script{"h2c": slices.Concat(
		script{ask("GET / HTTP/1.1", "Connection: Upgrade", "Upgrade: h2c"), "<HTTP/1.1 101 OK\r\nUpgrade: h2c\r\n\r\n"}, greeting,
		script{"<" + new(framer).headers(1, flagEndStream, ":status", "204"), ">" + new(framer).headers(3, flagEndStream, call("a.test", "GET", "/")...)},
	)}, nil, "http://a.test")
}

func TestTheNegotiatedProtocolIsTheServers(t *testing.T) {
	p := newRoute(t, "a.test")
	lists := [][]string{nil, {"http/1.1"}, {"h2", "http/1.1"}, {"http/1.1", "h2"}, {"grpc-exp", "h2", "http/1.0", "http/1.1"}}
	for _, offered := range lists {
		for _, accepted := range lists[:4] {
			var chosen []string
			for _, direct := range []bool{true, false} {
				client, server := p.pair(t, p.rules[0], direct, offered, accepted)
				chosen = append(chosen, client.Conn.(*tls.Conn).ConnectionState().NegotiatedProtocol, server.Conn.(*tls.Conn).ConnectionState().NegotiatedProtocol)
			}
			if len(slices.Compact(slices.Clone(chosen))) != 1 {
				t.Errorf("%q to %q: %q", offered, accepted, chosen)
			}
		}
	}
}
