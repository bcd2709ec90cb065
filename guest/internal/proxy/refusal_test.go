//go:build linux && amd64

package proxy

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"
)

// Each is followed by a request that a server might find in it. The first is the control.
func TestWhatCouldHideARequestIsRefused(t *testing.T) {
	const start, hidden = "POST /v1 HTTP/1.1\r\nHost: a.test\r\n", "GET /hidden HTTP/1.1\r\nHost: a.test\r\n\r\n"
	const chunked = start + "Transfer-Encoding: chunked\r\n\r\n"
	p := newRoute(t, "GET,POST http://a.test/v1")
	for _, c := range []struct{ sent, passed, answer string }{
		{start + "\r\n", start + "\r\n", ""},
		{sent: start + "Content-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", answer: "400"},
		{sent: start + "Content-Length: 0\r\nContent-Length: 38\r\n\r\n", answer: "400"},
		{sent: start + "Content-Length: +38\r\n\r\n", answer: "400"},
		{sent: start + "Content-Length: 038\r\n\r\n", answer: "400"},
		{sent: start + "Content-Length : 38\r\n\r\n", answer: "400"},
		{sent: start + "Content_Length: 38\r\n\r\n", answer: "400"},
		{sent: start + "Content-Length: 38\r\nConnection: content-length\r\n\r\n", answer: "400"},
		{sent: start + "Transfer-Encoding: xchunked\r\n\r\n", answer: "400"},
		{sent: start + "Transfer-Encoding: chun\u212aed\r\n\r\n", answer: "400"},
		{sent: start + "Transfer-Encoding: chunked\r\nTransfer-Encoding: identity\r\n\r\n", answer: "400"},
		{sent: start + "A: b\r\n Content-Length: 38\r\n\r\n", answer: "400"},
		{sent: start + "A: b\rContent-Length: 38\r\n\r\n", answer: "400"},
		{sent: start + "A: b\nContent-Length: 38\r\n\r\n", answer: "400"},
		{sent: start + "A: " + strings.Repeat("b", maxRequestHead) + "\r\n\r\n", answer: "400"},
		{sent: start + strings.Repeat("A:\r\n", maxFields) + "\r\n", answer: "400"},
		{sent: start + strings.Repeat("X-Original-URL: /v1\r\n", 8) + "\r\n", answer: "400"},
		{sent: start + "Host: b.test\r\n\r\n", answer: "400"},
		{sent: strings.Replace(chunked, "1.1", "1.0", 1), answer: "400"},
		{sent: "GET /v1/\t/hidden HTTP/1.1\r\nHost: a.test\r\n\r\n", answer: "400"},
		{sent: "GET /v1\r\n\r\n", answer: "400"},
		{sent: "GET /v1 HTTP/1.0\r\n\r\n", answer: "403"},
		{sent: "GET http://a.test/v1 HTTP/1.1\r\nHost: b.test\r\n\r\n", answer: "403"},
		{sent: "GET http://a.test@b.test/v1 HTTP/1.1\r\nHost: a.test\r\n\r\n", answer: "403"},
		{sent: "GET /v1/%u002e%u002e/ HTTP/1.1\r\nHost: a.test\r\n\r\n", answer: "403"},
		{sent: "GET /v1/\xc0\xae\xc0\xae/ HTTP/1.1\r\nHost: a.test\r\n\r\n", answer: "403"},
		{sent: start + "X_Original_URL: /hidden\r\n\r\n", answer: "403"},
		{sent: start + "X-Forwarded-Host: b.test\r\n\r\n", answer: "403"},
		{sent: start + "Forwarded: for=a; Host=b.test\r\n\r\n", answer: "403"},
		{sent: start + "Upgrade: h2c, WebSocket\r\n\r\n", answer: "403"},
		{chunked + "26;\n\r\n", chunked, "reset"},
		{chunked + "26;a=\"\r\n", chunked, "reset"},
		{chunked + "0x26\r\n", chunked, "reset"},
		{chunked + "100000026\r\n", chunked, "reset"},
		{chunked + "1\r\nabc", chunked + "1\r\na", "reset"},
		{chunked + "0\r\n\n", chunked + "0\r\n", "reset"},
		{chunked + "0\r\nX-HTTP-Method: PUT\r\n\r\n", chunked + "0\r\n", "reset"},
		{chunked + "0\r\n", chunked + "0\r\n", "reset"},
		// The server does not answer as HTTP/2.
		{preface, preface, ""},
		{preface + raw(frameSettings, 0, 0, hidden), preface, ""},
		{preface + raw(0x42, 0, 0, hidden), preface, ""},
	} {
		client, server := p.pair(t, p.rules[0], false, nil, nil)
		must(io.WriteString(client, c.sent+hidden))
		if c.answer != "" {
			if got, err := io.ReadAll(client); !strings.Contains(fmt.Sprintf("%.12s %v", got, err), c.answer) {
				t.Errorf("%.200q is answered %q, %v", c.sent, got, err)
			}
		} else {
			_ = client.tcp.CloseWrite()
		}
		got := make([]byte, len(c.passed))
		must(io.ReadFull(server, got))
		reset(client.tcp)
		if rest, _ := io.ReadAll(server); string(got) != c.passed || len(rest) > 0 {
			got = append(got, rest...)
			t.Errorf("of %.200q the server got %.200q", c.sent, got)
		}
	}
}

