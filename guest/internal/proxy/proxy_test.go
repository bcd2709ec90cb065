//go:build linux && amd64

package proxy

import (
	"bufio"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/textproto"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"time"

	"github.com/cloister/cloister/attest/activity"
	"github.com/cloister/cloister/attest/manifest"
)

const secret = "sk-very/secret"

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// start returns the client of a workload that may reach example.com, with a
// credential, and www.example.com. handler plays both.
func start(t testing.TB, h2 bool, handler http.HandlerFunc) (*http.Client, *activity.Recorder) {
	return startAt(t, time.Now, h2, handler)
}

// startAt is start, for an agent whose time is now.
func startAt(t testing.TB, now func() time.Time, h2 bool, handler http.HandlerFunc) (*http.Client, *activity.Recorder) {
	server := httptest.NewUnstartedServer(handler)
	server.EnableHTTP2 = h2
	server.StartTLS()
	t.Cleanup(server.Close)
	r := newRig(t, server.Listener.Addr(), server.Certificate().Raw, now, "example.com", "www.example.com", "down.test")
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: r.roots}, Protocols: new(http.Protocols), DialContext: func(_ context.Context, _, address string) (net.Conn, error) {
		return r.connect(destination(address).Host, 443), nil
	}}
	transport.Protocols.SetHTTP1(!h2)
	transport.Protocols.SetHTTP2(h2)
	t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport, Timeout: patience}, r.log
}

// everything returns all that a workload can see of a response.
func everything(t *testing.T, client *http.Client, url string) string {
	var seen strings.Builder
	ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{
		Got1xxResponse: func(_ int, h textproto.MIMEHeader) error { _, err := fmt.Fprint(&seen, h); return err },
	})
	response, err := client.Do(must(http.NewRequestWithContext(ctx, http.MethodGet, url, nil)))
	if err != nil {
		return err.Error()
	}
	defer func() { _ = response.Body.Close() }()
	body, _ := io.ReadAll(response.Body)
	return fmt.Sprintln(seen.String(), response.Status, response.Header, string(body), response.Trailer)
}

// Each way shows the secret from a host with no credential, which is its control.
func TestACredentialCannotComeBack(t *testing.T) {
	raw := func(text string) func(http.ResponseWriter) {
		return func(w http.ResponseWriter) {
			conn, _, err := http.NewResponseController(w).Hijack()
			if err != nil {
				_, _ = io.WriteString(w, secret) // HTTP/2 has no status line
				return
			}
			_, _ = io.WriteString(conn, text)
			_ = conn.Close()
		}
	}
	ways := map[string]func(http.ResponseWriter){
		"body":        func(w http.ResponseWriter) { _, _ = io.WriteString(w, strings.Repeat(".", bufferSize-5)+secret) },
		"json":        func(w http.ResponseWriter) { _, _ = io.WriteString(w, strings.ReplaceAll(secret, "/", `\/`)) },
		"header":      func(w http.ResponseWriter) { w.Header().Set("Location", "/?"+secret) },
		"early hints": func(w http.ResponseWriter) { w.Header().Set("Link", secret); w.WriteHeader(http.StatusEarlyHints) },
		"trailer": func(w http.ResponseWriter) {
			w.Header().Set("Trailer", "Echo")
			w.WriteHeader(http.StatusOK)
			w.Header().Set("Echo", secret)
		},
		"chunks": func(w http.ResponseWriter) {
			for i := range secret {
				_, _ = io.WriteString(w, secret[i:i+1])
				_ = http.NewResponseController(w).Flush()
			}
		},
		"reason":    raw("HTTP/1.1 200 " + secret + "\r\nConnection: close\r\n\r\n"),
		"malformed": raw(secret + "\r\n\r\n"),
	}
	for _, h2 := range []bool{false, true} {
		client, log := start(t, h2, func(w http.ResponseWriter, r *http.Request) {
			if sent := r.Header.Get("X-Api-Key") == secret; sent != (r.Host == "example.com") || (r.ProtoMajor == 2) != h2 {
				t.Errorf("%s got %s with %v", r.Host, r.Proto, r.Header)
			}
			ways[r.URL.Path[1:]](w)
		})
		for way := range ways {
			if seen := everything(t, client, "https://example.com/"+way); strings.Contains(seen, "secret") {
				t.Errorf("%s, HTTP/2 %v: the workload saw %.300s", way, h2, seen)
			}
			if seen := everything(t, client, "https://www.example.com/"+way); !strings.Contains(seen, "secret") {
				t.Errorf("%s, HTTP/2 %v: the control saw only %.300s", way, h2, seen)
			}
		}
		if text := fmt.Sprint(log.Log()); strings.Contains(text, "secret") || !strings.Contains(text, "masked") {
			t.Errorf("the log is %s", text)
		}
	}
}

