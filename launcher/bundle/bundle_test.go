package bundle

import (
	"bytes"
	"encoding/hex"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/bundle/internal/debian"
	"github.com/cloister/cloister/launcher/bundle/internal/debiantest"
)

func TestOpenBuildsOnce(t *testing.T) {
	f := newFixture(t)
	f.update("6.12.10", published)
	f.pin()
	finished := map[string]bool{}
	f.Progress = func(what string, done, total int64) { finished[what] = done == total }
	b := f.open()
	if b.KernelVersion != "6.12.10" || !bytes.Contains(readFile(t, b.Kernel), []byte("6.12.10")) {
		t.Errorf("kernel %s is not the security update", b.KernelVersion)
	}
	if !bytes.Contains(readFile(t, b.Initrd), readFile(t, f.Agent)) {
		t.Error("the initrd lacks the agent")
	}
	if !finished["Fetching Debian's packages"] {
		t.Errorf("progress = %v", finished)
	}

	f.mirror.Requests()
	f.update("6.12.11", published)
	if again := f.open(); !reflect.DeepEqual(again, b) {
		t.Errorf("second Open = %+v, want %+v", again, b)
	}
	if requests := f.mirror.Requests(); requests != nil {
		t.Errorf("second Open asked for %v", requests)
	}
	f.wantWarnings()
}

func TestTwoBuildsAreIdentical(t *testing.T) {
	f := newFixture(t)
	a, b := f.open(), f.elsewhere().setup()
	for _, pair := range [][2]string{{a.Firmware, b.Firmware}, {a.Kernel, b.Kernel}, {a.Initrd, b.Initrd}, {a.Image.Path, b.Image.Path}, {a.LockFile, b.LockFile}} {
		if pair[0] == pair[1] || !bytes.Equal(readFile(t, pair[0]), readFile(t, pair[1])) {
			t.Errorf("%s and %s differ", pair[0], pair[1])
		}
	}
}

// Caches and lock files take the recipe to say what a build gives.
func TestNewBytesNeedANewRevision(t *testing.T) {
	f := newFixture(t)
	s := f.store()
	s.recipe.Config = wire.ImageConfig{}
	want := map[int]string{2: "7a783144f73629af2322026c6fcf398564935314727c066c5251ef197eb8733f"}[trixie.Revision]
	if got := hex.EncodeToString(f.succeed(s.open).Image.RootHash[:]); got != want {
		t.Errorf("the default image's root hash is now %s: raise the recipe's Revision, and record both here", got)
	}
}

func TestMeasurementComesFromTheRecord(t *testing.T) {
	f := newFixture(t)
	b := f.open()
	for platform, hardware := range map[string]func(measure.Boot) (measure.Measurement, error){"sim-snp": measure.SimulatedSNP, "sim-tdx": measure.SimulatedTDX} {
		agree := func() bool {
			predicted, err := f.succeedUnchecked().Measurement(platform, 2)
			must(t, err)
			actual, err := hardware(b.Boot(platform, 2))
			must(t, err)
			return reflect.DeepEqual(predicted, actual)
		}
		if !agree() || !strings.Contains(b.Boot(platform, 2).Cmdline, "cloister.platform="+platform) {
			t.Errorf("%s: wrong prediction or command line", platform)
		}
		for _, file := range []string{b.Firmware, b.Kernel, b.Initrd} {
			damage(t, file)
			if agree() {
				t.Errorf("%s: the prediction followed a change to %s", platform, file)
			}
			wantError(t, b.Check(), file+" has changed", "cloister setup")
			damage(t, file)
		}
	}
	_, err := b.Measurement("snp", 1)
	wantError(t, err, `without firmware for platform "snp"`)
}

func (f *fixture) succeedUnchecked() *Bundle {
	b, err := f.store().open(f.t.Context())
	must(f.t, err)
	return b
}

func TestAgentsShareTheDebianPart(t *testing.T) {
	f := newFixture(t)
	first, firstAgent := f.open(), f.Agent
	f.mirror.Close()
	must(t, os.RemoveAll(filepath.Join(f.Dir, "packages")))
	f.Agent = writeAgent(t, "two")
	second := f.open()
	if second.Image.Path != first.Image.Path || second.Initrd == first.Initrd || !bytes.Contains(readFile(t, second.Initrd), readFile(t, f.Agent)) {
		t.Errorf("second = %+v", second)
	}
	must(t, first.Check())
	if f.Agent = firstAgent; f.store().ready() == nil {
		t.Error("the first agent's bundle is gone")
	}
}

func TestAgentReplacedInPlace(t *testing.T) {
	if testing.Short() {
		t.Skip("waits for the file's times to settle")
	}
	f := newFixture(t)
	first := f.open()
	time.Sleep(settleTime)
	f.open()
	if stamps := named(filepath.Dir(first.Kernel), stampPrefix); len(stamps) != 1 {
		t.Fatalf("stamps = %v", stamps)
	}
	// The same size and time, as from a reproducible archive.
	info, err := os.Stat(f.Agent)
	must(t, err)
	must(t, os.WriteFile(f.Agent, debiantest.Object(t, "two"), 0o644))
	must(t, os.Chtimes(f.Agent, info.ModTime(), info.ModTime()))
	time.Sleep(settleTime)
	if f.open().Initrd == first.Initrd {
		t.Error("Open kept the old agent")
	}
}

