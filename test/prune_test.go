package test

import (
	"bufio"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/cloister/cloister/launcher/prune"
)

// TestPrune gives each script a cache of its own, which has the shared bundle.
func TestPrune(t *testing.T) {
	needVM(t)
	t.Parallel()
	ref, _ := publishProbe(t)
	params := keptParams(t, "testdata/prune")
	setup := params.Setup
	params.Setup = func(env *testscript.Env) error {
		err, home := setup(env), filepath.Join(env.WorkDir, ".own")
		linkTree(t, filepath.Join(sharedHome(t), "cache", "bundle"), filepath.Join(home, "cache", "bundle"))
		env.Setenv("CLOISTER_HOME", home)
		env.Setenv("PROBE", ref)
		return err
	}
	testscript.Run(t, params)
}

func TestPruneTakesARunnersUploadsOnceNoVMUsesThem(t *testing.T) {
	needVM(t)
	t.Parallel()
	r := startRunner(t)
	var out []byte
	// pruned reports whether the four files of a VM are listed, and are all removed or all kept.
	pruned := func(removed bool, flags ...string) bool {
		cmd := r.command(append([]string{"prune", "--json", "--runner-dir", filepath.Dir(r.config)}, flags...)...)
		cmd.Env = append(cmd.Env, "CLOISTER_HOME="+t.TempDir())
		var report struct{ Items []prune.Item }
		var err error
		out, err = cmd.Output()
		check(t, errors.Join(err, json.Unmarshal(out, &report)))
		return len(report.Items) == 4 && !slices.ContainsFunc(report.Items, func(item prune.Item) bool {
			_, err := os.Stat(item.Path)
			return item.Kind != prune.Upload || item.Size == 0 || item.Removed != removed || (err != nil) != (removed && flags == nil)
		})
	}
	job := r.run(t, r.address, "--simulate", "-i", "--", "sh", "-c", "echo started; cat")
	stdin, err := job.StdinPipe()
	check(t, err)
	stdout, err := job.StdoutPipe()
	check(t, err)
	check(t, job.Start())
	_, err = bufio.NewReader(stdout).ReadString('\n')
	check(t, err)
	if !pruned(false) {
		t.Errorf("beside the VM: %s", out)
	}
	check(t, stdin.Close())
	check(t, job.Wait())

	if !eventually(func() bool { return pruned(true, "--dry-run") }) || !pruned(true) {
		t.Errorf("after the VM: %s", out)
	}
	if out, err := r.run(t, r.address, "--simulate", "true").CombinedOutput(); err != nil {
		t.Errorf("the runner did not ask for them again: %v\n%s", err, out)
	}
}
