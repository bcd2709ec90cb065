//go:build unix

package launcher

import (
	"errors"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"filippo.io/age"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys/seal"
	"github.com/cloister/cloister/policies"
)

func described(t *testing.T, c Client, job Job) (*plan, error) {
	c.Dirs = Dirs{Cache: t.TempDir(), State: "p/state"}
	p, err := c.draft(job)
	check(t, err)
	return p, p.describeInputs(t.Context())
}

func TestAFolderThatWouldNotArriveAsItIsIsRefused(t *testing.T) {
	identity, err := age.GenerateX25519Identity()
	check(t, err)
	sealer := seal.Sealer{Key: seal.Key{KeyID: seal.KeyID{Broker: manifest.Bytes32{1}, Name: "k", Version: 1}, Recipient: identity.Recipient()}}
	for want, spoil := range map[string]func() error{
		`"p/d/x" is a link to "/etc/passwd"`: func() error { return os.Symlink("/etc/passwd", "p/d/x") },
		`"p/d/x" is a link to "../../p/a"`:   func() error { return os.Symlink("../../p/a", "p/d/x") },
		`"p/d/x" is sealed`: func() error {
			return seal.ToFile("p/d/x", func(w io.Writer) error { return sealer.Stream(w, strings.NewReader("x")) })
		},
		"too long or too deep": func() error { return os.MkdirAll("p/d"+strings.Repeat("/x", 130), 0o755) },
	} {
		t.Chdir(t.TempDir())
		check(t, errors.Join(os.MkdirAll("p/d", 0o755), os.WriteFile("p/a", nil, 0o644), os.Symlink("../d/../a", "p/d/inside"), spoil()))
		job := Job{Inputs: []Input{{Path: "p"}}}
		if _, err := described(t, Client{}, job); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "p/.cloisterignore") {
			t.Errorf("got %v, want %s and a cure", err, want)
		}
		if err := sealer.Path(io.Discard, "p"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("to seal it gives %v, want %s", err, want)
		}
		if strings.HasSuffix(want, "is sealed") {
			_, err := described(t, Client{}, Job{Inputs: []Input{{Path: "p"}, {Path: "p/d/x"}}})
			check(t, err)
		}
		check(t, os.WriteFile("p/.cloisterignore", []byte("d/x\n"), 0o644))
		_, err := described(t, Client{}, job)
		check(t, err)
	}
}

func TestNamingItsSecretsGivesAFolderItsWholeDigest(t *testing.T) {
	t.Chdir(t.TempDir())
	digest := func() string {
		var tree manifest.Tree
		check(t, wire.Walk("p", wire.Digesting(&tree, func(wire.Entry, io.Reader) error { return nil })))
		return tree.Sum()
	}
	check(t, errors.Join(os.Mkdir("p", 0o755), os.WriteFile("p/code", nil, 0o644)))
	without := digest()
	check(t, errors.Join(os.WriteFile("p/.env", nil, 0o644), os.WriteFile("p/token", nil, 0o644)))
	whole := digest()
	check(t, os.Mkdir("p/state", 0o700))
	for want, inputs := range map[string][]Input{
		without: {{Path: "p", Name: "app"}},
		whole:   {{Path: "p/token", Name: "app/token"}, {Path: "p", Name: "app"}, {Path: "p/.env", Name: "app/.env"}},
	} {
		var told string
		p, err := described(t, Client{SecretFiles: []string{"p/token"}, Warn: func(line string) { told += line }}, Job{Inputs: inputs})
		check(t, err)
		if got, _ := p.disclosure.Open(p.manifest.Inputs[0].Content); got != want || len(p.manifest.Inputs) != 1 {
			t.Errorf("%v: got %s among %d, want %s", inputs, got, len(p.manifest.Inputs), want)
		}
		if strings.Contains(told, `--in "p/.env:app/.env"`) != (want == without) {
			t.Errorf("%v: the user is told %s", inputs, told)
		}
	}
}

func TestTimesAreSentAsCommittedUnlessThePolicyRestricts(t *testing.T) {
	t.Chdir(t.TempDir())
	check(t, errors.Join(os.Mkdir("p", 0o755), os.Chtimes("p", time.Unix(5, 6), time.Unix(5, 6))))
	job := Job{Inputs: []Input{{Path: "p"}}}
	p, err := described(t, Client{}, job)
	check(t, errors.Join(err, os.WriteFile("p/lock", nil, 0o644), os.Remove("p/lock")))
	var sent wire.Attributes
	check(t, p.inputs[0].walkAsCommitted(func(e wire.Entry, _ io.Reader) error { sent.Add(e); return nil }))
	if committed, _ := p.disclosure.Open(p.manifest.Inputs[0].Attributes); committed != sent.Sum() {
		t.Errorf("committed to %q, and sent %q", committed, sent.Sum())
	}

	job.Policy, err = policies.Parse("policy", []byte("version: 1\nplatforms: {sim-snp: {measurements: any, products: any}}\nmanifest: {image: any, command: any, limits: any}\n"))
	check(t, err)
	p, err = described(t, Client{}, job)
	if check(t, err); p.manifest.Inputs[0].Attributes != (manifest.Commitment{}) {
		t.Error("a job whose own policy restricts it commits to times")
	}
}
