package host

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// offline opens a gateway that has no network. Every name resolves to answers, and
// what it would have dialled is only noted.
func offline(t *testing.T, g Gateway, answers string, rules ...string) (*guestGateway, *[]string) {
	t.Helper()
	var list []manifest.Egress
	for _, text := range rules {
		if strings.Contains(text, ":") {
			text = "tcp://" + text
		}
		e, err := manifest.ParseEgress(text)
		if err != nil {
			t.Fatal(err)
		}
		list = append(list, e)
	}
	calls := new([]string)
	g.resolve = func(_ context.Context, name string) (all []netip.Addr, _ error) {
		*calls = append(*calls, "resolve "+name)
		for text := range strings.FieldsSeq(answers) {
			all = append(all, netip.MustParseAddr(text))
		}
		return all, nil
	}
	g.dial = func(_ context.Context, address string) (net.Conn, error) {
		*calls = append(*calls, "dial "+address)
		return nil, errors.New("offline")
	}
	return g.open(Spec{Egress: list}), calls
}

func TestGatewayRefusesWhatANameResolvesTo(t *testing.T) {
	for answer := range strings.FieldsSeq(`127.0.0.1 127.9.9.9 0.0.0.0 10.1.1.1 172.31.0.1 192.168.1.1 100.64.0.1 169.254.169.254
		168.63.129.16 224.0.0.1 255.255.255.255 :: ::1 ::ffff:127.0.0.1 ::127.0.0.1 fe80::1 fe80::1%lo fec0::1 fd00:ec2::254 ff02::1
		64:ff9b::a9fe:a9fe 64:ff9b:1::1 2002:7f00:1:: 2001::1`) {
		g, calls := offline(t, Gateway{}, answer, "a.test", "0.0.0.0/0:443", "[::/0]:443")
		if _, reach := g.connect(t.Context(), wire.Destination{Host: "a.test", Port: 443}); reach != wire.NotPublic || len(*calls) != 1 {
			t.Errorf("%s: answer %d after %q", answer, reach, *calls)
		}
	}
}

func TestGatewayDials(t *testing.T) {
	mapped := Gateway{PublicOnly: true, Map: map[string]string{"a.test:443": "127.0.0.1:1", "*.w.test:443": "127.0.0.1:2", "b.test:443": "127.0.0.1:3"}}
	for _, c := range []struct {
		gateway                    Gateway
		rules, answers, host, want string
	}{
		{Gateway{}, "a.test", "10.0.0.1 11.0.0.1 2a00::1 64:ff9b::b00:1", "a.test", "resolve a.test,dial 11.0.0.1:443,dial [2a00::1]:443,dial [64:ff9b::b00:1]:443"},
		{Gateway{}, "a.test 10.0.0.0/8:443", "::ffff:10.0.0.1", "a.test", "resolve a.test,dial 10.0.0.1:443"},
		{Gateway{}, "a.test 10.0.0.0/8:22", "10.0.0.1", "a.test", "resolve a.test"},
		{Gateway{}, "a.test:22", "11.0.0.1", "a.test", ""},
		{Gateway{}, "a.test", "11.0.0.1", "b.test", ""},
		{Gateway{}, "127.0.0.1:443", "", "127.0.0.1", "dial 127.0.0.1:443"},
		{Gateway{PublicOnly: true}, "127.0.0.1:443", "", "127.0.0.1", ""},
		{Gateway{}, "169.254.0.0/16:443", "", "169.254.169.254", ""},
		{Gateway{}, "169.254.169.254:443", "", "169.254.169.254", "dial 169.254.169.254:443"},
		{Gateway{}, "0.0.0.0/0:443", "", "2130706433", ""},
		{Gateway{}, "[::/0]:443", "", "::ffff:7f00:1", ""},
		{mapped, "a.test", "", "a.test", "dial 127.0.0.1:1"},
		{mapped, "*.w.test", "", "x.w.test", "dial 127.0.0.1:2"},
		{mapped, "a.test", "", "b.test", ""},
	} {
		g, calls := offline(t, c.gateway, c.answers, strings.Fields(c.rules)...)
		g.connect(t.Context(), wire.Destination{Host: c.host, Port: 443})
		if got := strings.Join(*calls, ","); got != c.want {
			t.Errorf("%s under %q: got %q, want %q", c.host, c.rules, got, c.want)
		}
	}
}

