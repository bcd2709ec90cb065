//go:build linux && amd64

package guest

import (
	"bytes"
	"crypto/ed25519"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// These tests play an owner who is the adversary of whoever approved the manifest.

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantRefusal requires a refusal that says want, or no error if want is empty.
func wantRefusal(t *testing.T, err error, want string) {
	t.Helper()
	if want == "" {
		check(t, err)
	} else if err == nil || !failure(err).Refused || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want a refusal: %q", err, want)
	}
}

func newKey(t *testing.T) (manifest.Bytes32, ed25519.PrivateKey) {
	public, private, err := ed25519.GenerateKey(nil)
	check(t, err)
	return manifest.Bytes32(public), private
}

// launchedFor returns an agent whose evidence is just its report data.
func launchedFor(t *testing.T, digest manifest.Bytes32) *agent {
	a, err := newAgent(func(reportData [64]byte) ([]byte, manifest.Bytes32, error) { return reportData[:], digest, nil })
	check(t, err)
	return a
}

func encoded(t *testing.T, owner manifest.Bytes32, change func(*manifest.Manifest)) []byte {
	m := &manifest.Manifest{
		Version: manifest.Version, Image: manifest.Image{RootHash: manifest.Bytes32{1}, Blocks: 1}, Command: []string{"true"},
		Limits: manifest.Limits{CPUs: 1, Memory: 1, Disk: 1, PIDs: 1}, Owner: owner, Nonce: manifest.Bytes32{1},
	}
	change(m)
	data, err := m.Encode()
	check(t, err)
	return data
}

func TestAdmit(t *testing.T) {
	owner, ownerKey := newKey(t)
	stranger, strangerKey := newKey(t)
	approved := encoded(t, owner, func(*manifest.Manifest) {})
	sealed := encoded(t, owner, func(m *manifest.Manifest) { m.Recipients = []string{"age1x"} })
	for name, c := range map[string]struct {
		launched, sent []byte
		key            ed25519.PrivateKey
		want           string
	}{
		"the owner":           {approved, approved, ownerKey, ""},
		"another command":     {approved, encoded(t, owner, func(m *manifest.Manifest) { m.Command[0] = "sh" }), ownerKey, "another manifest"},
		"a stranger's own":    {approved, encoded(t, stranger, func(*manifest.Manifest) {}), strangerKey, "another manifest"},
		"a stolen manifest":   {approved, approved, strangerKey, "owner key"},
		"a term it cannot do": {sealed, sealed, ownerKey, "sealed output"},
		"with a console":      {approved, approved, ownerKey, "accepts no manifest"},
	} {
		t.Run(name, func(t *testing.T) {
			config, err := wire.TLSConfig(c.key)
			check(t, err)
			near, far := net.Pipe()
			bound := make(chan bool, 1)
			go func() {
				client := tls.Client(near, config)
				conn := wire.NewConn(client)
				var hello wire.Hello
				err := conn.Receive(&hello)
				want, _ := hello.Keys.BindChannel(client.ConnectionState())
				bound <- err == nil && bytes.Equal(hello.Evidence, want[:])
				_ = conn.Send(&wire.Job{Manifest: c.sent})
			}()
			a := launchedFor(t, manifest.Digest(c.launched))
			a.console = name == "with a console"
			server := tls.Server(far, a.tls)
			_, err = a.admit(server, wire.NewConn(server))
			wantRefusal(t, err, c.want)
			if !<-bound {
				t.Error("the evidence does not bind this connection and the agent's keys")
			}
		})
	}
}

// newSession returns a session, and the end on which to say what its owner does.
// The owner cannot listen: what the agent sends is dropped.
func newSession(t *testing.T, m *manifest.Manifest) (*session, *wire.Conn) {
	said := new(bytes.Buffer)
	m.Limits.Disk = 1 << 20
	conn := wire.NewConn(struct {
		io.Reader
		io.Writer
	}{said, io.Discard})
	s := &session{agent: launchedFor(t, manifest.Bytes32{7}), conn: conn, manifest: m, digest: manifest.Bytes32{7}}
	s.job.Disclosure = make(manifest.Disclosure)
	return s, wire.NewConn(said)
}

