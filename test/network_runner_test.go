package test

import (
	"bufio"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
)

// startConnectProxy notes each request, and joins it to the server at address.
func startConnectProxy(t *testing.T, asked io.Writer, address string) string {
	return listenRaw(t, func(conn net.Conn) {
		r, err := http.ReadRequest(bufio.NewReader(conn))
		if err != nil {
			return
		}
		_, _ = fmt.Fprintln(asked, r.Method, r.Host, r.Header.Get("Proxy-Authorization"))
		server, err := net.Dial("tcp", address)
		if err != nil || r.Host != "far.onion:443" {
			_, _ = io.WriteString(conn, "HTTP/1.1 403 No\r\n\r\n")
			return
		}
		_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = io.Copy(server, conn); _ = server.Close() }()
		_, _ = io.Copy(conn, server)
	})
}

const fetchEach = `
import sys, urllib.request
for url in sys.argv[1:]:
    try: print(urllib.request.urlopen(url).read()[:99].decode())
    except urllib.error.HTTPError as e: print(e.code)
    except Exception as e: print(type(e).__name__)
`

// No resolver is asked for a name under .onion, so only the proxy can reach it.
func TestNetworkOfARemoteRunner(t *testing.T) {
	needVM(t)
	t.Parallel()
	var asked transcript
	u, token := startUpstreams(t), "sk-"+rand.Text()
	runner := startRunner(t, "--allow-map", "api.test:443="+u.https, "--upstream-proxy", "http://me:pw@"+startConnectProxy(t, &asked, u.https))
	status, stdout, stderr := outcome(t, runner.run(t, runner.address, slices.Concat(
		allowFlags("api.test", "far.onion", "barred.onion"),
		[]string{"--simulate", "--trust-root", u.root, "--secret", "key=@" + savedFile(t, []byte(token)), "--credential", "key=far.onion", "--max-download", "256K",
			"--", "python3", "-c", fetchEach,
			"https://api.test/", "https://far.onion/", "https://barred.onion/", "https://other.onion/", "https://api.test/bytes?n=9000000", "https://api.test/"})...))
	const want = "hello from api.test over HTTP/1.1, got 0\nhello from far.onion over HTTP/1.1, got 0\n502\nURLError\nConnectionResetError\n502\n"
	if status != 0 || stdout != want {
		t.Errorf("status %d after\n%s\n%s", status, stdout, stderr)
	}
	requireAll(t, "the run's report", stderr, "connect to barred.onion:443: the host's upstream proxy refused", "look up other.onion", "receive from api.test:443: the run's cap of 262144 bytes")
	if got := asked.String(); got != "CONNECT far.onion:443 Basic bWU6cHc=\nCONNECT barred.onion:443 Basic bWU6cHc=\n" {
		t.Errorf("the proxy was asked\n%s", got)
	}
	if !strings.Contains(u.heard.String(), "Bearer "+token) {
		t.Error("the credential did not arrive")
	}
}