// The client here reads bytes, as no library would show all of these.
func TestACredentialIsMaskedWhereverItLies(t *testing.T) {
	const chunked = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
	p, stars := newRoute(t, "example.com"), strings.Repeat("*", len(secret))
	request := func(version string) string { return "GET / HTTP/" + version + "\r\nHost: example.com\r\n\r\n" }
	goAway := raw(frameSettings, 0, 0, "") + raw(frameGoAway, 0, 0, "\x00\x00\x00\x00\x00\x00\x00\x00"+secret)
	for _, c := range [][3]string{
		{request("1.1"), chunked + "3;" + secret + "\r\nsk-\r\nb\r\nvery/secret\r\n0\r\n" + strings.ToUpper(secret) + ": a\r\n\r\n",
			chunked + "3;" + stars + "\r\n***\r\nb\r\n***********\r\n0\r\n" + stars + ": a\r\n\r\n"},
		{request("1.1"), chunked + "e\r\nsk-very/secre", chunked + "e\r\n"},
		{request("1.1"), "HTTP/1.1 200 OK\r\nA: sk-very/secre", ""},
		{request("1.1"), "HTTP/1.1 200 OK\r\n\r\nthe end", "HTTP/1.1 200 OK\r\n\r\nthe end"},
		{request("1.0"), "HTTP/1.1 200 OK\r\n\r\nsk-very/secre", "HTTP/1.1 200 OK\r\n\r\n"},
		{strings.Replace(request("1.1"), "\n", "\nConnection: close\r\n", 1), "HTTP/1.1 200 OK\r\n\r\nsk-very/secre", "HTTP/1.1 200 OK\r\n\r\n"},
		{preface, goAway + raw(0x42, 0, 0, secret), strings.ReplaceAll(goAway, secret, stars)},
	} {
		client, server := p.pair(t, p.rules[0], false, nil, nil)
		must(io.WriteString(client, c[0]))
		must(server.Read(make([]byte, 1000)))
		must(io.WriteString(server, c[1]))
		_ = server.tcp.CloseWrite()
		if got, _ := io.ReadAll(client); string(got) != c[2] {
			t.Errorf("of %q the workload saw %q", c[1], got)
		}
	}
}

// The first response has no body, so the second would pass for it, and end within the credential.
func TestRequestsWithACredentialGoOneAtATime(t *testing.T) {
	const request = "GET / HTTP/1.1\r\nHost: example.com\r\n\r\n"
	p := newRoute(t, "example.com")
	client, server := p.pair(t, p.rules[0], false, nil, nil)
	must(io.WriteString(client, strings.Repeat(request, 3)))
	in := bufio.NewReader(server)
	for _, answer := range []string{ok[1:], "HTTP/1.1 200 OK\r\nContent-Length: 50\r\n\r\n"} {
		must(http.ReadRequest(in))
		must(io.WriteString(server, answer))
		must(io.ReadFull(client, make([]byte, len(answer))))
	}
	reset(client.tcp)
	if rest, _ := io.ReadAll(in); len(rest) > 0 {
		t.Errorf("in the middle of a response the server got %q", rest)
	}
}

// The server answers HEAD with a body, which echoes the workload's text and then the credential.
func TestABodyCannotPassForAResponse(t *testing.T) {
	const request = "HEAD / HTTP/1.1\r\nHost: example.com\r\n\r\n"
	p := newRoute(t, "example.com")
	for _, sent := range []string{request, request + strings.Replace(request, "HEAD", "GET", 1)} {
		client, server := p.pair(t, p.rules[0], false, nil, nil)
		must(io.WriteString(client, sent))
		must(http.ReadRequest(bufio.NewReader(server)))
		must(io.WriteString(server, "HTTP/1.1 200 OK\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 13\r\n\r\n"+secret))
		_ = server.tcp.CloseWrite()
		if got, _ := io.ReadAll(client); strings.Contains(string(got), secret[:3]) {
			t.Errorf("after %q the workload saw %q", sent, got)
		}
	}
}

// The range of a HEAD request gets no margins, so a body would be a piece too short to be recognised.
func TestAResponseToHEADBringsNoBody(t *testing.T) {
	p := newRoute(t, "example.com")
	client, server := p.pair(t, p.rules[0], false, []string{"h2"}, []string{"h2"})
	must(io.WriteString(client, preface+new(framer).headers(1, flagEndStream, call("example.com", "HEAD", "/", "range", "bytes=0-6")...)))
	must(io.ReadFull(server, make([]byte, len(preface)+frameHeadSize)))
	must(io.WriteString(server, raw(frameSettings, 0, 0, "")+
		new(framer).headers(1, 0, ":status", "206", "content-range", "bytes 0-6/14")+raw(frameData, flagEndStream, 1, secret[:7])))
	_ = server.tcp.CloseWrite()
	if got, _ := io.ReadAll(client); !strings.HasSuffix(string(got), raw(frameData, flagEndStream, 1, "")) {
		t.Errorf("the workload saw %q", got)
	}
}

