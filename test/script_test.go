package test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher/bundle/bundletest"
	"github.com/cloister/cloister/launcher/host"
)

// TestScript runs the scripts that need no VM.
func TestScript(t *testing.T) {
	testscript.Run(t, scriptParams(t, "testdata/script"))
}

func scriptParams(t *testing.T, dir string) testscript.Params {
	return testscript.Params{
		Dir:                 dir,
		RequireExplicitExec: true,
		Setup: func(env *testscript.Env) error {
			env.Setenv("PATH", binDir+string(filepath.ListSeparator)+os.Getenv("PATH"))
			env.Setenv("CLOISTER_HOME", sharedHome(t))
			env.Setenv("CLOISTER_DEBIAN_SNAPSHOT", bundletest.Snapshot())
			return nil
		},
		// [hardware] is this machine's, and [firmware:PLATFORM] holds until Debian drops it.
		Condition: func(name string) (bool, error) {
			if name == "hardware" {
				return host.Hardware() != "", nil
			}
			platform, ok := strings.CutPrefix(name, "firmware:")
			if !ok {
				return false, fmt.Errorf("unknown condition %q", name)
			}
			_, err := bundletest.Open(t.Context(), sharedBundle(t, attest.Platform(platform)))
			if errors.Is(err, bundletest.ErrNoFirmware) {
				return false, nil
			}
			return true, err
		},
		Cmds: map[string]func(*testscript.TestScript, bool, []string){
			"status": cmdStatus,
		},
	}
}

// cmdStatus runs a program and requires an exact exit status.
func cmdStatus(ts *testscript.TestScript, neg bool, args []string) {
	if neg || len(args) < 2 {
		ts.Fatalf("usage: status N program [args...]")
	}
	want, err := strconv.Atoi(args[0])
	ts.Check(err)
	got := 0
	err = ts.Exec(args[1], args[2:]...)
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		got = exit.ExitCode()
	} else {
		ts.Check(err)
	}
	if got != want {
		ts.Fatalf("exit status %d, want %d", got, want)
	}
}
