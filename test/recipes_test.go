package test

import (
	"bytes"
	"encoding/base64"
	"errors"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

// A recipe is what a CI service would do with a file in docs/ci.
type recipe struct {
	env    map[string]string
	steps  []string
	cached []string
}

func readYAML[T any](t *testing.T, path string) (value T) {
	t.Helper()
	data, err := os.ReadFile(path)
	check(t, err)
	check(t, yaml.Unmarshal(data, &value))
	return value
}

func githubRecipe(t *testing.T) recipe {
	file := readYAML[struct {
		Env  map[string]string
		Jobs map[string]struct {
			Steps []struct {
				Uses, Run, If string
				With          struct{ Path string }
			}
		}
	}](t, "../docs/ci/github-actions.yml")
	r := recipe{env: file.Env}
	for _, step := range file.Jobs["cloister"].Steps {
		if strings.HasPrefix(step.Uses, "actions/cache@") {
			r.cached = strings.Fields(step.With.Path)
		} else if step.Run != "" && step.If == "" {
			r.steps = append(r.steps, step.Run)
		}
	}
	return r
}

func gitlabRecipe(t *testing.T) recipe {
	job := readYAML[map[string]struct {
		Variables map[string]string
		Cache     struct{ Paths []string }
		Before    []string `yaml:"before_script"`
		Script    []string
	}](t, "../docs/ci/gitlab-ci.yml")["cloister"]
	return recipe{env: job.Variables, steps: []string{strings.Join(append(job.Before, job.Script...), "\n")}, cached: job.Cache.Paths}
}

// Each recipe's own shell runs a job that is meant for hardware, from a restored cache.
// Whatever would change this machine is replaced by a program that does nothing.
func TestTheCIRecipes(t *testing.T) {
	needVM(t)
	t.Parallel()
	for name, r := range map[string]recipe{"github": githubRecipe(t), "gitlab": gitlabRecipe(t)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			home, project, inert := t.TempDir(), t.TempDir(), t.TempDir()
			check(t, os.CopyFS(project, os.DirFS("testdata/recipes")))
			for _, program := range []string{"sudo", "apt-get"} {
				check(t, os.WriteFile(filepath.Join(inert, program), []byte("#!/bin/sh\ncat >/dev/null\n"), 0o700))
			}
			env := []string{"HOME=" + home, "PATH=" + inert + ":" + binDir + ":" + os.Getenv("PATH"), "GITHUB_OUTPUT=" + filepath.Join(home, "output")}
			for name, value := range r.env {
				env = append(env, name+"="+strings.ReplaceAll(value, "$CI_PROJECT_DIR", project))
			}
			var cache string
			for _, path := range r.cached {
				if rest, ok := strings.CutPrefix(path, "~/"); ok {
					path = filepath.Join(home, rest)
				} else {
					path = filepath.Join(project, path)
				}
				if name := filepath.Base(path); name == "images" {
					t.Errorf("%s may hold private images, and a pull request can read a cache", path)
				} else if name == "bundle" {
					cache = filepath.Dir(path)
					linkTree(t, filepath.Join(sharedHome(t), "cache", "bundle"), path)
				}
				defer wantNoKey(t, home, path)
			}
			// With no mirror, the bundle must be the one that the recipe caches.
			env = append(env, "CLOISTER_DEBIAN_MIRROR=http://127.0.0.1:1")
			for _, step := range r.steps {
				cmd := exec.CommandContext(t.Context(), "bash", "-e", "-o", "pipefail", "-c", step)
				cmd.Dir, cmd.Env = project, env
				if out, err := cmd.CombinedOutput(); err != nil {
					t.Fatalf("%s: %v\n%s", step, err, out)
				}
			}
			if got, _ := os.ReadFile(filepath.Join(project, "result", "count")); string(got) != "3\n" {
				t.Errorf("the job's result is %q", got)
			}
			// The recipes leave out snapshots for their size, and the manual says that they hold no key either.
			if name == "github" {
				wantNoKey(t, home, filepath.Join(cache, "accel"))
			}
		})
	}
}

// linkTree copies a cache, in which no file is ever rewritten, and which others may be using.
func linkTree(t *testing.T, from, to string) {
	check(t, filepath.WalkDir(from, func(path string, e fs.DirEntry, err error) error {
		target := filepath.Join(to, strings.TrimPrefix(path, from))
		switch {
		case err != nil, e.Name() == "lock":
		case e.IsDir() && (e.Name() == "packages" || e.Name() == "slim" || strings.HasPrefix(e.Name(), ".")):
			return fs.SkipDir
		case e.IsDir():
			err = os.MkdirAll(target, 0o755)
		case os.Link(path, target) != nil:
			var data []byte
			if data, err = os.ReadFile(path); err == nil {
				err = os.WriteFile(target, data, 0o644)
			}
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		return err
	}))
}

// wantNoKey looks below dir for the private keys of the simulator that ran with home.
func wantNoKey(t *testing.T, home, dir string) {
	stored := filepath.Join(home, ".local/state/cloister/simulator/authority.json")
	data, err := os.ReadFile(stored)
	check(t, err)
	var pieces [][]byte
	for _, m := range regexp.MustCompile(`(?i)key": *"([A-Za-z0-9+/=]{100,})"`).FindAllSubmatch(data, -1) {
		der, err := base64.StdEncoding.DecodeString(string(m[1]))
		check(t, err)
		const at = 42 // within the scalar of a P-256 or P-384 key in PKCS #8
		pieces = append(pieces, der[at:at+18], m[1][at/3*4:at/3*4+24])
	}
	if !holdsAny(t, stored, pieces) {
		t.Fatal("the search does not find the keys even in their own file")
	}
	check(t, filepath.WalkDir(dir, func(path string, e fs.DirEntry, err error) error {
		if err == nil && !e.IsDir() && holdsAny(t, path, pieces) {
			t.Errorf("%s holds a key of the simulator", path)
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil // this job has no use for it
		}
		return err
	}))
}

func holdsAny(t *testing.T, path string, pieces [][]byte) bool {
	f, err := os.Open(path)
	check(t, err)
	defer func() { _ = f.Close() }()
	const overlap = 32
	block, zeros := make([]byte, 1<<20), make([]byte, 1<<20)
	for at := int64(0); ; at += int64(len(block)) - overlap {
		n, err := f.ReadAt(block, at)
		if !bytes.Equal(block, zeros) {
			for _, piece := range pieces {
				if bytes.Contains(block[:n], piece) {
					return true
				}
			}
		}
		if errors.Is(err, io.EOF) {
			return false
		}
		check(t, err)
	}
}