func TestGRPCIsNoWayAroundTheMask(t *testing.T) {
	const short = "\x00\x00\x00\x00\x03" // a message that ends within the credential
	client, _ := start(t, true, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/grpc")
		if name, value, _ := strings.Cut(r.URL.RawQuery, "="); name != "" {
			w.Header().Set(name, value)
		}
		_, _ = io.WriteString(w, short+secret[:3])
		_ = http.NewResponseController(w).Flush()
		_, _ = io.WriteString(w, secret[3:]+r.Header.Get("Grpc-Accept-Encoding"))
	})
	for query, want := range map[string]string{
		"": "***********identity", "Content-Length=27": short + "**************identity", "Grpc-Encoding=gzip": "could not search it for the credential\n",
	} {
		r := must(http.NewRequest(http.MethodPost, "https://example.com/?"+query, nil))
		r.Header = http.Header{"Content-Type": {"application/grpc"}, "Grpc-Accept-Encoding": {"gzip"}}
		response := must(client.Do(r)) //nolint:bodyclose // it is closed, which must hides from the linter
		if got := must(io.ReadAll(response.Body)); !strings.HasSuffix(string(got), want) {
			t.Errorf("%s: got %q", query, got)
		}
		_ = response.Body.Close()
	}
}

// Each message ends in what could start a credential, and the next is sent only once it is answered.
func TestGRPCWithACredential(t *testing.T) {
	client, _ := start(t, true, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "application/grpc")
		_ = http.NewResponseController(w).Flush()
		for word := make([]byte, 1); must(io.ReadFull(r.Body, word)) == 1 && word[0] != '.'; {
			for _, piece := range []string{"\x00\x00\x00\x00\x0f" + secret[:5], r.Header.Get("X-Api-Key")[5:] + string(word)} {
				_, _ = io.WriteString(w, piece)
				_ = http.NewResponseController(w).Flush()
			}
		}
		w.Header().Set(http.TrailerPrefix+"Grpc-Status", "0")
	})
	body, send := io.Pipe()
	response := must(client.Post("https://example.com/Chat", "application/grpc+proto", body)) //nolint:bodyclose // it is closed, which must hides from the linter
	defer func() { _ = response.Body.Close() }()
	for _, word := range []string{"a", "b"} {
		must(io.WriteString(send, word))
		if got := must(io.ReadAll(io.LimitReader(response.Body, 20))); string(got[5:]) != "**************"+word {
			t.Errorf("the message is %q", got)
		}
	}
	must(io.WriteString(send, "."))
	if rest := must(io.ReadAll(response.Body)); len(rest) > 0 || response.Trailer.Get("Grpc-Status") != "0" {
		t.Errorf("the stream ends with %q, %v", rest, response.Trailer)
	}
}

// The frames of these bodies take turns on one connection.
func TestStreamsAreMaskedApart(t *testing.T) {
	client, _ := start(t, true, func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.WriteString(w, strings.Repeat(r.URL.Path+secret, 50_000))
	})
	_ = must(client.Head("https://example.com")).Body.Close() //nolint:bodyclose // it is closed, which must hides from the linter
	var all sync.WaitGroup
	for i := range 8 {
		all.Go(func() {
			path := fmt.Sprint("/", i)
			response := must(client.Get("https://example.com" + path)) //nolint:bodyclose // it is closed, which must hides from the linter
			if got := must(io.ReadAll(response.Body)); string(got) != strings.Repeat(path+"**************", 50_000) {
				t.Errorf("%s has %d bytes, and starts %.50q", path, len(got), got)
			}
			_ = response.Body.Close()
		})
	}
	all.Wait()
}

func TestHTTP2KeepsItsFieldsBesideACredential(t *testing.T) {
	p := newRoute(t, "example.com")
	client, server := p.pair(t, p.rules[0], false, []string{"h2"}, []string{"h2"})
	sent := call("example.com", "GET", "/a%2Fb|", "zeta", "1", "x-api-key", "none", "cookie", "a", "zeta", strings.Repeat("~", 20000), "cookie", "b")
	answer := []string{":status", "200", "zeta", "1", "alpha", "2", "zeta", "3"}
	must(io.WriteString(client, preface+new(framer).headers(1, flagEndStream, sent...)))
	read := func(from end, skip int) (pairs []string) {
		in := newPeer(from)
		must(in.in.Discard(skip))
		for _, f := range must(newBlockReader(in, maxRequestHead).read(must(in.peekFrame()))).fields {
			pairs = append(pairs, f.name, f.value)
		}
		return pairs
	}
	if sent[11] = secret; !slices.Equal(read(server, len(preface)), sent) {
		t.Error("the server got other fields")
	}
	must(io.WriteString(server, raw(frameSettings, 0, 0, "")+new(framer).headers(1, flagEndStream, answer...)))
	if got := read(client, frameHeadSize); !slices.Equal(got, answer) {
		t.Errorf("the client got %q", got)
	}
}

