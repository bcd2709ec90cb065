package test

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/cloister/cloister/launcher/bundle/bundletest"
)

// binDir holds the programs under test, built as "make build" builds them.
var binDir string

func TestMain(m *testing.M) {
	status, err := buildAndRun(m)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		status = 1
	}
	os.Exit(status)
}

func buildAndRun(m *testing.M) (status int, err error) {
	if binDir, err = os.MkdirTemp("", "cloister-test-"); err != nil {
		return 0, err
	}
	defer func() { _ = os.RemoveAll(binDir) }()
	if err := goBuild(binDir+string(filepath.Separator), "../cmd/..."); err != nil {
		return 0, err
	}
	if err := os.Setenv("CLOISTER_DEBIAN_SNAPSHOT", bundletest.Snapshot()); err != nil {
		return 0, err
	}
	return m.Run(), nil
}

func goBuild(output, packages string, flags ...string) error {
	cmd := exec.Command("go", slices.Concat([]string{"build", "-trimpath", "-buildvcs=false", "-ldflags=-s -w", "-o", output}, flags, []string{packages})...)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("go build %s: %w\n%s", packages, err, out)
	}
	return nil
}

// buildChanged builds one of the programs as if, in each file named, one text were
// replaced by another. To replace "" makes a new file.
func buildChanged(tb testing.TB, program string, changes map[string][2]string) string {
	tb.Helper()
	dir, files := tb.TempDir(), map[string]string{}
	for name, change := range changes {
		source, _ := os.ReadFile(name)
		if !strings.Contains(string(source), change[0]) {
			tb.Fatalf("%s has no %q", name, change[0])
		}
		files[name] = savedFile(tb, []byte(strings.Replace(string(source), change[0], change[1], 1)))
	}
	overlay, err := json.Marshal(map[string]map[string]string{"Replace": files})
	check(tb, err)
	check(tb, goBuild(filepath.Join(dir, program), "../cmd/"+program, "-overlay", savedFile(tb, overlay)))
	return filepath.Join(dir, program)
}

// sharedHome is the CLOISTER_HOME of tests that have no need of a fresh one. It
// outlives the suite, so that Debian's packages are fetched once.
func sharedHome(tb testing.TB) string {
	tb.Helper()
	cache, err := os.UserCacheDir()
	if err != nil {
		tb.Fatal(err)
	}
	return filepath.Join(cache, "cloister-test")
}