func TestWhatCouldHideARequestInHTTP2IsRefused(t *testing.T) {
	p := newRoute(t, "GET,POST a.test/v1")
	good := call("a.test", "POST", "/v1")
	for name, frames := range map[string]func(*framer) (passed, refused string){
		"a line break": refusedHead(append(good, "a", "b\r\nc: d")),
		"a space":      refusedHead(call("a.test", "GET", "/v1/ HTTP/1.1")),
		"two paths":    refusedHead(append(good, ":path", "/hidden")),
		"a late path":  refusedHead(slices.Concat(good[:4], good[6:], []string{"a", "b"}, good[4:6])),
		"a scheme":     refusedHead(slices.Concat(good[:3], []string{"https://b.test/?"}, good[4:])),
		"another host": refusedHead(append(good, "host", "b.test")),
		"another site": refusedHead(call("b.test", "GET", "/v1")),
		"another path": refusedHead(call("a.test", "GET", "/hidden")),
		"chunks":       refusedHead(append(good, "transfer-encoding", "chunked")),
		"a tunnel":     refusedHead(call("a.test", "CONNECT", "/v1")),
		"a WebSocket":  refusedHead(call("a.test", "CONNECT", "/v1", ":protocol", "websocket")),
		"a body too long": func(f *framer) (string, string) {
			return f.headers(1, 0, append(good, "content-length", "1")...), raw(frameData, 0, 1, "aGET /hidden")
		},
		"a path in trailers": func(f *framer) (string, string) {
			return f.headers(1, 0, good...), f.headers(1, flagEndStream, ":path", "/hidden")
		},
		"an earlier stream": func(f *framer) (string, string) {
			return f.headers(3, 0, good...), f.headers(1, flagEndStream, call("a.test", "GET", "/hidden")...)
		},
	} {
		client, server := p.pair(t, p.rules[0], false, []string{"h2"}, []string{"h2"})
		passed, refused := frames(new(framer))
		must(io.WriteString(server, raw(frameSettings, 0, 0, "")))
		must(io.WriteString(client, preface+passed+refused))
		_ = client.tcp.CloseWrite()
		if got, _ := io.ReadAll(server); string(got) != preface+passed {
			t.Errorf("%s: the server got %q", name, got)
		}
	}
}

func refusedHead(pairs []string) func(*framer) (string, string) {
	pairs = slices.Clone(pairs)
	return func(f *framer) (string, string) {
		return "", f.headers(1, 0, pairs...) + raw(frameData, 0, 1, "body") + string(windowFrame(1, 9)) + string(resetFrame(1, codeCancel))
	}
}

func TestARefusalComesInItsTurn(t *testing.T) {
	p := newRoute(t, "http://a.test/v1")
	client, server := p.pair(t, p.rules[0], false, nil, nil)
	must(io.WriteString(client, "GET /v1 HTTP/1.1\r\nHost: a.test\r\n\r\nGET /v2 HTTP/1.1\r\nHost: a.test\r\n\r\n"))
	eventually(t, "the second was denied", func() bool { return len(p.log.Log().Denials) == 1 })
	must(io.WriteString(server, ok[1:]))
	if got := string(must(io.ReadAll(client))); !strings.HasPrefix(got, ok[1:]+"HTTP/1.1 403 ") || !strings.Contains(got, "GET a.test:80/v2: no rule") {
		t.Errorf("got %q", got)
	}
}

