package keys

import (
	"bytes"
	"context"
	"crypto/hpke"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/sim"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/policies"
)

// serveVariable makes the test program a server of the Home that it holds.
const serveVariable = "CLOISTER_TEST_SERVE"

// simDir is that of the guests' installation, which no server here shares.
var simDir string

var authority = sync.OnceValue(func() *sim.Authority { return must(sim.Open(simDir)) })

func TestMain(m *testing.M) {
	if text := os.Getenv(serveVariable); text != "" {
		debug.SetGCPercent(GCPercent)
		var home Home
		must(0, json.Unmarshal([]byte(text), &home))
		server, listener := must(home.Open(context.Background(), Options{Rate: 1e6})), listen()
		fmt.Println(listener.Addr())
		panic(server.Serve(context.Background(), listener, nil))
	}
	// Its keys take seconds to make, so it is the one that the end-to-end tests keep.
	simDir = filepath.Join(must(os.UserCacheDir()), "cloister-test", "state", "simulator")
	os.Exit(m.Run())
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func wantError(tb testing.TB, err error, code Code, text string) {
	tb.Helper()
	if e, ok := errors.AsType[*Error](err); !ok || e.Code != code || !strings.Contains(e.Message, text) {
		tb.Errorf("got %v, want %s: %s", err, code, text)
	}
}

func wantText(tb testing.TB, err error, text string) {
	tb.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		tb.Errorf("got %v, want %q", err, text)
	}
}

func failed(err error, check string) bool {
	e, ok := errors.AsType[*Error](err)
	return ok && e.Code == Refused && slices.Contains(checkNames(e.Checks), check)
}

var goodMeasurement = bytes.Repeat([]byte{1}, 48)

const waivers = "allow: [any_code, local_secrets]"

// policyText is unwaivedText with the waivers that an open policy needs.
func policyText(measurement []byte, rest string) []byte {
	if before, terms, ok := strings.Cut(rest, "release: {"); ok {
		return unwaivedText(measurement, before+"release: {"+waivers+", "+terms)
	}
	return unwaivedText(measurement, rest+"\nrelease: {"+waivers+"}")
}

// unwaivedText accepts a guest's measurement, and then says rest.
func unwaivedText(measurement []byte, rest string) []byte {
	authority()
	roots := strings.ReplaceAll(string(must(os.ReadFile(filepath.Join(simDir, "roots.pem")))), "\n", "\n  ")
	return fmt.Appendf(nil, "version: 1\nplatforms: {sim-snp: {measurements: %x, products: any}}\nsimulator_roots: |\n  %s\n%s\n", measurement, roots, rest)
}

func anyJob() []byte { return policyText(goodMeasurement, "manifest: any") }

// A guest is an honest one, until a test changes it.
type guest struct {
	sim.Guest
	key     hpke.PrivateKey
	job     policies.Job
	signing manifest.Bytes32
}

func newGuest(broker manifest.Bytes32, names ...string) *guest {
	m := &manifest.Manifest{
		Version: manifest.Version, Image: manifest.Image{RootHash: manifest.Bytes32{1}, Blocks: 1},
		Limits: manifest.Limits{CPUs: 1, Memory: 1, Disk: 1, PIDs: 1}, Owner: manifest.Bytes32{1}, Nonce: manifest.Bytes32{1},
	}
	for _, name := range names {
		m.Secrets = append(m.Secrets, manifest.Secret{Name: name, Broker: broker})
	}
	return &guest{
		sim.Guest{Platform: attest.SimSNP, Measurement: goodMeasurement}, must(wire.NewEncryptionKey()),
		policies.Job{Manifest: m, Disclosure: make(manifest.Disclosure)}, manifest.Bytes32{7},
	}
}

func (g *guest) digest() manifest.Bytes32 { return manifest.Digest(must(g.job.Manifest.Encode())) }

func (g *guest) answer(c wire.Challenge) Request {
	digest, hardware := g.digest(), g.Guest
	hardware.HostData = digest[:]
	keys := wire.Keys{Signing: g.signing, Encryption: g.key.PublicKey().Bytes()}
	return Request{Nonce: c.Nonce, Guest: keys, Evidence: must(authority().Attest(hardware, keys.BindRelease(c))), Job: g.job}
}

