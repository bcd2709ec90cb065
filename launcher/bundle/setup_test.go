package bundle

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/ProtonMail/go-crypto/openpgp"
)

func TestAnUpdateMovesOnlyForward(t *testing.T) {
	f := newFixture(t)
	old, u := f.setup(), f.updating()
	f.mirror.Publish("trixie-security", published.Add(time.Minute))
	if b := u.setup(); b.LockFile != old.LockFile || b.Source != Pinned {
		t.Error("a new index with the same packages made a new bundle")
	}

	f.update("6.12.3", published.Add(2*time.Minute))
	f.mirror.Requests()
	if b := u.setup(); b.KernelVersion != "6.12.3" || f.open().LockFile != b.LockFile {
		t.Errorf("kernel = %s", b.KernelVersion)
	}
	if debs := slices.DeleteFunc(f.mirror.Requests(), func(r string) bool { return !strings.HasSuffix(r, ".deb") }); len(debs) != 1 {
		t.Errorf("downloaded %v, want the kernel alone", debs)
	}
	must(t, old.Check())

	fails := func(why string) {
		t.Helper()
		if u.wantRefusal(why); f.open().KernelVersion != "6.12.3" {
			t.Errorf("an update that failed with %q changed the bundle", why)
		}
	}
	f.update("6.12.2", published)
	fails("before the bundle's")
	f.update("6.12.4", published.Add(3*time.Minute))
	f.mirror.Change("linux-image-6.12.4", flipBit)
	fails("expected SHA-256")
	f.mirror.Change("linux-image-6.12.4", func([]byte) []byte { return nil })
	fails("not on the mirror")
	f.mirror.Close()
	fails("connection refused")
	f.wantWarnings()
}

func TestRepair(t *testing.T) {
	f := newFixture(t)
	b := f.open()
	base := filepath.Dir(b.Kernel)
	running, err := os.Open(b.Image.Path)
	must(t, err)
	defer func() { must(t, running.Close()) }()

	for _, file := range []string{b.Firmware, b.Kernel, b.Initrd, filepath.Join(base, modulesName), filepath.Join(base, recordName), b.LockFile, b.Image.Path} {
		want := readFile(t, file)
		damage(t, file)
		if f.setup(); !bytes.Equal(readFile(t, file), want) {
			t.Errorf("Setup left %s damaged", file)
		}
		f.wantWarnings(file)
	}
	held, err := io.ReadAll(running)
	if err != nil || !bytes.Equal(flipBit(held), readFile(t, b.Image.Path)) {
		t.Errorf("the repair wrote to a file that was open: %v", err)
	}

	// Open notices what it can see cheaply, and keeps the measurement.
	f.update("6.12.2", published)
	for _, file := range []string{b.Kernel, b.Initrd, b.Image.Path} {
		must(t, os.Truncate(file, 100))
		if f.open().LockFile != b.LockFile {
			t.Errorf("mending %s changed the bundle", file)
		}
		f.wantWarnings(file)
	}

	// A new initrd must not take in damaged modules and record them as sound.
	damage(t, filepath.Join(base, modulesName))
	f.Agent = writeAgent(t, "two")
	f.open()
	f.wantWarnings(modulesName)

	f.mirror.Close()
	damage(t, b.Kernel)
	f.setup()
	f.wantWarnings(b.Kernel)
	damage(t, b.Kernel)
	must(t, os.RemoveAll(filepath.Join(f.Dir, "packages")))
	f.wantRefusal("connection refused")
	must(t, os.Remove(b.Kernel))
	_, err = f.store().open(t.Context())
	wantError(t, err, "is damaged", "connection refused")
}

