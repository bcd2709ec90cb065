package bundle

import (
	"cmp"
	"context"
	"encoding/binary"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/ProtonMail/go-crypto/openpgp"

	"github.com/cloister/cloister/launcher/bundle/internal/debiantest"
)

var must, wantError = debiantest.Must, debiantest.WantError

// A fixture is a mirror with small versions of all that the real recipe names,
// and options for a cache of its own.
type fixture struct {
	Options
	t        testing.TB
	mirror   *debiantest.Mirror
	warnings []string
	// ovmf, if set, replaces the recipe's platform firmware.
	ovmf   map[string]ovmf
	system string
	pins   pins
}

var published = time.Now().Add(-time.Hour)

func newFixture(t testing.TB) *fixture {
	if testing.Short() {
		t.Skip("builds bundles")
	}
	if t, ok := t.(*testing.T); ok {
		t.Parallel()
	}
	f := &fixture{t: t, mirror: debiantest.NewMirror(t)}
	f.Options = Options{Dir: filepath.Join(t.TempDir(), "the cache"), Agent: writeAgent(t, "one"), Mirror: f.mirror.URL, Snapshot: f.mirror.URL + "/snapshot"}
	packages := append(kernelPackages(t, "6.12.1"),
		debiantest.Package{Name: trixie.FirmwarePackage, Version: "1", Files: map[string]string{trixie.FirmwareFile: strings.Repeat("BIOS", 2048)}})
	for _, name := range trixie.ImagePackages {
		p := debiantest.Package{Name: name, Version: "1:1+b1"}
		if name == "ca-certificates" {
			p.Files = map[string]string{"usr/share/ca-certificates/a.crt": "certificate"}
		}
		packages = append(packages, p)
	}
	for _, suite := range trixie.Suites {
		f.mirror.Publish(suite, published, packages...)
		packages = nil
	}
	f.pin()
	return f
}

// pin makes a release of what the mirror has now.
func (f *fixture) pin() {
	f.t.Helper()
	s := f.store()
	s.recipe.SlimKernel = ""
	var err error
	// Not every mirror has the slim kernel's source.
	if f.pins, err = s.currentPins(f.t.Context()); f.pins.Stock.Image == nil {
		must(f.t, err)
	}
	f.mirror.Requests()
}

// updating returns a fixture with the same cache, whose setup takes current packages.
func (f *fixture) updating() *fixture {
	g := *f
	g.Update, g.warnings = true, nil
	return &g
}

func kernelPackages(t testing.TB, version string) []debiantest.Package {
	kernel := make([]byte, 512) // a PE32+ file that is all header
	copy(kernel, "MZ")
	kernel[0x3c] = 0x40
	copy(kernel[0x40:], "PE")
	for offset, value := range map[int]uint16{20: 240, 24: 0x20b, 24 + 60: 512, 24 + 108: 16} {
		binary.LittleEndian.PutUint16(kernel[0x40+offset:], value)
	}
	copy(kernel[400:], version)
	files := map[string]string{"boot/vmlinuz-" + version: string(kernel)}
	for _, name := range slices.Concat(slices.Collect(maps.Values(trixie.Modules))...) {
		files["usr/lib/modules/"+name+".ko"] = string(debiantest.Object(t, "name="+name))
	}
	return []debiantest.Package{
		{Name: trixie.KernelMetapackage, Version: version, Fields: "Depends: linux-image-" + version + "\n"},
		{Name: "linux-image-" + version, Version: version, Fields: "Depends: kmod\n", Files: files},
	}
}

// update publishes a kernel in the security archive.
func (f *fixture) update(version string, date time.Time) {
	f.mirror.Publish("trixie-security", date, kernelPackages(f.t, version)...)
}

func writeAgent(t testing.TB, mark string) string {
	return writeFile(t, debiantest.Object(t, mark))
}

func writeFile(t testing.TB, data []byte) string {
	path := filepath.Join(t.TempDir(), "file")
	must(t, os.WriteFile(path, data, 0o644))
	return path
}

func readFile(t testing.TB, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	must(t, err)
	return data
}

func flipBit(data []byte) []byte {
	data[len(data)/2] ^= 1
	return data
}

func damage(t testing.TB, path string) {
	must(t, os.WriteFile(path, flipBit(readFile(t, path)), 0o644))
}

// elsewhere returns a fixture with the same mirror and agent, and an empty cache.
func (f *fixture) elsewhere() *fixture {
	g := &fixture{Options: f.Options, t: f.t, mirror: f.mirror, ovmf: f.ovmf, pins: f.pins}
	g.Dir = f.t.TempDir()
	return g
}

func (f *fixture) store() *store {
	s, err := newStore(f.Options)
	must(f.t, err)
	s.system = cmp.Or(f.system, "linux/amd64") // these packages have no Python to run
	if f.ovmf != nil {
		s.recipe.PlatformFirmware = f.ovmf
	}
	s.pins = f.pins
	s.keys = openpgp.EntityList{f.mirror.Key}
	s.Warn = func(message string) { f.warnings = append(f.warnings, message) }
	return s
}

func (f *fixture) open() *Bundle  { f.t.Helper(); return f.succeed(f.store().open) }
func (f *fixture) setup() *Bundle { f.t.Helper(); return f.succeed(f.store().setup) }

func (f *fixture) succeed(get func(context.Context) (*Bundle, error)) *Bundle {
	f.t.Helper()
	b, err := get(f.t.Context())
	must(f.t, err)
	must(f.t, b.Check())
	must(f.t, b.Image.Check(f.t.Context()))
	f.wantNoLeftovers()
	return b
}

func (f *fixture) wantRefusal(reasons ...string) {
	f.t.Helper()
	before := named(f.Dir, debianPrefix)
	_, err := f.store().setup(f.t.Context())
	wantError(f.t, err, reasons...)
	if after := named(f.Dir, debianPrefix); len(after) != len(before) {
		f.t.Errorf("a refused setup left %v", after)
	}
	f.wantNoLeftovers()
}

func (f *fixture) wantNoLeftovers() {
	f.t.Helper()
	for _, pattern := range []string{".*", "*/.*", "*/*/.*"} {
		if left, _ := filepath.Glob(filepath.Join(f.Dir, pattern)); left != nil {
			f.t.Errorf("left behind: %v", left)
		}
	}
}

// wantWarnings checks the warnings since the last call.
func (f *fixture) wantWarnings(want ...string) {
	f.t.Helper()
	if !slices.EqualFunc(f.warnings, want, strings.Contains) {
		f.t.Errorf("warnings = %q, want %q", f.warnings, want)
	}
	f.warnings = nil
}
