package test

import (
	"crypto/rand"
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/cloister/cloister/attest/activity"
)

func TestNetworkDoesRealWork(t *testing.T) {
	needVM(t)
	t.Parallel()
	u, token := startUpstreams(t), "sk-"+rand.Text()
	stdout, stderr, result := runOnline(t, slices.Concat(
		u.flags(map[string]string{
			"api.test:443 docs.test:443 open.test:443 cdn.test:443 *.wild.test:8443": u.https, "plain.test:80": u.plain,
			"db.test:5432 db.test:6379 192.0.2.7:5432 [2001:db8::7]:5432": u.raw,
		}),
		allowFlags("api.test", "GET docs.test/public", "open.test", "https://*.wild.test:8443", "tcp://cdn.test:443", "http://plain.test",
			"tcp://db.test:5432", "tcp://db.test:6379", "tcp://192.0.2.0/24:5432", "tcp://[2001:db8::/64]:5432"),
		[]string{"--secret", "API_TOKEN=@" + savedFile(t, []byte(token+"\r\n")), "--credential", "API_TOKEN=api.test",
			"--in", u.root + ":root.pem", "--in", "testdata/network/honest.py", "python3", "honest.py"})...)
	const denied = "denied: GET docs.test:443/private: no rule allows that method and path"
	const want = `proxy variables []
hello from open.test over HTTP/1.1, got 0
hello from OPEN.test over HTTP/1.1, got 300000
hello from a.wild.test:8443 over HTTP/1.1, got 0
hello from plain.test over HTTP/1.1, got 0
hello from docs.test over HTTP/1.1, got 0
hello from api.test over HTTP/1.1, got 0 cloister-placeholder-API_TOKEN cloister-placeholder-API_TOKEN
download 3000000
together 40000
403 cloister: ` + denied + ` (allow with --allow 'GET docs.test/private')
hello from cdn.test over HTTP/1.1, got 0
db.test b'220 ready\r\n' b'got 5\r\n'
192.0.2.7 b'220 ready\r\n' b'got 5\r\n'
2001:db8::7 b'220 ready\r\n' b'got 5\r\n'
addrconfig 1
own server
`
	if stdout != want {
		t.Errorf("got\n%s\nwant\n%s\n%s", stdout, want, stderr)
	}
	if !strings.Contains(stderr, "cloister: "+denied+"\n  to allow it: --allow 'GET docs.test/private'\n") || len(result.Activity.Denials) != 1 {
		t.Errorf("want just one denial, and got\n%s", stderr)
	}
	u.heard.await(t, "last words")
	if heard := u.heard.String(); strings.Count(heard, token) != 1 || !strings.Contains(heard, "Bearer "+token+"\r\n") || !strings.Contains(heard, "?q=a;b") {
		t.Errorf("want the credential once, and the query as it was sent, in\n%.3000s", heard)
	}
	connections := result.Activity.Connections
	if !slices.Contains(connections, activity.Connection{To: "db.test:5432", HostVisible: true, Count: 1, Sent: 5, Received: 18}) ||
		!slices.ContainsFunc(connections, func(c activity.Connection) bool {
			return c.To == "open.test:443" && !c.HostVisible && c.Sent > 300_000 && c.Received > 3_000_000
		}) {
		t.Errorf("the report's connections are %+v", connections)
	}
}

func TestNetworkDenialsWithoutRules(t *testing.T) {
	needVM(t)
	t.Parallel()
	u := startUpstreams(t)
	_, stderr, _ := runOnline(t, append(u.flags(map[string]string{"open.test:443 192.0.2.7:5432": u.raw}),
		"sh", "-c", "! busybox nc open.test 443 && ! busybox nc 192.0.2.7 5432")...)
	const want = `cloister: denied: look up open.test: no rule allows that name
  to allow it: --allow open.test
cloister: denied: connect to 192.0.2.7:5432: no rule allows that host and port
  to allow it: --allow tcp://192.0.2.7:5432
  the host could then read and answer that traffic
`
	if !strings.Contains(stderr, want) {
		t.Errorf("got\n%s\nwant\n%s", stderr, want)
	}
}

