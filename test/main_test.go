package test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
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
	return m.Run(), nil
}

func goBuild(output, packages string) error {
	cmd := exec.Command("go", "build", "-trimpath", "-buildvcs=false", "-ldflags=-s -w", "-o", output, packages)
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("go build %s: %w\n%s", packages, err, out)
	}
	return nil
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