func (g *guest) request(b Releaser) Request { return g.answer(must(b.Challenge(context.Background()))) }

// fetch returns the values that b releases, joined by commas, and its record.
func (g *guest) fetch(b Releaser) (string, *wire.Record, error) {
	c, err := b.Challenge(context.Background())
	if err != nil {
		return "", nil, err
	}
	release, err := b.Release(context.Background(), g.answer(c))
	if err != nil {
		return "", nil, err
	}
	var values []string
	for _, grant := range must(release.Open(g.digest(), c, g.key)) {
		values = append(values, string(grant.Secret.Value))
	}
	return strings.Join(values, ","), must(release.Record.Open(b.Key())), nil
}

func fetchError(b Releaser, name string) error {
	_, _, err := newGuest(b.Key(), name).fetch(b)
	return err
}

func wantValue(tb testing.TB, b Releaser, name, want string) {
	tb.Helper()
	if got, _, err := newGuest(b.Key(), name).fetch(b); got != want {
		tb.Errorf("%s: got %q, %v, want %q", name, got, err, want)
	}
}

func listen() net.Listener { return must(net.Listen("tcp", "127.0.0.1:0")) }

func newHome(tb testing.TB, store string, masterKeys ...string) Home {
	tb.Helper()
	home := Home{Dir: tb.TempDir(), Store: store, MasterKeys: masterKeys}
	check(tb, only(home.Init(tb.Context())))
	return Home{Dir: home.Dir}
}

// A site is a server in this process, with its operator.
type site struct {
	*Server
	url, monitor string
	operator     *Client
	stop         func()
}

func serve(tb testing.TB, home Home, options Options) *site {
	tb.Helper()
	server, err := home.Open(tb.Context(), options)
	check(tb, err)
	api, monitor := listen(), listen()
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- server.Serve(ctx, api, monitor) }()
	s := &site{Server: server, url: api.Addr().String(), monitor: "http://" + monitor.Addr().String()}
	s.stop = sync.OnceFunc(func() {
		cancel()
		check(tb, errors.Join(<-done, server.Close()))
	})
	tb.Cleanup(s.stop)
	s.operator = connect(tb, s.url, must(ReadToken(home.path(tokenFile))))
	return s
}

func connect(tb testing.TB, url, token string) *Client {
	c := must(Connect(url, token))
	tb.Cleanup(func() { check(tb, c.Close()) })
	return c
}

func in(c *Client, tenant string) *Client { return &Client{Tenant: tenant, key: c.key, link: c.link} }

func issue(tb testing.TB, c *Client, t Token) string {
	tb.Helper()
	text, _, err := c.CreateToken(tb.Context(), t)
	check(tb, err)
	return text
}

func (s *site) client(tb testing.TB, tenant string, scopes ...Scope) *Client {
	tb.Helper()
	return connect(tb, s.url, issue(tb, in(s.operator, tenant), Token{Scopes: scopes}))
}

func putSecret(tb testing.TB, c *Client, name, value string, policy []byte) {
	tb.Helper()
	check(tb, only(c.Put(tb.Context(), name, []byte(value), policy)))
}

// readLog returns a tenant's export, which must verify, and its entries.
func readLog(tb testing.TB, c *Client, saved ...[]byte) (lines []string, entries []Entry) {
	tb.Helper()
	var export bytes.Buffer
	check(tb, c.ExportLog(tb.Context(), &export))
	lines = slices.Collect(strings.Lines(export.String()))
	_, n, err := VerifyLog(&export, c.Key(), saved...)
	check(tb, err)
	entries = make([]Entry, n)
	for i := range entries {
		check(tb, json.Unmarshal([]byte(lines[i]), &entries[i]))
	}
	return lines, entries
}

func lastEntry(tb testing.TB, c *Client) Entry {
	tb.Helper()
	_, entries := readLog(tb, c)
	return entries[len(entries)-1]
}