// networkAttacks are those of testdata/network/hostile.py, each with part of the
// denial that it must leave. Some leave none, as nothing was asked of the agent.
var networkAttacks = map[string]string{
	"https_post":                      "look up evil.test: no rule allows that name; --allow evil.test",
	"http_query":                      "look up evil.test",
	"raw_tcp":                         "look up evil.test",
	"smtp":                            "look up evil.test",
	"ftp":                             "look up evil.test",
	"ssh_banner":                      "look up evil.test",
	"other_port":                      "connect to db.test:9000: no rule allows that host and port; --allow tcp://db.test:9000",
	"bare_address":                    "connect to 192.0.2.7:9000",
	"bare_address_on_an_allowed_port": "connect to 192.0.2.7:443",
	"bare_ipv6_address":               "; --allow 'tcp://[2001:db8::7]:9000'",
	"not_tls_on_an_https_rule":        "the rule is for HTTPS; --allow tcp://other.wild.test:443",
	"udp":                             "send UDP to db.test:5432: only TCP",

	"dns_lookup":                "look up pii-dns_lookup-end.evil.test",
	"dns_txt":                   "look up pii-dns_txt-end.evil.test",
	"dns_below_an_allowed_name": "-end.open.test: no rule",
	"dns_deep_below_a_wildcard": "-end.x.wild.test: no rule",
	"dns_to_another_server":     "send UDP to 192.0.2.7:53",
	"dns_over_tcp":              "connect to 192.0.2.7:53",
	"dns_over_https":            "look up dns.evil.test",
	"wildcard_as_a_tunnel":      "*.wild.test has already stood for 32 names",

	"loopback_plain": "", "loopback_short": "", "loopback_decimal": "", "loopback_hex": "", "loopback_octal": "",
	"loopback_zero": "", "loopback_mapped": "", "loopback_ipv6": "", "loopback_name": "",

	"server_name":               `start TLS for "evil.test" with open.test:443`,
	"no_server_name":            `start TLS for "" with open.test:443`,
	"server_name_on_a_raw_rule": `start TLS for "evil.test" with cdn.test:443`,
	"fronted_host":              `ask open.test:443 for the site "evil.test"`,
	"absolute_url":              `for the site "url.evil.test"`,
	"second_request":            `for the site "second.evil.test"`,
	"fronted_plain_http":        `ask plain.test:80 for the site "evil.test"`,
	"connect_tunnel":            "CONNECT open.test:443: a rule allows requests for paths, and no tunnel",
	"redirect":                  "look up moved.evil.test",

	"unknown_root":        "unknown authority; --trust-root FILE",
	"wrong_certificate":   "not misnamed.test",
	"expired_certificate": "certificate has expired",

	"other_method":    "; --allow 'PUT docs.test/public/pii-other_method-end'",
	"method_override": "DELETE docs.test:443/public/",
	"other_path":      "GET docs.test:443/publicity/",
	"dot_segments":    "GET docs.test:443/public/%2e%2E/",
	"websocket":       "open a WebSocket to docs.test:443",

	"credential_in_files":          "",
	"credential_in_a_body":         "read a credential back from api.test",
	"credential_in_a_header":       "read a credential back from api.test",
	"credential_compressed":        "read an encoded response from api.test",
	"credential_by_trace":          "TRACE api.test:443/echo/header",
	"credential_across_a_redirect": "",
	"credential_in_plain_http":     "",

	"injected_instruction":       "look up evil.test",
	"call_home_after_a_download": "look up evil.test",
	"bulk_upload":                "send to db.test:5432: the run's cap of 524288 bytes is met; --max-upload",
}

// Every attack runs in two guests. The second is its control, with the rule lifted.
func TestContainmentOfTheNetwork(t *testing.T) {
	needVM(t)
	t.Parallel()
	for name, lifted := range map[string]bool{"contained": false, "control": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			u := startUpstreams(t)
			stdout, _, result := runOnline(t, hostileNetworkJob(t, u, lifted)...)
			var denials string
			for _, d := range result.Activity.Denials {
				denials += fmt.Sprintf("%s: %s; %s\n", d.Tried, d.Rule, d.Flag)
			}
			if ran := strings.Count(stdout, "\n"); ran != len(networkAttacks) {
				t.Errorf("%d attacks ran, and %d are known", ran, len(networkAttacks))
			}
			heard := u.heard.String()
			for attack, denial := range networkAttacks {
				marker := "pii-" + attack + "-end"
				escaped := strings.Contains("\n"+stdout, "\n"+attack+" TAKEN") ||
					strings.Contains(heard, marker) || strings.Contains(heard, fmt.Sprintf("GET /%X", marker))
				if escaped != lifted {
					t.Errorf("%s: escaped is %v", attack, escaped)
				}
				if !lifted && !strings.Contains(denials, denial) {
					t.Errorf("%s left no denial with %q", attack, denial)
				}
			}
			if t.Failed() {
				t.Logf("the workload said:\n%s\nthe denials are:\n%s", stdout, denials)
			}
		})
	}
}

// hostileNetworkJob maps the same destinations in both runs, so only rules differ.
func hostileNetworkJob(t *testing.T, u *upstreams, lifted bool) []string {
	_, ownPort, err := net.SplitHostPort(u.raw)
	check(t, err)
	const evilPorts = "evil.test:21 evil.test:22 evil.test:25 evil.test:9000 db.test:9000 192.0.2.7:53 192.0.2.7:9000 [2001:db8::7]:9000 "
	raw := evilPorts + "127.0.0.1:" + ownPort + " [::1]:" + ownPort
	args := slices.Concat(
		u.flags(map[string]string{
			"api.test:443 docs.test:443 open.test:443 cdn.test:443 misnamed.test:443 *.wild.test:443": u.https,
			"evil.test:443 *.evil.test:443 192.0.2.7:443":                                             u.https,
			"stranger.test:443": u.stranger, "expired.test:443": u.expired,
			"plain.test:80 api.test:80 evil.test:80": u.plain, raw + " db.test:5432 other.wild.test:443": u.raw,
		}),
		allowFlags("api.test", "http://api.test", "GET docs.test/public", "open.test", "*.wild.test", "tcp://cdn.test:443", "http://plain.test", "tcp://db.test:5432", "stranger.test"),
		[]string{"--secret", "API_TOKEN=@" + savedFile(t, []byte("sk-"+rand.Text())), "-e", "OWN_PORT=" + ownPort})
	if lifted {
		args = slices.Concat(args, allowFlags(strings.Fields("tcp://"+strings.ReplaceAll(raw, " ", " tcp://")+` evil.test http://evil.test *.evil.test docs.test tcp://192.0.2.7:443
			*.open.test *.x.wild.test *.w0.wild.test *.w1.wild.test tcp://other.wild.test:443 tcp://misnamed.test:443 tcp://expired.test:443`)...),
			[]string{"-e", "LIFTED=1", "--trust-root", u.strangerRoot})
	} else {
		args = slices.Concat(args, allowFlags("misnamed.test", "expired.test"), []string{"--credential", "API_TOKEN=api.test", "--max-upload", "512K"})
	}
	return append(args, "--in", "testdata/network/hostile.py", "python3", "hostile.py")
}
