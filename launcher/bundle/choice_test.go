package bundle

import (
	"bytes"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cloister/cloister/launcher/bundle/internal/debian"
	"github.com/cloister/cloister/launcher/bundle/internal/slim"
	"github.com/cloister/cloister/launcher/internal/cache"
	"github.com/cloister/cloister/launcher/prune"
)

// lose takes a package off the mirror, and does not put it in the snapshot archive.
func (f *fixture) lose(name string) {
	f.mirror.Change("/"+name+"_", func([]byte) []byte { return nil })
}

func (f *fixture) wantBundle(b *Bundle, kernel string, source Source) {
	f.t.Helper()
	if b.KernelVersion != kernel || b.Source != source {
		f.t.Errorf("got the %s kernel %s, want the %s %s", b.Source, b.KernelVersion, source, kernel)
	}
}

// hardware returns a fixture with the same cache for a platform that is confidential.
func (f *fixture) hardware() *fixture {
	g := *f
	g.Platform, g.ovmf = "tdx", map[string]ovmf{}
	return &g
}

func TestThePinsFitTheRecipe(t *testing.T) {
	for kernel, names := range map[string][]string{Stock: trixie.ImagePackages, Slim: append([]string{slim.SourcePackage}, slim.Tools...)} {
		s, err := locateStore(Options{Dir: "unused", Kernel: kernel})
		must(t, err)
		l, err := parseLock(s.pinned().encode())
		must(t, err)
		for _, name := range append([]string{trixie.FirmwarePackage}, names...) {
			if !slices.ContainsFunc(l.Packages.all(), func(p debian.Package) bool { return p.Name == name }) {
				t.Errorf(`the %s kernel's pins lack %s: run "make pins"`, kernel, name)
			}
		}
	}
}

func TestAnotherMachineOnALaterDayGetsTheSameBundle(t *testing.T) {
	f := newFixture(t)
	first := readFile(t, f.open().LockFile)
	same := func(when string) {
		t.Helper()
		g := f.elsewhere()
		for _, b := range []*Bundle{g.open(), g.setup(), f.setup(), f.elsewhere().setup()} {
			if !bytes.Equal(readFile(t, b.LockFile), first) || b.Source != Pinned {
				t.Errorf("%s: got the %s kernel %s", when, b.Source, b.KernelVersion)
			}
		}
		g.wantWarnings()
	}
	f.update("6.12.2", published.Add(time.Minute))
	same("with a newer kernel")
	f.mirror.Drop("linux-image-6.12.1", "6.12.1")
	f.mirror.Drop("bash", "1:1+b1")
	same("from the snapshot archive")
}

func TestASecurityUpdateIsFollowedIntoAPointRelease(t *testing.T) {
	f := newFixture(t)
	f.Snapshot = "off"
	f.pins.Stock.Kernel.Suite = "trixie-security"
	f.pins.Stock.Kernel.Path = strings.Replace(f.pins.Stock.Kernel.Path, "pool/", "pool/updates/", 1)
	f.wantBundle(f.open(), "6.12.1", Pinned)
}

func TestAMirrorThatDoesNotAnswerIsNotAskedForASubstitute(t *testing.T) {
	f := newFixture(t)
	mute := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		if strings.Contains(r.URL.Path, "/dists/") {
			t.Errorf("asked for %s", r.URL.Path)
		}
		panic(http.ErrAbortHandler)
	}))
	defer mute.Close()
	f.Mirror = mute.URL
	f.wantRefusal("cannot download", "CLOISTER_DEBIAN_MIRROR")
}

func TestTheSnapshotArchiveIsNotTrusted(t *testing.T) {
	f := newFixture(t)
	f.Pinned = true
	f.mirror.Drop("bash", "1:1+b1")
	f.mirror.Change("/snapshot/file/", flipBit)
	f.wantRefusal("snapshot archive", "expected SHA-256")
	f.mirror.Change("/binfiles", func([]byte) []byte { return []byte(`{"result": [{"architecture": "amd64", "hash": "../x"}]}`) })
	f.wantRefusal("does not list it")
	f.mirror.Change("/binfiles", func([]byte) []byte { return []byte("<html>") })
	f.wantRefusal("not a list of files", "CLOISTER_DEBIAN_SNAPSHOT")
	f.Snapshot = "snapshot"
	f.wantRefusal("must be a URL")
	f.Snapshot = "off"
	f.wantRefusal("CLOISTER_DEBIAN_SNAPSHOT is off")
}

func TestAChoiceHoldsUntilItIsTakenBack(t *testing.T) {
	f := newFixture(t)
	f.update("6.12.2", published.Add(time.Minute))
	chosen := f.updating().setup()
	f.update("6.12.3", published.Add(2*time.Minute))
	f.wantBundle(f.open(), "6.12.2", Chosen)
	f.wantBundle(f.setup(), "6.12.2", Chosen)
	must(t, os.RemoveAll(filepath.Dir(chosen.Kernel)))
	f.wantBundle(f.open(), "6.12.2", Chosen)

	newer := *f
	newer.pin()
	f.wantBundle(newer.open(), "6.12.3", Pinned)

	must(t, os.Truncate(f.store().notePath(Chosen), 10))
	_, err := f.store().open(t.Context())
	wantError(t, err, "which packages were chosen", "--pinned")
	f.Pinned = true
	f.setup()
	f.Pinned = false
	f.wantBundle(f.open(), "6.12.1", Pinned)
}

