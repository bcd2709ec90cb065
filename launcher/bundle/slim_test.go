package bundle

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/launcher/bundle/internal/debian"
	"github.com/cloister/cloister/launcher/bundle/internal/debiantest"
	"github.com/cloister/cloister/launcher/bundle/internal/slim"
)

// A slimFixture has a compiler that takes no time. Like the real one, it makes
// a kernel that depends on every package given to it.
type slimFixture struct {
	*fixture
	compilations int
	impossible   error
	// flaw makes the compiler's output differ from that of an earlier run.
	flaw string
}

func newSlimFixture(t *testing.T) *slimFixture {
	f := &slimFixture{fixture: newFixture(t)}
	f.Kernel = Slim
	f.publish(published)
	return f
}

// publish adds source and tools, and newer versions of the packages named.
func (f *slimFixture) publish(date time.Time, newer ...string) {
	var packages []debiantest.Package
	for _, name := range append([]string{slim.SourcePackage}, slim.Tools...) {
		if !slices.Contains(trixie.ImagePackages, name) {
			packages = append(packages, debiantest.Package{Name: name, Version: "1"})
		}
	}
	for _, name := range newer {
		packages = append(packages, debiantest.Package{Name: name, Version: "2:1"})
	}
	f.mirror.Publish("trixie-security", date, packages...)
	f.pin()
}

func (f *slimFixture) store() *store {
	s := f.fixture.store()
	s.compiler = compiler{func() error { return f.impossible }, f.compile}
	return s
}

func (f *slimFixture) compile(_ context.Context, _ string, debs []string, _ func(string)) (slim.Kernel, error) {
	f.compilations++
	inputs := []byte(f.flaw)
	for _, deb := range debs {
		inputs = append(inputs, readFile(f.t, deb)...)
	}
	image := append([]byte(kernelPackages(f.t, "6.12.1")[1].Files["boot/vmlinuz-6.12.1"]), make([]byte, 512)...)
	copy(image[0x202:], "HdrS")
	image[0x20e] = 0x80
	copy(image[0x280:], "6.12.1-cloister "+debian.Sum(inputs).SHA256)
	return slim.Kernel{Image: image, Config: []byte("CONFIG_A=y\n")}, nil
}

func (f *slimFixture) setup(wantCompilations int) *Bundle {
	f.t.Helper()
	b := f.succeed(f.store().setup)
	if f.compilations != wantCompilations {
		f.t.Errorf("compiled %d times so far, want %d", f.compilations, wantCompilations)
	}
	return b
}

func (f *slimFixture) wantNotBuilt() {
	f.t.Helper()
	f.mirror.Requests()
	compilations := f.compilations
	if _, err := f.store().open(f.t.Context()); !errors.Is(err, ErrSlimNotBuilt) {
		f.t.Errorf("error = %v, want ErrSlimNotBuilt", err)
	}
	if len(f.mirror.Requests()) > 0 || f.compilations > compilations {
		f.t.Error("Open fetched or compiled")
	}
}

func TestSlimLivesBesideStock(t *testing.T) {
	f := newSlimFixture(t)
	f.wantNotBuilt()
	built := f.setup(1)
	if built.KernelKind != Slim || built.KernelVersion != "6.12.1-cloister" || bytes.Contains(readFile(t, built.Initrd), []byte(".ko\x00")) {
		t.Errorf("got the %s kernel %s, or an initrd with modules", built.KernelKind, built.KernelVersion)
	}
	f.Kernel = ""
	if stock := f.setup(1); stock.KernelKind != Stock || stock.KernelVersion != "6.12.1" {
		t.Errorf("the default is the %s kernel %s", stock.KernelKind, stock.KernelVersion)
	}
	f.Kernel, f.Agent = Slim, writeAgent(t, "two")
	if again := f.succeed(f.store().open); again.Kernel != built.Kernel || again.Initrd == built.Initrd || f.compilations != 1 {
		t.Errorf("a new agent gave %+v after %d compilations", again, f.compilations)
	}
}

func TestSlimIsCompiledOnlyForNewInputs(t *testing.T) {
	f := newSlimFixture(t)
	first := f.setup(1)
	f.publish(published.Add(time.Minute), "python3")
	if f.setup(1).Kernel == first.Kernel {
		t.Error("a newer image package gave no new bundle")
	}
	f.publish(published.Add(2*time.Minute), "gcc")
	f.setup(2)
	f.publish(published.Add(3*time.Minute), "gcc", slim.SourcePackage)
	f.setup(3)
}

func TestSlimRepair(t *testing.T) {
	f := newSlimFixture(t)
	b := f.setup(1)
	must(t, os.Remove(b.Kernel))
	wantError(t, b.Check(), `"cloister setup --kernel slim" repairs it`)
	f.succeed(f.store().open)

	damage(t, filepath.Join(f.store().kernelDir(b.record.Packages), kernelName))
	must(t, os.Remove(b.Kernel))
	f.wantNotBuilt()
	f.setup(2)
}

func TestSlimLock(t *testing.T) {
	f := newSlimFixture(t)
	f.Packages = t.TempDir()
	b := f.setup(1)
	if !strings.Contains(string(readFile(t, b.LockFile)), `"name": "gcc"`) {
		t.Error("the lock file does not pin the compiler")
	}
	reviewer := func() *slimFixture {
		g := &slimFixture{fixture: f.elsewhere()}
		g.Kernel, g.Lock, g.Mirror = "", b.LockFile, "http://127.0.0.1:1"
		return g
	}

	g := reviewer()
	g.wantNotBuilt()
	if got := g.setup(1); !bytes.Equal(readFile(t, got.LockFile), readFile(t, b.LockFile)) || got.KernelKind != Slim {
		t.Error("the rebuild from saved packages differs")
	}

	g = reviewer()
	g.flaw = "another byte"
	_, err := g.store().setup(t.Context())
	wantError(t, err, "the rebuilt kernel differs from the lock file")

	g.Kernel = Stock
	_, err = Setup(t.Context(), g.Options)
	wantError(t, err, "is for the slim kernel, not the stock one")
}

func TestSlimRefusals(t *testing.T) {
	f := newSlimFixture(t)
	f.impossible = errors.New("no user namespace")
	_, err := f.store().setup(t.Context())
	wantError(t, err, "no user namespace")
	if slices.ContainsFunc(f.mirror.Requests(), func(path string) bool { return strings.HasSuffix(path, ".deb") }) {
		t.Error("packages were fetched for a build that cannot run")
	}
	f.Kernel = "tiny"
	_, err = Open(t.Context(), f.Options)
	wantError(t, err, `unknown kernel "tiny": want stock or slim`)
}

func TestSlimSharesPlatformFirmware(t *testing.T) {
	stock, _ := newFirmwareFixture(t)
	want := stock.open().Boot("tpm", 1).Firmware
	f := &slimFixture{fixture: stock}
	f.Kernel = Slim
	f.publish(published)
	f.wantNotBuilt()
	if got := f.setup(1).Boot("tpm", 1).Firmware; got != want {
		t.Errorf("firmware = %s, want %s", got, want)
	}
}
