//go:build integration

package test

import (
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/cloister/cloister/launcher/bundle"
	"github.com/cloister/cloister/launcher/bundle/bundletest"
)

// publishSource commits the working tree to a repository of its own, as v0.0.1.
func publishSource(t *testing.T) string {
	dir, tree := t.TempDir(), os.DirFS("..")
	check(t, fs.WalkDir(tree, ".", func(name string, e fs.DirEntry, err error) error {
		switch unwanted := slices.Contains([]string{".git", "bin", "result"}, name); {
		case err != nil:
			return err
		case e.IsDir() && unwanted:
			return fs.SkipDir
		case e.IsDir():
			return os.MkdirAll(filepath.Join(dir, name), 0o755)
		case unwanted || !e.Type().IsRegular():
			return nil
		}
		data, err := fs.ReadFile(tree, name)
		if err != nil {
			return err
		}
		return os.WriteFile(filepath.Join(dir, name), data, 0o644)
	}))
	return dir
}

// TestIntegrationRelease makes one release, of which each script uses a part as
// its users would, with no checkout and no other Cloister at hand.
func TestIntegrationRelease(t *testing.T) {
	if bundletest.Need(t, sharedBundle(t, "")).Source != bundle.Pinned {
		t.Skip(`a release needs the pinned packages, which Debian has dropped: run "make pins"`)
	}
	needFirmware(t, "snp", "tdx")
	source, publisher := publishSource(t), t.TempDir()
	cmd := exec.CommandContext(t.Context(), "sh", "-ec", `
		git init -q
		git add -A
		git -c user.name=test -c user.email=test@example.invalid commit -qm test
		git tag v0.0.1
		ssh-keygen -q -N '' -t ed25519 -f "$1/key"
		make dist TARGETS=linux/amd64 KEY="$1/key" PACKAGES="$1/debs"`, "sh", publisher)
	cmd.Dir, cmd.Env = source, append(cmd.Environ(), "CLOISTER_HOME="+sharedHome(t), "GIT_CONFIG_GLOBAL="+os.DevNull)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	caches, err := exec.Command("go", "env", "GOCACHE", "GOMODCACHE").Output()
	check(t, err)
	buildCache, moduleCache, _ := strings.Cut(strings.TrimSpace(string(caches)), "\n")

	params := vmParams(t, "testdata/dist")
	setup := params.Setup
	params.Setup = func(env *testscript.Env) error {
		err := setup(env)
		for name, value := range map[string]string{
			"SOURCE": source, "RELEASE": filepath.Join(source, "bin", "dist"), "KEY": filepath.Join(publisher, "key.pub"), "DEBS": filepath.Join(publisher, "debs"),
			"PATH": os.Getenv("PATH"), "HOME": env.WorkDir, "CLOISTER_HOME": filepath.Join(env.WorkDir, "home"),
			"GOCACHE": buildCache, "GOMODCACHE": moduleCache, "GOPROXY": "off", "GOTOOLCHAIN": "local", "NO_MIRROR": "http://127.0.0.1:1",
		} {
			env.Setenv(name, value)
		}
		return err
	}
	testscript.Run(t, params)
}
