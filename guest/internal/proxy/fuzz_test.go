//go:build linux && amd64

package proxy

import (
	"bufio"
	"bytes"
	"cmp"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"path"
	"slices"
	"strings"
	"testing"

	"golang.org/x/net/dns/dnsmessage"
	xhttp2 "golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/cloister/cloister/attest/activity"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/test/fuzztest"
)

// unconnected returns a proxy that has no way to dial.
func unconnected(rules ...manifest.Egress) *Proxy {
	return &Proxy{rules: rules, names: newNames(rules), log: new(activity.Recorder)}
}

func checkHints(t *testing.T, p *Proxy) {
	for _, d := range p.log.Log().Denials {
		if strings.ContainsAny(d.Flag, "$`;&|*\"\\\n") || strings.Count(d.Flag, "'")%2 != 0 {
			t.Fatalf("a person is told to type %q", d.Flag)
		}
	}
}

// Only an allowed name gets an address, and that address stands for it alone.
func FuzzLookup(f *testing.F) {
	for _, name := range []string{"a.test.", "X.w.test.", "x.y.w.test.", "localhost.", "1.0.18.198.in-addr.arpa.", "$(a).test."} {
		query := dnsmessage.Message{Questions: []dnsmessage.Question{{Name: dnsmessage.MustNewName(name), Type: dnsmessage.TypeA, Class: dnsmessage.ClassINET}}}
		f.Add(must(query.Pack()))
	}
	f.Fuzz(func(t *testing.T, query []byte) {
		p := unconnected(manifest.Egress{Host: "a.test", Port: 443}, manifest.Egress{Host: "*.w.test", Port: 443})
		packed := p.Answer(query)
		if checkHints(t, p); packed == nil {
			return
		}
		var reply dnsmessage.Message
		fuzztest.Must(t, reply.Unpack(packed))
		if len(packed) > 512 || !reply.Response || !bytes.Equal(packed[:2], query[:2]) || len(reply.Answers) > 1 || len(reply.Additionals) > 0 {
			t.Fatalf("the reply is %v", reply)
		}
		for _, answer := range reply.Answers {
			addr := netip.AddrFrom4(answer.Body.(*dnsmessage.AResource).A)
			to := p.target(netip.AddrPortFrom(addr, 443))
			if !addr.IsLoopback() && (len(to.rules) == 0 || !strings.EqualFold(to.Host+".", reply.Questions[0].Name.String())) {
				t.Fatalf("%q is at %v, which is %v", reply.Questions[0].Name, addr, to)
			}
		}
	})
}

// A recording is a connection that reads from one buffer and writes to another.
type recording struct {
	net.Conn
	in, out bytes.Buffer
}

func (r *recording) Read(p []byte) (int, error)  { return r.in.Read(p) }
func (r *recording) Write(p []byte) (int, error) { return r.out.Write(p) }

// The opening of a raw connection is passed on byte for byte, and is TLS only for the allowed name.
func FuzzClientHello(f *testing.F) {
	for _, name := range []string{"a.test", "b.test", ""} {
		client := new(recording)
		_ = tls.Client(client, &tls.Config{ServerName: name, InsecureSkipVerify: true, CurvePreferences: []tls.CurveID{tls.X25519}}).Handshake() // it gets no answer
		hello := client.out.Bytes()
		f.Add(hello)
		rest := len(hello) - 5 - 10
		f.Add(slices.Concat(hello[:3], []byte{0, 10}, hello[5:15], hello[:3], []byte{byte(rest >> 8), byte(rest)}, hello[15:])) // in two records
	}
	f.Add([]byte("SSH-2.0-\r\n"))
	rules := []manifest.Egress{{Host: "a.test", Port: 443, HostVisible: true}}
	f.Fuzz(func(t *testing.T, data []byte) {
		p, conn := unconnected(rules...), &recording{in: *bytes.NewBuffer(data)}
		var opening []byte
		var err error
		fuzztest.Allocates(t, 1<<20+64*len(data), func() { opening, err = p.readOpening(conn, target{wire.Destination{Host: "a.test", Port: 443}, rules}) })
		if conn.out.Len() > 0 || (err != nil) != (len(p.log.Log().Denials) > 0) {
			t.Fatalf("answered %q, logged %v and returned %v", conn.out.Bytes(), p.log.Log(), err)
		}
		if err != nil {
			return
		}
		if !bytes.Equal(append(opening, conn.in.Bytes()...), data) {
			t.Fatalf("passed on %q", opening)
		}
		if bytes.HasPrefix(data, []byte{22, 3}) && !bytes.Contains(bytes.ToLower(handshakeBytes(opening)), []byte("a.test")) {
			t.Fatal("TLS without the allowed name is passed on")
		}
	})
}

