package test

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher/bundle"
	"github.com/cloister/cloister/launcher/bundle/bundletest"
)

// platformFlags select what the suite runs on. With CLOISTER_TEST_FLAGS the same
// scripts test another platform, kernel or VMM.
func platformFlags() []string {
	return strings.Fields(cmp.Or(os.Getenv("CLOISTER_TEST_FLAGS"), "--simulate"))
}

// runCommand is "cloister run" on the platform under test.
func runCommand(tb testing.TB, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(tb.Context(), filepath.Join(binDir, "cloister"), slices.Concat([]string{"run"}, platformFlags(), args)...)
	cmd.Env = append(os.Environ(), "CLOISTER_HOME="+sharedHome(tb))
	return cmd
}

var firstRun struct {
	sync.Once
	output []byte
	err    error
}

func sharedBundle(tb testing.TB, platform attest.Platform) bundle.Options {
	return bundle.Options{Dir: filepath.Join(sharedHome(tb), "cache", "bundle"), Agent: filepath.Join(binDir, "cloister-guest"), Platform: string(platform)}
}

// needFirmware skips the test if Debian has dropped that of a platform.
func needFirmware(tb testing.TB, platforms ...attest.Platform) {
	tb.Helper()
	for _, platform := range platforms {
		bundletest.Need(tb, sharedBundle(tb, platform))
	}
}

// needVM builds the bundle, and makes one run before any test's, which settles the accelerator.
func needVM(tb testing.TB) {
	tb.Helper()
	if testing.Short() {
		tb.Skip("boots a VM")
	}
	firstRun.Do(func() {
		if _, firstRun.err = bundletest.Open(tb.Context(), sharedBundle(tb, "")); firstRun.err == nil {
			firstRun.output, firstRun.err = runCommand(tb, "true").CombinedOutput()
		}
	})
	if firstRun.err != nil {
		tb.Fatalf("the first run failed: %v\n%s", firstRun.err, firstRun.output)
	}
}

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// TestVM runs the scripts that boot guests.
func TestVM(t *testing.T) {
	needVM(t)
	t.Parallel()
	testscript.Run(t, vmParams(t, "testdata/vm"))
}

// vmParams adds two commands for the platform under test. "job N ARGS..." is
// "cloister run ARGS...", which must exit with status N, and "create ARGS..." is
// "cloister sandbox create ARGS...".
func vmParams(t *testing.T, dir string) testscript.Params {
	repo, err := filepath.Abs("..")
	check(t, err)
	params := scriptParams(t, dir)
	setup := params.Setup
	params.Setup = func(env *testscript.Env) error {
		env.Setenv("REPO", repo)
		// A script that builds a bundle of its own needs the way to Debian's mirror.
		for _, name := range []string{"CLOISTER_DEBIAN_MIRROR", "HTTPS_PROXY", "https_proxy", "SSL_CERT_FILE"} {
			env.Setenv(name, os.Getenv(name))
		}
		return setup(env)
	}
	params.Cmds["job"] = func(ts *testscript.TestScript, neg bool, args []string) {
		if len(args) < 2 {
			ts.Fatalf("usage: job N args...")
		}
		cmdStatus(ts, neg, slices.Concat(args[:1], []string{"cloister", "run"}, platformFlags(), args[1:]))
	}
	params.Cmds["create"] = func(ts *testscript.TestScript, neg bool, args []string) {
		cmdStatus(ts, neg, slices.Concat([]string{"0", "cloister", "sandbox", "create"}, platformFlags(), args))
	}
	return params
}

// anyGuest is a policy that takes any simulated guest, and then says rest.
func anyGuest(rest string) string {
	return "version: 1\nplatforms: {sim-snp: {measurements: any, products: any}}\n" + rest + "\n"
}

// anyGuestOf is for a broker, which must be told the roots of the simulator, and needs waivers.
func anyGuestOf(roots []byte, manifest string) string {
	return anyGuest(fmt.Sprintf("simulator_roots: %q\nrelease: {allow: [any_code, local_secrets]}\nmanifest: %s", roots, manifest))
}
