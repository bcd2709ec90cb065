package bundle

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cloister/cloister/launcher/bundle/internal/debiantest"
	"github.com/cloister/cloister/launcher/bundle/internal/sums"
)

// A publisher has a signed release of both kernels.
type publisher struct {
	*slimFixture
	out, key string
}

func newPublisher(t *testing.T) *publisher {
	if testing.Short() {
		t.Skip("builds two bundles")
	}
	f, _ := newFirmwareFixture(t)
	p := &publisher{slimFixture: &slimFixture{fixture: f}, out: t.TempDir(), key: debiantest.SSHKey(t, "ed25519")}
	p.publish(published)
	stock := p.store()
	p.Kernel = Slim
	must(t, publishRelease(t.Context(), p.out, releaseRecord{Version: "v1.2.3", Date: published}, stock, p.store()))
	p.sign()
	return p
}

func (p *publisher) sign() {
	must(p.t, sums.Write(p.out))
	must(p.t, sums.Sign(p.t.Context(), p.out, p.key))
}

// owner has an empty cache, on a system that can build nothing.
func (p *publisher) owner(kernel string) (*fixture, *Release) {
	f := p.elsewhere()
	f.Kernel, f.system = kernel, "darwin/arm64"
	r, err := OpenRelease(p.out, p.key+".pub", kernel)
	must(p.t, err)
	return f, r
}

func TestAReleaseServesASystemThatCannotBuild(t *testing.T) {
	p := newPublisher(t)
	for _, kernel := range []string{Stock, Slim} {
		p.Kernel = kernel
		built := p.open()
		f, r := p.owner(kernel)
		_, err := f.store().open(t.Context())
		wantError(t, err, "cannot be built on darwin/arm64", "setup --release")

		p.mirror.Requests()
		_, err = f.store().installRelease(t.Context(), r)
		must(t, err)
		b := f.open()
		wantFirmware(t, b)
		if b.KernelKind != kernel || string(readFile(t, b.LockFile)) != string(readFile(t, built.LockFile)) || r.Image.RootHash != b.Image.RootHash {
			t.Errorf("%s: the installed bundle is not the publisher's", kernel)
		}
		for _, platform := range []string{"sim-snp", "sim-tdx", "tpm"} {
			for _, cpus := range []int{1, referenceCPUs} {
				got, err := r.Measurement(platform, cpus)
				must(t, err)
				want, err := b.Measurement(platform, cpus)
				if must(t, err); fmt.Sprint(got) != fmt.Sprint(want) {
					t.Errorf("%s %s %d: the release says %x, and the bundle %x", kernel, platform, cpus, got, want)
				}
			}
		}
		_, err = r.Measurement("sim-snp", referenceCPUs+1)
		wantError(t, err, "no measurement for sim-snp with 65 CPUs")

		damage(t, b.Kernel)
		_, err = f.store().installRelease(t.Context(), r)
		must(t, err)
		f.setup()
		f.wantWarnings()
		if asked := p.mirror.Requests(); len(asked) > 0 {
			t.Errorf("asked the mirror for %v", asked)
		}
	}
}

func TestAChangedReleaseIsNotInstalled(t *testing.T) {
	p := newPublisher(t)
	refused := func(agent string, reasons ...string) {
		t.Helper()
		f, r := p.owner(Stock)
		f.Agent = agent
		_, err := f.store().installRelease(t.Context(), r)
		if wantError(t, err, reasons...); len(named(f.Dir, debianPrefix)) > 0 {
			t.Error("it left a bundle")
		}
		f.wantNoLeftovers()
	}
	refused(writeAgent(t, "two"), "another guest agent")
	file := func(name string) string { return filepath.Join(p.out, "cloister_1.2.3_guest-"+name) }
	must(t, os.Rename(file("slim.tar.zst"), file("stock.tar.zst")))
	refused(p.Agent, "stock.tar.zst is not the file that was signed")
	// As if it had been swapped after that check.
	p.sign()
	refused(p.Agent, "vmlinuz in", "not the file in the lock file")
	damage(t, file("stock.lock"))
	refused(p.Agent, "stock.lock is not the file that was signed")
}

func TestTheReleaseFormat(t *testing.T) {
	const dir, key = "testdata/release-v1", "testdata/release-v1.pub"
	r, err := OpenRelease(dir, key, Stock)
	must(t, err)
	m, err := r.Measurement("tdx", 8)
	must(t, err)
	if r.Version != "v0.0.1" || r.Image.Blocks == 0 || len(m.Digest) != 48 || m.RTMRs[0] != nil || len(m.RTMRs[2]) != 48 {
		t.Errorf("got %+v and %x", r, m)
	}
	_, err = OpenRelease(dir, key, Slim)
	wantError(t, err, "no guest with the slim kernel")

	p := &publisher{slimFixture: &slimFixture{fixture: &fixture{t: t}}, out: t.TempDir(), key: debiantest.SSHKey(t, "ed25519")}
	for _, c := range [][3]string{{`"format": 1`, `"format": 2, "date": 0`, "its format is 2"}, {`"v0.0.1"`, `"v0.0.1\nexpires: 2999-01-01"`, "is not a version"}} {
		text := strings.Replace(string(readFile(t, filepath.Join(dir, releaseName))), c[0], c[1], 1)
		must(t, os.WriteFile(filepath.Join(p.out, releaseName), []byte(text), 0o644))
		p.sign()
		_, err = OpenRelease(p.out, p.key+".pub", Stock)
		wantError(t, err, c[2])
	}
}