func TestSetupsAtOnce(t *testing.T) {
	f := newFixture(t)
	var wg sync.WaitGroup
	bundles := make([]*Bundle, 4)
	for i := range bundles {
		s := f.store()
		wg.Go(func() {
			var err error
			if bundles[i], err = s.update(t.Context(), i%2 == 0); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
	if b := f.open(); slices.ContainsFunc(bundles, func(other *Bundle) bool { return other == nil || other.LockFile != b.LockFile }) {
		t.Errorf("bundles = %v", bundles)
	}
	if n := strings.Count(strings.Join(f.mirror.Requests(), " "), "/bash_"); n != 1 {
		t.Errorf("a package was downloaded %d times", n)
	}
}

func TestCancel(t *testing.T) {
	f := newFixture(t)
	ctx, cancel := context.WithCancel(t.Context())
	f.Progress = func(what string, done, _ int64) {
		if strings.HasPrefix(what, "Fetching") && done > 0 {
			cancel()
		}
	}
	if _, err := f.store().open(ctx); !errors.Is(err, context.Canceled) {
		t.Errorf("error = %v", err)
	}
	f.wantNoLeftovers()
}

// TestMain turns the test binary into a setup that kills itself at a given step.
func TestMain(m *testing.M) {
	step := os.Getenv("BUNDLE_TEST_DIE_AT")
	if step == "" {
		os.Exit(m.Run())
	}
	s, err := newStore(Options{Dir: os.Args[1], Agent: os.Args[2], Mirror: os.Args[3], Snapshot: os.Args[3], Progress: func(what string, done, total int64) {
		if self, err := os.FindProcess(os.Getpid()); err == nil && strings.HasPrefix(what, step) && done >= total/2 {
			_ = self.Kill()
			time.Sleep(time.Minute)
		}
	}})
	if err == nil {
		s.keys, err = openpgp.ReadKeyRing(os.Stdin)
		if err != nil {
			panic(err)
		}
		s.Update = true // this process has the real pins
		_, err = s.setup(context.Background())
	}
	panic(err)
}

func TestKilledSetup(t *testing.T) {
	for _, step := range []string{"Fetching", "Writing"} {
		t.Run(step, func(t *testing.T) {
			f := newFixture(t)
			var key bytes.Buffer
			must(t, f.mirror.Key.Serialize(&key))
			cmd := exec.Command(os.Args[0], f.Dir, f.Agent, f.Mirror)
			cmd.Env, cmd.Stdin = append(os.Environ(), "BUNDLE_TEST_DIE_AT="+step), &key
			wantError(t, cmd.Run(), "killed")

			left, _ := filepath.Glob(filepath.Join(f.Dir, ".*"))
			if left == nil || named(f.Dir, debianPrefix) != nil {
				t.Errorf("want leftovers and no bundle; leftovers = %v", left)
			}
			f.open()
		})
	}
}

func TestSupersededBundlesGo(t *testing.T) {
	f := newFixture(t)
	age := func(dir string, by time.Duration) { must(t, os.Chtimes(dir, time.Time{}, time.Now().Add(-by))) }
	exists := func(path string) bool { _, err := os.Stat(path); return err == nil }

	var bundles []*Bundle
	for _, mark := range []string{"a", "b", "c", "d", "e"} {
		f.Agent = writeAgent(t, mark)
		bundles = append(bundles, f.open())
	}
	if !exists(bundles[0].Initrd) {
		t.Error("an initrd went within the hour")
	}
	for i, b := range bundles {
		age(filepath.Dir(b.Initrd), time.Duration(10-i)*time.Hour)
	}
	f.setup()
	for i, b := range bundles {
		if want := i >= len(bundles)-keepRecent; exists(b.Initrd) != want {
			t.Errorf("initrd %d exists: %v", i, !want)
		}
	}

	old := filepath.Dir(bundles[0].Kernel)
	f.update("6.12.2", published)
	f.pin()
	age(old, 24*time.Hour)
	if f.setup(); !exists(old) {
		t.Error("the last bundle went within the week")
	}
	age(old, 8*24*time.Hour)
	f.setup()
	if debs, _ := filepath.Glob(filepath.Join(f.Dir, "packages", "linux-image-*")); exists(old) || len(debs) != 1 {
		t.Errorf("old bundle exists: %v; kernel packages = %v", exists(old), debs)
	}
}

func TestRecipesShareACache(t *testing.T) {
	f := newFixture(t)
	first := f.open()
	s := f.store()
	s.recipe.Modules = nil
	if second := f.succeed(s.open); second.Initrd == first.Initrd || f.open().Initrd != first.Initrd {
		t.Error("two recipes did not each keep their bundle")
	}
}