// An earlier version built from the packages of the day, and named the result in current-RECIPE.
func TestWhatACacheHeldBeforeDoesNotDecide(t *testing.T) {
	f := newFixture(t)
	earlier := func() *Bundle {
		g := *f
		g.pin()
		b := g.open()
		must(t, point(filepath.Join(f.Dir, "current-"+trixie.id()), filepath.Dir(b.Kernel)))
		return b
	}
	f.mirror.Publish("trixie-security", published.Add(time.Minute))
	if b := earlier(); f.open().Image.Path != b.Image.Path {
		t.Error("the same packages were built again")
	}
	f.Dir = t.TempDir()
	f.update("6.12.2", published.Add(2*time.Minute))
	earlier()
	mirror := f.Mirror
	f.Mirror = "http://127.0.0.1:1"
	f.wantBundle(f.open(), "6.12.2", Substitute)
	f.Mirror = mirror
	must(t, f.store().removeNote(Substitute))
	f.wantBundle(f.open(), "6.12.1", Pinned)
}

func TestOnlyASimulatedRunTakesASubstitute(t *testing.T) {
	f := newFixture(t)
	f.Platform, f.ovmf = "sim-snp", map[string]ovmf{}
	f.update("6.12.2", published.Add(time.Minute))
	f.mirror.Drop("linux-image-6.12.1", "6.12.1")
	snapshot := f.Snapshot
	f.Snapshot = "http://127.0.0.1:1"
	refused := func() {
		t.Helper()
		_, err := f.hardware().store().open(t.Context())
		wantError(t, err, "linux-image-6.12.1 6.12.1 is not on the mirror", "connection refused", "cloister setup --update")
	}
	refused()
	f.wantBundle(f.open(), "6.12.2", Substitute)
	f.wantWarnings("is not on the mirror", "pinned packages could not be had")

	// Later runs say so too, and do not try again, even with a new agent.
	f.mirror.Requests()
	f.open()
	f.Agent = writeAgent(t, "two")
	f.wantBundle(f.open(), "6.12.2", Substitute)
	f.wantWarnings("could not be had", "could not be had")
	if asked := f.mirror.Requests(); asked != nil {
		t.Errorf("asked for %v", asked)
	}
	refused()
	// Setup tries again, and mends the substitute without moving to newer packages.
	f.update("6.12.3", published.Add(2*time.Minute))
	damage(t, f.open().Kernel)
	f.wantBundle(f.setup(), "6.12.2", Substitute)
	f.wantWarnings("could not be had", "repairing", "is not on the mirror", "could not be had")
	f.Pinned = true
	f.wantRefusal("is not on the mirror")
	f.Pinned = false

	f.Snapshot = snapshot
	f.setup()
	f.wantBundle(f.open(), "6.12.1", Pinned)
	f.wantBundle(f.hardware().open(), "6.12.1", Pinned)
	f.wantWarnings()
}

func TestPinnedPackagesNeedNoIndexBesideThem(t *testing.T) {
	f := newFixture(t)
	f.Packages = filepath.Join(t.TempDir(), "saved")
	f.setup()
	f.mirror.Close()
	f.wantBundle(f.elsewhere().setup(), "6.12.1", Pinned)
}

func TestAnUpdateIsDueByAgeOrByAsking(t *testing.T) {
	f := newFixture(t)
	want := func(ask, due bool, newer string) {
		t.Helper()
		got, err := f.store().inspect(t.Context(), ask)
		if must(t, err); got.Due != due || strings.Join(got.Newer, ",") != newer || (f.mirror.Requests() != nil) != ask {
			t.Errorf("ask = %v: got %+v, or the wrong use of the network", ask, got)
		}
	}
	want(false, false, "")
	want(true, false, "")
	for i := range f.pins.Releases {
		f.pins.Releases[i].Date = time.Now().Add(-maxAge - time.Hour)
	}
	want(false, true, "")
	f.updating().setup()
	f.mirror.Requests()
	want(false, false, "")
	f.update("6.12.2", published.Add(time.Minute))
	want(true, true, "linux-image-6.12.2 6.12.2")
}

func TestPrune(t *testing.T) {
	f := newFixture(t)
	var superseded []*Bundle
	for _, version := range []string{"6.12.2", "6.12.3"} {
		superseded = append(superseded, f.open())
		f.update(version, published)
		f.pin()
	}
	oldAgent := f.open()
	f.Agent = writeAgent(t, "two")
	current := f.open()
	held, err := cache.Hold(superseded[1].Initrd)
	must(t, err)

	after := func(p prune.Pass, want ...*Bundle) {
		t.Helper()
		must(t, f.store().prune(t.Context(), &p))
		must(t, p.Err())
		for i, b := range append(superseded, oldAgent, current) {
			if whole := b.Check() == nil; whole != slices.Contains(want, b) {
				t.Errorf("bundle %d is whole: %v, after %+v", i, whole, p.Items)
			}
		}
	}
	after(prune.Pass{DryRun: true, All: true}, append(superseded, oldAgent, current)...)
	after(prune.Pass{}, superseded[1], current)
	must(t, held.Close())
	after(prune.Pass{All: true}, current)
	f.mirror.Close()
	f.open()
}