// handshakeBytes joins the content of the handshake records in a stream.
func handshakeBytes(stream []byte) (joined []byte) {
	for len(stream) >= 5 {
		end := min(5+int(stream[3])<<8+int(stream[4]), len(stream))
		if stream[0] == 22 {
			joined = append(joined, stream[5:end]...)
		}
		stream = stream[end:]
	}
	return joined
}

// relayed returns what a server gets of the bytes that a workload sends, if it says nothing itself.
func relayed(t *testing.T, text string) []byte {
	rules := []manifest.Egress{{Host: "a.test", Port: 80, HostVisible: true, Methods: []string{"GET", "POST"}, Path: "/v1"}}
	p, client, server := unconnected(rules...), &recording{in: *bytes.NewBufferString(text)}, new(recording)
	gone := newWorkload(new(net.TCPConn), target{wire.Destination{Host: "a.test", Port: 80}, rules}, nil, func() {})
	c := newHTTP1(&session{Proxy: p, workload: gone, client: newPeer(client), server: newPeer(server)})
	c.http2.greeted.Store(true)
	_ = c.requests()
	checkHints(t, p)
	return server.out.Bytes()
}

func checkRequest(t *testing.T, host, target string, methods ...string) {
	sent, _, _ := strings.Cut(target, "?")
	if _, rest, absolute := strings.Cut(sent, "://"); absolute && sent[0] != '/' {
		sent = rest[strings.Index(rest+"/", "/"):]
	}
	for range 3 { // as it is, decoded, and decoded again
		if !strings.HasPrefix(path.Clean(strings.ReplaceAll(sent, `\`, "/"))+"/", "/v1/") {
			t.Fatalf("%q leads to %q", target, sent)
		}
		if decoded, err := url.PathUnescape(sent); err == nil {
			sent = decoded
		}
	}
	if !strings.HasPrefix(strings.ToLower(host), "a.test") || slices.ContainsFunc(methods, func(m string) bool { return m != http.MethodGet && m != http.MethodPost }) {
		t.Fatalf("%q passes for %q", methods, host)
	}
}

// What passes is unchanged, and another parser finds in it only requests within the rule.
func FuzzRequest(f *testing.F) {
	for _, start := range []string{
		"GET /v1/a?b=c HTTP/1.1", "GET /v1/%2e%2E/x HTTP/1.1", "GET /v1/a;/.b/%2fc HTTP/1.0", "POST https://u@a.test:443/v1 HTTP/1.1\r\nContent-Length: 0",
		"GET /v1 HTTP/1.1\r\nX-HTTP-Method-Override: POST", "GET /v1 HTTP/1.1\r\nX_Original_URL: /x", "GET /v1/ HTTP/1.1\r\nUpgrade: h2c",
		"GET /v1/ HTTP/1.1\r\nUpgrade: websocket", "CONNECT a.test:443 HTTP/1.1", "OPTIONS * HTTP/1.1",
		"GET /" + strings.Repeat("long", 100) + " HTTP/1.1", "POST /v1 HTTP/1.1\r\nTransfer-Encoding: chunked", "POST /v1 HTTP/1.1\r\nContent-Length: 13",
	} {
		f.Add(start + "\r\nHost: a.test\r\n\r\n1;a\r\nb\r\n0\r\n\r\nGET /v2 HTTP/1.1\r\nHost: a.test\r\n\r\n")
	}
	f.Fuzz(func(t *testing.T, text string) {
		got := relayed(t, text)
		if strings.HasPrefix(text, preface) {
			return
		} else if !strings.HasPrefix(text, string(got)) {
			t.Fatalf("passed on %q", got)
		}
		for in := bufio.NewReader(bytes.NewReader(got)); ; {
			r, err := http.ReadRequest(in)
			if err != nil {
				return
			}
			checkRequest(t, r.Host, r.RequestURI, append(r.Header.Values("X-Http-Method-Override"), r.Method)...)
			if _, err := io.Copy(io.Discard, r.Body); err != nil {
				return
			}
		}
	})
}

// The same holds for frames, also after a request has been dropped from among them.
func FuzzFrames(f *testing.F) {
	c := new(framer)
	f.Add(greeting[0][1+len(preface):] + greeting[2][1:] + c.headers(1, 0, call("a.test", "POST", "/v1", "content-length", "1")...) + raw(frameData, flagPadded, 1, "\x01a\x00") +
		c.headers(1, flagEndStream, "a", "b") + c.headers(3, 0, call("a.test", "GET", "/v2")...) + c.headers(5, 0, call("a.test", "GET", "/v1")...))
	f.Fuzz(func(t *testing.T, text string) {
		frames := xhttp2.NewFramer(nil, bytes.NewReader(relayed(t, preface+text)[len(preface):]))
		frames.ReadMetaHeaders = hpack.NewDecoder(firstTableSize, nil)
		for frame, err := frames.ReadFrame(); err == nil; frame, err = frames.ReadFrame() {
			if h, ok := frame.(*xhttp2.MetaHeadersFrame); ok && len(h.PseudoFields()) > 0 {
				checkRequest(t, cmp.Or(h.PseudoValue("authority"), "a.test"), h.PseudoValue("path"), h.PseudoValue("method"))
			}
		}
	})
}

// What a server sends arrives unchanged. If its host has a credential, no parser finds that in it.
func FuzzResponse(f *testing.F) {
	f.Add("HTTP/1.1 103 A\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\nsk-\r\nb\r\nvery/secret\r\n0\r\nA: " + secret + "\r\n\r\n")
	f.Add("HTTP/1.0 200 " + secret + "\nContent-Length: 14\n\n" + secret)
	f.Add(raw(frameSettings, 0, 0, "") + new(framer).headers(1, 0, ":status", "200", "a", secret) + raw(frameData, flagPadded, 1, "\x01sk-\x00") + raw(frameData, flagEndStream, 1, secret[3:]))
	f.Fuzz(func(t *testing.T, text string) {
		p := unconnected()
		p.headers = []Header{{Host: "example.com", Hide: []string{secret}}}
		relay := func(host string) []byte {
			client, gone := new(recording), newWorkload(new(net.TCPConn), target{}, nil, func() {})
			c := newHTTP1(&session{p, gone, newPeer(client), newPeer(&recording{in: *bytes.NewBufferString(text)}), p.credentialsFor(host)})
			c.http2.replies[1] = &reply{method: http.MethodGet}
			_ = c.responses()
			return client.out.Bytes()
		}
		if got := relay("a.test"); len(p.log.Log().Denials) == 0 && (!strings.HasPrefix(text, string(got)) || len(got) < len(text) && text[0] != 0) {
			t.Fatalf("passed on %q", got)
		}
		got := relay("example.com")
		var seen bytes.Buffer
		if response, err := http.ReadResponse(bufio.NewReader(bytes.NewReader(got)), nil); err == nil {
			_, _ = seen.ReadFrom(response.Body)
			_ = response.Body.Close()
		}
		frames := xhttp2.NewFramer(nil, bytes.NewReader(got))
		frames.ReadMetaHeaders = hpack.NewDecoder(firstTableSize, nil)
		for frame, err := frames.ReadFrame(); err == nil; frame, err = frames.ReadFrame() {
			if data, ok := frame.(*xhttp2.DataFrame); ok {
				seen.Write(data.Data())
			} else if head, ok := frame.(*xhttp2.MetaHeadersFrame); ok {
				fmt.Fprint(&seen, head.Fields)
			}
		}
		if strings.Contains(seen.String(), secret) {
			t.Fatalf("the workload saw %q", got)
		}
	})
}

// pieces gives out data in reads of the given sizes.
type pieces struct{ data, sizes []byte }

func (p *pieces) Read(b []byte) (int, error) {
	if len(p.data) == 0 {
		return 0, io.EOF
	}
	if len(p.sizes) > 0 {
		b, p.sizes = b[:min(len(b), 1+int(p.sizes[0]%16))], p.sizes[1:]
	}
	n := copy(b, p.data)
	p.data = p.data[n:]
	return n, nil
}

// However a response is cut into reads, exactly the bytes of a credential are masked.
func FuzzMask(f *testing.F) {
	f.Add("a/a", false, []byte("x a/a/a\n a\\/a"), []byte{2, 0, 0, 1})
	f.Add("me:pw", true, []byte("pw bWU6cHc= me:p"), []byte{0, 3, 3})
	f.Fuzz(func(t *testing.T, value string, basic bool, body, sizes []byte) {
		h, err := newHeader(manifest.Credential{Scheme: map[bool]string{true: "Basic"}[basic]}, []byte(value))
		if err != nil {
			return
		}
		want := bytes.Clone(body)
		for i := range body {
			for _, form := range h.Hide {
				if bytes.HasPrefix(body[i:], []byte(form)) {
					copy(want[i:], strings.Repeat("*", len(form)))
				}
			}
		}
		got, err := io.ReadAll(newMaskedBody(io.NopCloser(&pieces{body, sizes}), &mask{h.Hide, func() {}}))
		if err != nil || !bytes.Equal(got, want) {
			t.Fatalf("got %q, %v, want %q", got, err, want)
		}
	})
}