func TestSecrets(t *testing.T) {
	broker, brokerKey := newKey(t)
	forger, forgerKey := newKey(t)
	value := manifest.NewOpening([]byte("pepper"))
	good := wire.Grant{Name: "salt", Delivery: wire.AsFile, Secret: value}
	for want, c := range map[string]struct {
		named  manifest.Bytes32
		signer ed25519.PrivateKey
		grant  wire.Grant
	}{
		"":                          {broker, brokerKey, good},
		"another release":           {broker, brokerKey, good},
		"no secret from this":       {forger, forgerKey, good},
		"not signed by":             {broker, forgerKey, good},
		`"salt" was not released`:   {broker, brokerKey, wire.Grant{Name: "other", Delivery: wire.AsFile, Secret: value}},
		`for delivery as "file"`:    {broker, brokerKey, wire.Grant{Name: "salt", Delivery: "header", Secret: value}},
		"that the manifest commits": {broker, brokerKey, wire.Grant{Name: "salt", Delivery: wire.AsFile, Secret: manifest.NewOpening(nil)}},
	} {
		s, owner := newSession(t, &manifest.Manifest{Secrets: []manifest.Secret{{Name: "salt", Broker: broker, Value: value.Commitment()}}})
		release, err := wire.SealRelease(c.signer, s.digest, manifest.Bytes32{1}, s.public, []wire.Grant{c.grant})
		check(t, err)
		record := wire.Record{Manifest: s.digest, Nonce: manifest.Bytes32{1}, Guest: s.public.Signing}
		if want == "another release" {
			record.Nonce[0]++
		}
		release.Record, err = wire.SignRecord(c.signer, record)
		check(t, errors.Join(err, owner.Send(&wire.Challenge{Broker: c.named, Nonce: manifest.Bytes32{1}}), owner.Send(release)))
		err = s.receiveSecrets()
		secrets := s.released.files
		wantRefusal(t, err, want)
		if (want == "") != (string(secrets["salt"]) == "pepper") {
			t.Errorf("%q: got secrets %q", want, secrets)
		}
	}
}

func TestAHeaderIsNeverAFile(t *testing.T) {
	broker := manifest.Bytes32{1}
	m := &manifest.Manifest{Secrets: []manifest.Secret{{Name: "token", Broker: broker}}}
	m.Network.Credentials = []manifest.Credential{{Secret: "token", Host: "api.example"}}
	for delivery, want := range map[wire.Delivery]string{"header:api.example": "", "header:other.example": "not released for", wire.AsFile: "not released for"} {
		r := released{files: map[string][]byte{}, headers: map[string][]byte{}}
		wantRefusal(t, r.keep(m, broker, []wire.Grant{{Name: "token", Delivery: delivery, Secret: manifest.Opening{Value: []byte("real")}}}), want)
		if string(r.files["token"]) != manifest.Placeholder("token") || (string(r.headers["token"]) == "real") != (want == "") {
			t.Errorf("%s: kept %q and %q", delivery, r.files, r.headers)
		}
	}
}

// addInput commits to the file or folder approved, and sends the one called sent.
func addInput(t *testing.T, s *session, owner *wire.Conn, name, approved, sent string) {
	var tree manifest.Tree
	check(t, wire.Walk(approved, wire.Digesting(&tree, func(wire.Entry, io.Reader) error { return nil })))
	d := s.job.Disclosure
	s.manifest.Inputs = append(s.manifest.Inputs, manifest.Input{Name: d.Commit(name), Content: d.Commit(tree.Sum())})
	check(t, owner.SendTree(func(send wire.Visitor) error { return wire.Walk(sent, send) }))
}

func TestInputsAreHeldToTheManifest(t *testing.T) {
	t.Chdir(t.TempDir())
	check(t, errors.Join(
		os.WriteFile("code", []byte("approved"), 0o644), os.WriteFile("evil", []byte("changed!"), 0o644),
		os.WriteFile("code+x", []byte("approved"), 0o755), os.Mkdir("lib", 0o755), os.MkdirAll("lib+/extra", 0o755),
	))
	for name, c := range map[string]struct{ name, approved, sent, want string }{
		"as approved":   {"a/b/code", "code", "code", ""},
		"other content": {"code", "code", "evil", "content is not"},
		"other mode":    {"code", "code", "code+x", "mode is not"},
		"one more file": {"lib", "lib", "lib+", "content is not"},
		"escaping name": {"../code", "code", "code", "not a plain relative path"},
	} {
		t.Run(name, func(t *testing.T) {
			s, owner := newSession(t, new(manifest.Manifest))
			addInput(t, s, owner, c.name, c.approved, c.sent)
			dir := t.TempDir()
			wantRefusal(t, s.receiveInputs(dir, os.Getuid(), os.Getgid()), c.want)
			if got, _ := os.ReadFile(filepath.Join(dir, c.name)); c.want == "" && string(got) != "approved" {
				t.Errorf("the input holds %q", got)
			}
		})
	}
	for _, second := range []string{"lib", "lib/sitecustomize.py"} {
		s, owner := newSession(t, new(manifest.Manifest))
		addInput(t, s, owner, "lib", "lib", "lib")
		addInput(t, s, owner, second, "evil", "evil")
		if err := s.receiveInputs(t.TempDir(), os.Getuid(), os.Getgid()); !errors.Is(err, os.ErrExist) {
			t.Errorf("an input named %q after a folder named lib: got %v", second, err)
		}
	}
}