func TestRefusedAgents(t *testing.T) {
	f := newFixture(t)
	patched := func(offset int, value byte) string {
		program := debiantest.Object(t, "")
		program[offset] = value
		return writeFile(t, program)
	}
	for path, reason := range map[string]string{
		"/bin/ls":                             "dynamically linked",
		patched(18, 183):                      "EM_AARCH64",
		patched(7, 9):                         "FREEBSD",
		patched(16, 1):                        "not a program",
		writeFile(t, []byte("#!/bin/sh\n")):   "not a whole ELF",
		t.TempDir():                           "not a file",
		filepath.Join(t.TempDir(), "missing"): "no such file",
	} {
		f.Agent = path
		f.wantRefusal(reason, "make build")
	}
	if requests := f.mirror.Requests(); requests != nil {
		t.Errorf("asked for %v first", requests)
	}
}

func TestUntrustedMirror(t *testing.T) {
	remove := func([]byte) []byte { return nil }
	for name, c := range map[string]struct {
		spoil   func(*fixture)
		reasons []string
	}{
		"another key": {func(f *fixture) { f.mirror.Key = debiantest.NewKey(f.t) }, []string{"InRelease", "signature is not Debian's"}},
		"another suite": {func(f *fixture) {
			var main []byte
			f.mirror.Change("trixie/InRelease", func(b []byte) []byte { main = b; return b })
			f.mirror.Change("trixie-security/InRelease", func([]byte) []byte { return main })
		}, []string{`it is for the suite "trixie"`}},
		"changed index":       {func(f *fixture) { f.mirror.Change("trixie/main", flipBit) }, []string{"binary-amd64", "expected SHA-256"}},
		"changed package":     {func(f *fixture) { f.mirror.Change("/bash_", flipBit) }, []string{"bash_1+b1", "expected SHA-256"}},
		"missing package":     {func(f *fixture) { f.mirror.Change("/bash_", remove) }, []string{"bash 1:1+b1 is not on the mirror"}},
		"no security archive": {func(f *fixture) { f.mirror.Change("-security/", remove) }, []string{"debian-security", "404"}},
		"unreachable":         {func(f *fixture) { f.mirror.Close() }, []string{"connection refused", "CLOISTER_DEBIAN_MIRROR"}},
		"old kernel": {func(f *fixture) {
			old := kernelPackages(f.t, "6.11.9")
			old[0].Version = "7"
			f.mirror.Publish("trixie-security", published, old...)
		}, []string{"not Linux 6.12 or later"}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t)
			c.spoil(f)
			f.updating().wantRefusal(c.reasons...)
		})
	}
}

func TestOnlyDebiansKeysAreTrusted(t *testing.T) {
	f := newFixture(t)
	// The mirror has none of the real pins, so this looks for a substitute.
	_, err := Open(t.Context(), f.Options)
	wantError(t, err, "signature is not Debian's")
	f.Update = true
	_, err = Setup(t.Context(), f.Options)
	wantError(t, err, "signature is not Debian's")
}

func TestMirrorFromTheEnvironment(t *testing.T) {
	m := debiantest.NewMirror(t)
	t.Setenv("CLOISTER_DEBIAN_MIRROR", m.URL+"/other")
	for field, want := range map[string]string{"": m.URL + "/other", m.URL: m.URL} {
		s, err := newStore(Options{Dir: "cache", Agent: "agent", Mirror: field})
		if err != nil || s.Mirror != want {
			t.Errorf("mirror = %+v, %v; want %s", s, err, want)
		}
	}
}

func TestLaggingMirror(t *testing.T) {
	f := newFixture(t)
	f.mirror.Change("trixie/main/binary-amd64/by-hash", func([]byte) []byte { return nil })
	f.update("6.12.2", time.Date(2025, 1, 1, 0, 0, 0, 0, time.UTC))
	f.pins.Releases = nil
	f.updating().wantRefusal("trixie-security expired on 2025-01-08")
	f.lose("linux-image-6.12.1")
	b := f.open()
	f.wantWarnings("trixie-security expired on 2025-01-08", "not on the mirror", "could not be had")
	if !bytes.Contains(readFile(t, b.LockFile), []byte(`"valid_until": "2025-01-08T00:00:00Z"`)) {
		t.Error("the lock file lacks the date")
	}
}

func TestUnusableCache(t *testing.T) {
	f := newFixture(t)
	f.Dir = filepath.Join(f.Agent, "cache")
	f.wantRefusal("not a directory", "CLOISTER_HOME")

	full := &os.PathError{Op: "write", Path: filepath.Join(f.Dir, "file"), Err: syscall.ENOSPC}
	wantError(t, f.store().withCure(full), "no space left", "free some space")
}

// BenchmarkOpen times Open on a warm cache beside its floor: looking at each file.
func BenchmarkOpen(b *testing.B) {
	f := newFixture(b)
	time.Sleep(settleTime)
	bundle := f.open()
	b.Run("Open", func(b *testing.B) {
		for b.Loop() {
			_, err := Open(b.Context(), f.Options)
			must(b, err)
		}
	})
	b.Run("floor", func(b *testing.B) {
		for b.Loop() {
			readFile(b, bundle.LockFile)
			for _, file := range []string{f.Agent, bundle.Firmware, bundle.Kernel, bundle.Initrd, bundle.Image.Path} {
				_, err := os.Stat(file)
				must(b, err)
			}
		}
	})
}

func TestTheCallerJudgesTheAgentWhetherOrNotItIsCached(t *testing.T) {
	f := newFixture(t)
	for range 2 {
		f.CheckAgent = func(sha256 string) error { return errors.New("not " + sha256) }
		_, err := f.store().open(t.Context())
		wantError(t, err, "not "+debian.Sum(readFile(t, f.Agent)).SHA256)
		f.CheckAgent = nil
		f.open()
	}
}
