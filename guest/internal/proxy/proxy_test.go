//go:build linux && amd64

package proxy

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httptrace"
	"net/netip"
	"net/textproto"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"time"

	"github.com/cloister/cloister/attest/activity"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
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
func start(t *testing.T, h2 bool, handler http.HandlerFunc) (*http.Client, *activity.Recorder) {
	return startAt(t, time.Now, h2, handler)
}

// startAt is start, for an agent whose time is now.
func startAt(t *testing.T, now func() time.Time, h2 bool, handler http.HandlerFunc) (*http.Client, *activity.Recorder) {
	server := httptest.NewUnstartedServer(handler)
	server.EnableHTTP2 = h2
	server.StartTLS()
	t.Cleanup(server.Close)
	m := &manifest.Manifest{Egress: []manifest.Egress{{Host: "example.com", Port: 443}, {Host: "www.example.com", Port: 443}}}
	m.Network.Roots = [][]byte{server.Certificate().Raw}
	m.Network.Credentials = []manifest.Credential{{Secret: "key", Host: "example.com", Header: "x-api-key"}}
	config, log := must(NewConfig(m, map[string][]byte{"key": []byte(secret + "\n")})), new(activity.Recorder)
	p := must(New(config, func() (net.Conn, error) {
		near, far := net.Pipe()
		upstream, err := net.Dial("tcp", server.Listener.Addr().String())
		go func() {
			must(wire.ReadDestination(far))
			must(far.Write(binary.BigEndian.AppendUint64([]byte{byte(wire.Reached)}, uint64(now().UnixMilli()))))
			go func() { _, _ = io.Copy(upstream, far); _ = upstream.Close() }()
			_, _ = io.Copy(far, upstream)
			_ = far.Close()
		}()
		return near, err
	}, log))
	listener := must(net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}))
	t.Cleanup(func() { _ = listener.Close() })
	roots := x509.NewCertPool()
	roots.AddCert(must(x509.ParseCertificate(config.Authority)))
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, Protocols: new(http.Protocols), DialContext: func(_ context.Context, _, address string) (net.Conn, error) {
		conn, err := net.Dial("tcp", listener.Addr().String())
		p.Take(must(listener.AcceptTCP()), netip.AddrPortFrom(fixedAddress(m.Egress, destination(address).Host), 443))
		return conn, err
	}}
	transport.Protocols.SetHTTP1(!h2)
	transport.Protocols.SetHTTP2(h2)
	t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport}, log
}

// everything returns all that a workload can see of a response.
func everything(t *testing.T, client *http.Client, url string) string {
	var seen strings.Builder
	ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{
		Got1xxResponse: func(_ int, h textproto.MIMEHeader) error { _, err := fmt.Fprint(&seen, h); return err },
	})
	response, err := client.Do(must(http.NewRequestWithContext(ctx, http.MethodGet, url, nil)))
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = response.Body.Close() }()
	body, _ := io.ReadAll(response.Body)
	return fmt.Sprintln(seen.String(), response.Status, response.Header, string(body), response.Trailer)
}

// Each way shows the secret from a host with no credential, which is its control.
func TestACredentialCannotComeBack(t *testing.T) {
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
		"malformed": func(w http.ResponseWriter) {
			conn, _, err := http.NewResponseController(w).Hijack()
			if err != nil {
				_, _ = io.WriteString(w, secret) // HTTP/2 has no status line
				return
			}
			_, _ = io.WriteString(conn, secret+"\r\n\r\n")
			_ = conn.Close()
		},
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

func TestMaskAcrossReads(t *testing.T) {
	text := "sk-" + secret + secret + "\nsk-very/secre"
	body := &maskedBody{
		ReadCloser: io.NopCloser(iotest.OneByteReader(strings.NewReader(text))),
		mask:       &mask{hide: []string{secret}, found: func() {}}, response: new(http.Response),
	}
	if err := iotest.TestReader(body, []byte(strings.ReplaceAll(text, secret, "**************"))); err != nil {
		t.Error(err)
	}
	if right, wrong := body.undecided([]byte("\nsk-v")), body.undecided([]byte("\nsk-x")); right != wrong {
		t.Errorf("a right guess has %d bytes held back, and a wrong one %d", right, wrong)
	}
}

func TestOneCredentialDoesNotUnmaskAnother(t *testing.T) {
	body := &maskedBody{
		ReadCloser: io.NopCloser(iotest.OneByteReader(strings.NewReader("<" + secret + ">"))),
		mask:       &mask{hide: []string{secret[:1], secret}, found: func() {}}, response: new(http.Response),
	}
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
		socket, err := client.Do(request)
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