type recorder struct{ signals []uint8 }

func (r *recorder) Signal(number uint8) { r.signals = append(r.signals, number) }
func (*recorder) Resize(wire.Resize)    {}
func (*recorder) CloseStream(wire.Type) {}

func TestOnlyAnInteractiveJobTakesInput(t *testing.T) {
	for _, interactive := range []bool{true, false} {
		s, owner := newSession(t, &manifest.Manifest{Interactive: interactive})
		check(t, errors.Join(owner.Send(&wire.Signal{Number: 15}), owner.SendBytes(wire.Stdin, []byte("more")), owner.SendBytes(wire.Stdin, nil)))
		stdin, feed := io.Pipe()
		var r recorder
		s.stdin, _ = newStream(wire.Stdin, false)
		err := s.obey(&r, feed)
		if !slices.Equal(r.signals, []uint8{15}) {
			t.Errorf("signals = %v", r.signals)
		}
		if !interactive {
			wantRefusal(t, err, "does not allow")
		} else if got, _ := io.ReadAll(stdin); string(got) != "more" {
			t.Errorf("stdin = %q, then %v", got, err)
		}
	}
}

func TestWorkloadMergesImageAndManifest(t *testing.T) {
	image := wire.ImageConfig{Entrypoint: []string{"tini"}, Cmd: []string{"serve"}, Env: []string{"A=image", "PATH=/opt"}, WorkingDir: "app", UID: 7}
	s, _ := newSession(t, new(manifest.Manifest))
	spec, err := s.workload(image)
	if err != nil || !slices.Equal(spec.Args, []string{"tini", "serve"}) || spec.Dir != "/app" || spec.UID != 7 || spec.GID != 1000 {
		t.Errorf("the image alone gives %+v, %v", spec, err)
	}

	s.manifest = &manifest.Manifest{Arguments: manifest.CommandOpening([]string{"ls"}).Commitment()}
	s.job.Disclosure[s.manifest.Arguments] = manifest.CommandOpening([]string{"sh"})
	if spec, err := s.workload(image); err == nil || !failure(err).Refused {
		t.Errorf("another command than the manifest's gives %q, %v", spec.Args, err)
	}

	s.manifest = &manifest.Manifest{Arguments: s.job.Disclosure.Commit("ls\x00"), WorkDir: "/tmp", Env: []manifest.Variable{{Name: "A", Value: s.job.Disclosure.Commit("\xff")}}}
	spec, err = s.workload(image)
	if env := string(bytes.Join(spec.Env, []byte(" "))); err != nil || !slices.Equal(spec.Args, []string{"tini", "ls"}) ||
		spec.Dir != "/tmp" || env != "A=\xff HOME=/home/sandbox PATH=/opt" {
		t.Errorf("with a manifest: %q in %s with %q, %v", spec.Args, spec.Dir, env, err)
	}

	for _, id := range []uint32{0, 1<<32 - 1} {
		if spec, _ := s.workload(wire.ImageConfig{UID: id, GID: id}); spec.UID != 1000 || spec.GID != 1000 {
			t.Errorf("an image with user %d runs as %d:%d", id, spec.UID, spec.GID)
		}
	}

	s.job.Disclosure[s.manifest.Env[0].Value] = manifest.NewOpening([]byte("another value"))
	_, err = s.workload(image)
	wantRefusal(t, err, `the value of "A"`)
}

func TestAHandMadeDiskCannotPointOutside(t *testing.T) {
	dir := t.TempDir()
	check(t, errors.Join(os.WriteFile(dir+"/config.json", []byte(`{"version":1}`), 0o644), os.Symlink("/", dir+"/rootfs")))
	_, err := readConfig(dir)
	wantRefusal(t, err, "not a converted image")
	check(t, errors.Join(os.Remove(dir+"/rootfs"), os.Mkdir(dir+"/rootfs", 0o755)))
	_, err = readConfig(dir)
	check(t, err)
}

func TestOnlyTheNullConsoleIsNone(t *testing.T) {
	for words, want := range map[string]bool{"console=null": false, "console=ttyS0": true, "console=hvc0 console=null": true} {
		if p, err := platformOf(words + " cloister.platform=snp"); err != nil || p.console != want {
			t.Errorf("%q: got %v and %v", words, p.console, err)
		}
	}
}

func TestPlatformComesFromTheCommandLineAlone(t *testing.T) {
	for cmdline, want := range map[string]string{
		"quiet cloister.platform=sim-snp\n": "",
		"quiet":                             "exactly one",
		"cloister.platform=snp cloister.platform=sim-snp": "exactly one",
		"cloister.platform=sgx":                           `cannot attest on platform "sgx"`,
	} {
		if _, err := platformOf(cmdline); (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", cmdline, err, want)
		}
	}
}