func TestOnlyAProtocolThatWasJudgedIsSwitchedTo(t *testing.T) {
	p := newRoute(t, "http://a.test")
	for _, c := range [][3]string{{"websocket", "websocket", "101"}, {"TLS/1.0", "TLS/1.0", "502"}, {"h2c", "websocket", "502"}} {
		client, server := p.pair(t, p.rules[0], false, nil, nil)
		must(io.WriteString(client, "GET / HTTP/1.1\r\nHost: a.test\r\nUpgrade: "+c[0]+"\r\n\r\nunjudged\n"))
		in := bufio.NewReader(server)
		must(http.ReadRequest(in))
		must(io.WriteString(server, "HTTP/1.1 101 OK\r\nUpgrade: "+c[1]+"\r\n\r\n"))
		status := must(bufio.NewReader(client).ReadString('\n'))
		_ = client.Close()
		if rest, _ := io.ReadAll(in); !strings.Contains(status, c[2]) || (len(rest) > 0) != (c[2] == "101") {
			t.Errorf("%q: the client got %q, and the server %q", c, status, rest)
		}
	}
}

// The server takes the first request for HEAD, and announces a body as long as its next head.
func TestABodyCannotPassForASwitchOfProtocols(t *testing.T) {
	const body = "HTTP/1.1 101 OK\r\nUpgrade: websocket\r\n\r\n"
	head := fmt.Sprintf("HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n", len(body))
	p := newRoute(t, "http://a.test/v1")
	client, server := p.pair(t, p.rules[0], false, nil, nil)
	must(io.WriteString(client, "head /v1 HTTP/1.1\r\nHost: a.test\r\n\r\n"+
		"GET /v1 HTTP/1.1\r\nHost: a.test\r\nUpgrade: websocket\r\n\r\nGET /hidden HTTP/1.1\r\nHost: a.test\r\n\r\n"))
	in := bufio.NewReader(server)
	must(http.ReadRequest(in))
	must(fmt.Fprintf(server, "HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n", len(head)))
	_ = server.SetReadDeadline(time.Now().Add(time.Second / 2))
	if _, err := http.ReadRequest(in); err == nil {
		_ = server.SetReadDeadline(time.Now().Add(patience))
		must(io.WriteString(server, head+body))
		next, _ := in.ReadString('\n')
		t.Errorf("in the middle of a response the server got an upgrade, and then %q", next)
	}
}

// Each side would end the connection if its table or its window were out of step.
func TestHTTP2GoesOnAfterARefusal(t *testing.T) {
	large, remotes := bytes.Repeat([]byte("a"), 300_000), map[string]bool{}
	client, _ := start(t, true, func(w http.ResponseWriter, r *http.Request) {
		remotes[r.RemoteAddr] = true
		if w.Header().Set("Echo", r.Header.Get("Note")); r.URL.Path == "/gzip" {
			w.Header().Set("Content-Encoding", "gzip")
		}
		_, _ = w.Write(must(io.ReadAll(r.Body)))
	})
	for _, host := range []string{"www.example.com", "example.com"} {
		for i := range 24 {
			r, want := must(http.NewRequest(http.MethodPost, "https://"+host, bytes.NewReader(large))), string(large)
			if r.Header.Set("Note", fmt.Sprint("note ", i/3)); i%3 == 0 {
				r.Header.Set("X-Forwarded-Host", "b.test")
				want = "cloister: denied: ask"
			} else if i%3 == 1 && host == "example.com" {
				r.URL.Path, want = "/gzip", "cloister: denied: read an encoded"
			}
			response := must(client.Do(r)) //nolint:bodyclose // it is closed, which must hides from the linter
			if body := must(io.ReadAll(response.Body)); !strings.HasPrefix(string(body), want) || len(body) == len(large) && response.Header.Get("Echo") != r.Header.Get("Note") {
				t.Fatalf("%s, request %d: %v %.200s", host, i, response.Header, body)
			}
			_ = response.Body.Close()
		}
	}
	if len(remotes) != 2 {
		t.Errorf("there were %d connections", len(remotes))
	}
}

func TestAnUnreachableServerIsNamed(t *testing.T) {
	for _, h2 := range []bool{false, true} {
		client, _ := start(t, h2, nil)
		if seen := everything(t, client, "https://down.test/"); !strings.Contains(seen, "502") || !strings.Contains(seen, "the host could not connect") {
			t.Errorf("HTTP/2 %v: %s", h2, seen)
		}
	}
}
