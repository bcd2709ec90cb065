package test

import (
	"bytes"
	"path/filepath"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/cloister/cloister/launcher/host/remote"
)

// awaitSpare returns when the runner has booted more VMs ahead than it has handed over.
func (r *runnerProcess) awaitSpare(tb testing.TB) {
	if !eventually(func() bool {
		waiting := 0
		for line := range bytes.Lines(r.log()) {
			if bytes.Contains(line, []byte(`"vm started"`)) && bytes.Contains(line, []byte(`"vm":"spare-`)) {
				waiting++
			} else if bytes.Contains(line, []byte(`"vm handed over"`)) {
				waiting--
			}
		}
		return waiting > 0
	}) {
		tb.Fatalf("the pool is not refilled:\n%s", r.log())
	}
}

// TestPool gives its script a runner, in $CLOISTER_HOST, and "spare" waits for its pool.
func TestPool(t *testing.T) {
	needVM(t)
	t.Parallel()
	runner := startRunner(t, "--cpus", "8")
	image, _ := publishProbe(t)
	convert(t, image)
	params := brokerParams(t, "testdata/pool")
	setup := params.Setup
	params.Setup = func(env *testscript.Env) error {
		err := setup(env)
		token, _ := remote.ReadConfig(runner.config) // or the script fails
		env.Setenv("CLOISTER_HOST", "https://"+runner.address)
		env.Setenv("CLOISTER_HOST_TOKEN", token.Token)
		env.Setenv("CLOISTER_HOME", ownHome(t, filepath.Join(env.WorkDir, ".home")))
		env.Setenv("RUNNER", filepath.Dir(runner.config))
		env.Setenv("IMAGE", image)
		return err
	}
	params.Cmds["spare"] = func(*testscript.TestScript, bool, []string) { runner.awaitSpare(t) }
	testscript.Run(t, params)
}