func TestMaskAcrossReads(t *testing.T) {
	text := "sk-" + secret + secret + "\nsk-very/secre"
	body := newMaskedBody(io.NopCloser(iotest.OneByteReader(strings.NewReader(text))), &mask{hide: []string{secret}, found: func() {}})
	if err := iotest.TestReader(body, []byte(strings.ReplaceAll(text, secret, "**************"))); err != nil {
		t.Error(err)
	}
	if right, wrong := body.masker.undecided([]byte("\nsk-v")), body.masker.undecided([]byte("\nsk-x")); right != wrong {
		t.Errorf("a right guess has %d bytes held back, and a wrong one %d", right, wrong)
	}
}

func TestOneCredentialDoesNotUnmaskAnother(t *testing.T) {
	body := newMaskedBody(io.NopCloser(iotest.OneByteReader(strings.NewReader("<"+secret+">"))), &mask{hide: []string{secret[:1], secret}, found: func() {}})
	if got, _ := io.ReadAll(body); string(got) != "<"+strings.Repeat("*", len(secret))+">" {
		t.Errorf("the workload saw %s", got)
	}
}

func TestAKeyInTheUsersPlaceIsHidden(t *testing.T) {
	for value, want := range map[string]bool{"key:": true, "0123456789abcdef:x-oauth-basic": true, "api:key": false} {
		h, err := newHeader(manifest.Credential{Scheme: "Basic"}, []byte(value))
		if user, _, _ := strings.Cut(value, ":"); err != nil || slices.Contains(h.Hide, user) != want {
			t.Errorf("%s: hides %q, %v", value, h.Hide, err)
		}
	}
}

// The upstream goes on only once the workload has answered, so a stall is a timeout.
func TestStreamsStayLive(t *testing.T) {
	next := make(chan struct{})
	client, _ := start(t, false, func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Upgrade") == "" {
			_, _ = io.WriteString(w, "data: sk-\n")
			_ = http.NewResponseController(w).Flush()
			<-next
			return
		}
		conn, _, _ := http.NewResponseController(w).Hijack()
		_, _ = io.WriteString(conn, "HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
		_, _ = io.CopyN(conn, conn, 4)
		_ = conn.Close()
	})
	defer close(next)
	events, err := client.Get("https://example.com/")
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = events.Body.Close() }()
	if line, _ := bufio.NewReader(events.Body).ReadString('\n'); line != "data: sk-\n" {
		t.Errorf("the first event is %q", line)
	}
	for host, want := range map[string]string{"www.example.com": "ping", "example.com": "could show the credential"} {
		request := must(http.NewRequest(http.MethodGet, "https://"+host, nil))
		request.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {"websocket"}}
		socket, err := client.Transport.RoundTrip(request)
		if err != nil {
			t.Fatal(err)
		}
		if w, ok := socket.Body.(io.Writer); ok {
			_, _ = io.WriteString(w, "ping")
		}
		if got, _ := io.ReadAll(socket.Body); !strings.Contains(string(got), want) {
			t.Errorf("a WebSocket to %s gives %q", host, got)
		}
		_ = socket.Body.Close()
	}
}

func TestASuggestedRuleShowsWhetherTheHostSeesIt(t *testing.T) {
	for to, want := range map[string]string{
		"a.test:443": "a.test", "a.test:8443": "https://a.test:8443", "a.test:80": "http://a.test", "a.test:5432": "tcp://a.test:5432",
		"192.0.2.7:443": "tcp://192.0.2.7:443", "[2001:db8::7]:80": "'tcp://[2001:db8::7]:80'",
	} {
		if got := destinationFlag(destination(to)); got != "--allow "+want {
			t.Errorf("for %s: %s", to, got)
		}
	}
}

// The second connection could resume the first one's session, and see no certificate.
func TestCertificatesAreJudgedAtTheAgentsTime(t *testing.T) {
	var years, requests atomic.Int32
	client, _ := startAt(t, func() time.Time { return time.Now().AddDate(int(years.Load()), 0, 0) }, false, func(w http.ResponseWriter, _ *http.Request) {
		requests.Add(1)
		w.Header().Set("Connection", "close")
	})
	if seen := everything(t, client, "https://example.com/"); !strings.Contains(seen, "200 OK") {
		t.Errorf("today: %s", seen)
	}
	years.Store(500)
	if seen := everything(t, client, "https://example.com/"); !strings.Contains(seen, "certificate has expired") || requests.Load() != 1 {
		t.Errorf("later, after %d requests: %s", requests.Load(), seen)
	}
}