func TestGatewayBoundsAWildcard(t *testing.T) {
	g, calls := offline(t, Gateway{}, "", "*.w.test")
	for i := range 100 {
		g.connect(t.Context(), wire.Destination{Host: fmt.Sprintf("n%d.w.test", i%50), Port: 443})
	}
	if len(*calls) != 2*manifest.MaxWildcardNames {
		t.Errorf("the resolver was asked %d times", len(*calls))
	}
}

func TestGatewayThroughAProxy(t *testing.T) {
	for _, c := range []struct {
		answers, status string
		want            wire.Reach
	}{{"", "200 OK", wire.Reached}, {"11.0.0.1", "403 No", wire.ProxyFailed}, {"10.0.0.1", "200 OK", wire.NotPublic}} {
		g, _ := offline(t, Gateway{Proxy: func(string) (*url.URL, error) { return url.Parse("http://me:p%40ss@proxy.test:3128") }}, c.answers, "a.test:25")
		g.dial = func(_ context.Context, address string) (net.Conn, error) {
			near, far := net.Pipe()
			go func() {
				defer func() { _ = far.Close() }()
				r, err := http.ReadRequest(bufio.NewReader(far))
				if err != nil || address+" "+r.Method+" "+r.Host+" "+r.Header.Get("Proxy-Authorization") != "proxy.test:3128 CONNECT a.test:25 Basic bWU6cEBzcw==" {
					t.Errorf("%s was sent %v, %v", address, r, err)
				}
				_, _ = io.WriteString(far, "HTTP/1.1 "+c.status+"\r\n\r\n220 ready")
			}()
			return near, nil
		}
		agent, guest := net.Pipe()
		go func() { g.serve(t.Context(), guest, wire.ServiceRelay); _ = guest.Close() }()
		_, _ = agent.Write(wire.Destination{Host: "a.test", Port: 25}.Append(nil))
		want := string(rune(c.want))
		if c.want == wire.Reached {
			want += "\x00\x09220 ready\x00\x00"
		}
		if got, _ := io.ReadAll(io.LimitReader(agent, int64(len(want)))); string(got) != want {
			t.Errorf("%+v: the guest got %q", c, got)
		}
		_ = agent.Close()
	}
}

// The guest here counts nothing, as one that its workload has taken over.
func TestGatewayCapsBytes(t *testing.T) {
	const ten, reached, met = "0123456789", string(rune(wire.Reached)), string(rune(wire.CapMet))
	for _, c := range []struct {
		spec     Spec
		up, down string
	}{
		{Spec{}, ten + ten + ten, strings.Repeat(reached+ten, 3)},
		{Spec{MaxUpload: 15}, ten + "01234", reached + ten + reached + ten + met},
		{Spec{MaxDownload: 15}, ten, reached + ten + reached + "012345" + met},
		{Spec{MaxDownload: 20}, ten + ten, reached + ten + reached + ten + met},
	} {
		to, heard := wire.Destination{Host: "a.test", Port: 25}, make(chan []byte, 1)
		c.spec.Egress = []manifest.Egress{{Host: to.Host, Port: to.Port}}
		g := Gateway{Map: map[string]string{to.String(): "server"}, dial: func(context.Context, string) (net.Conn, error) {
			near, far := net.Pipe()
			go func() {
				_, _ = io.WriteString(far, ten)
				got, _ := io.ReadAll(far)
				heard <- got
			}()
			return near, nil
		}}.open(c.spec)
		var up, down string
		for range 3 {
			agent, guest := net.Pipe()
			_ = agent.SetDeadline(time.Now().Add(time.Minute))
			go g.serve(t.Context(), keptOpen{guest}, wire.ServiceRelay)
			_, _ = agent.Write(to.Append(nil))
			buf := make([]byte, 100)
			n, _ := agent.Read(buf)
			if down += string(buf[:n]); string(buf[:n]) == reached {
				n, _ = agent.Read(buf)
				if down += string(buf[2:n]); n == 2+len(ten) {
					_, _ = io.WriteString(agent, "\x00\x0a"+ten)
				}
				_ = agent.Close()
				up += string(<-heard)
			}
		}
		if up != c.up || down != c.down {
			t.Errorf("%+v: the server got %q and the guest %q", c, up, down)
		}
	}
}

// keptOpen can be read after Close, as a stream of the link can.
type keptOpen struct{ net.Conn }

func (keptOpen) Close() error { return nil }
