package test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"
)

// TestThreeParties follows docs/start/pii.md. "as PARTY" moves to that party's folder
// and home. Those who build a guest share the cache, which holds no key.
func TestThreeParties(t *testing.T) {
	needVM(t)
	t.Parallel()
	params := brokerParams(t, "testdata/pii")
	params.Cmds["as"] = func(ts *testscript.TestScript, _ bool, args []string) {
		dir := filepath.Join(ts.Getenv("WORK"), args[0])
		home := filepath.Join(dir, "home")
		if _, err := os.Stat(home); err != nil && (args[0] == "owner" || args[0] == "analyst") {
			ownHome(t, home)
		}
		ts.Check(os.MkdirAll(dir, 0o755))
		ts.Check(ts.Chdir(dir))
		ts.Setenv("CLOISTER_HOME", home)
	}
	// job STATUS FLAGS... is the analyst's run.
	params.Cmds["job"] = func(ts *testscript.TestScript, neg bool, args []string) {
		run := strings.Fields(ts.Getenv("RUN"))
		cmdStatus(ts, neg, append(append(append(args[:1:1], run...), args[1:]...), "--", "python3", "redact.py"))
	}
	setup := params.Setup
	params.Setup = func(env *testscript.Env) error {
		demo, err := filepath.Abs("../docs/demo")
		check(t, err)
		env.Setenv("DEMO", demo)
		return setup(env)
	}
	testscript.Run(t, params)
}
