package agent

import (
	"bytes"
	"context"
	"crypto/sha256"
	"debug/buildinfo"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"sync"

	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/launcher/internal/cache"
)

// Go runs the go command in dir, with none of the user's settings that change what
// it builds. env may override the target, which is the guest's.
func Go(ctx context.Context, dir string, env []string, args ...string) ([]byte, error) {
	// An empty value would give way to "go env -w".
	return goCommand(ctx, dir, slices.Concat([]string{
		"GOOS=linux", "GOARCH=amd64", "GOAMD64=v1", "GOARM64=v8.0", "CGO_ENABLED=0", "GOFIPS140=off", "GOEXPERIMENT=",
		"GOFLAGS=-mod=readonly -trimpath -buildvcs=false", "GOWORK=off", "GO111MODULE=on",
	}, env), args...)
}

func goCommand(ctx context.Context, dir string, env []string, args ...string) ([]byte, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	cmd.Env = append(cmd.Environ(), env...)
	out, err := cmd.Output()
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	} else if err != nil {
		return out, fmt.Errorf("go %s: %w\n%s", args[0], err, bytes.TrimSpace(stderr.Bytes()))
	}
	return out, nil
}

// Build compiles the agent as the Makefile does, from the module in dir.
//
// "go install" cannot do that: it writes the module's version into every path in
// the program. Built in its own folder, a fetched module gives a checkout's bytes.
func Build(ctx context.Context, dir, output string) error {
	_, err := Go(ctx, dir, nil, "build", "-ldflags=-s -w", "-o", output, "./cmd/"+Name)
	return err
}

func (p program) inCache(cacheDir string) *Agent {
	source := p.module.Sum
	if source == "" {
		source = p.testDir
	}
	key := sha256.Sum256([]byte(source + " " + runtime.Version()))
	return &Agent{Path: filepath.Join(cacheDir, fmt.Sprintf("%.12x", key), Name), owner: p, built: true}
}

// rebuilt has the paths that this process has built. A test's source can change
// between one process and the next.
var rebuilt sync.Map

func (a *Agent) ready() bool {
	_, fresh := rebuilt.Load(a.Path)
	_, err := os.Stat(a.Path)
	return err == nil && (fresh || a.owner.module.Sum != "")
}

// Ensure builds the agent, if that is how it is had and the cache lacks it.
func (a *Agent) Ensure(ctx context.Context, progress func(string, int64, int64), warn func(string)) error {
	if !a.built || a.ready() {
		return nil
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	progress("Building the guest agent", 0, 0)
	if err := a.build(ctx); err != nil {
		return fmt.Errorf("build the guest agent (CLOISTER_GUEST can name one instead): %w", err)
	}
	if info, err := buildinfo.ReadFile(a.Path); err == nil && info.GoVersion != runtime.Version() {
		warn(fmt.Sprintf("the guest agent was built with %s and this program with %s, so its measurement is that of the former", info.GoVersion, runtime.Version()))
	}
	return nil
}

func (a *Agent) build(ctx context.Context) error {
	dir := filepath.Dir(a.Path)
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	unlock, err := cache.Lock(ctx, filepath.Join(dir, "lock"), nil)
	if err != nil {
		return err
	}
	defer unlock()
	if a.ready() {
		return nil
	}
	source, err := a.owner.source(ctx, dir)
	if err != nil {
		return err
	}
	// Go writes in place, and skips the link if its last output is still right.
	output := filepath.Join(dir, "output")
	if err := Build(ctx, source, output); err != nil {
		return err
	}
	data, err := os.ReadFile(output)
	if err != nil {
		return err
	}
	if a.owner.module.Sum != "" {
		_ = os.Remove(output) // it only takes room
	}
	if err := atomicfile.WriteFile(a.Path, data, 0o644); err != nil {
		return err
	}
	rebuilt.Store(a.Path, true)
	return nil
}

// source returns the folder of the module that p was built from.
func (p program) source(ctx context.Context, scratch string) (string, error) {
	var m struct{ Path, Version, Dir, Sum, Error string }
	env := []string{"GOFLAGS=-mod=mod"}
	if m.Path, m.Version = p.module.Path, p.module.Version; p.module.Sum != "" {
		// The hash is known, so no checksum database need know the module.
		env = append(env, "GONOSUMDB="+m.Path)
	} else {
		out, err := goCommand(ctx, p.testDir, nil, "list", "-m", "-json", Module)
		if err == nil {
			err = json.Unmarshal(out, &m)
		}
		if err != nil || m.Dir != "" {
			return m.Dir, err
		}
	}
	// Without this, a go.mod somewhere above the cache would have a say.
	if err := atomicfile.WriteFile(filepath.Join(scratch, "go.mod"), []byte("module scratch\n"), 0o644); err != nil {
		return "", err
	}
	out, err := Go(ctx, scratch, env, "mod", "download", "-json", m.Path+"@"+m.Version)
	if json.Unmarshal(out, &m) == nil && m.Error != "" {
		return "", fmt.Errorf("fetch its source: %s", m.Error)
	} else if err != nil {
		return "", err
	}
	if p.module.Sum != "" && m.Sum != p.module.Sum {
		return "", fmt.Errorf("%s@%s is not the source of this program: expected %s, actual %s", m.Path, m.Version, p.module.Sum, m.Sum)
	}
	return m.Dir, nil
}

// Adopt has a program that would build its agent take that of a release instead.
// It refuses a release of another version.
func Adopt(cacheDir, version string, read func() ([]byte, error)) error {
	return self().adopt(cacheDir, version, read)
}

func (p program) adopt(cacheDir, version string, read func() ([]byte, error)) error {
	if p.module.Version != develVersion && p.module.Version != version {
		return fmt.Errorf("this is Cloister %s: install the program and the guest from one release", p.module.Version)
	} else if p.module.Sum == "" {
		return nil
	}
	data, err := read()
	if err != nil {
		return err
	}
	path := p.inCache(cacheDir).Path
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	return atomicfile.WriteFile(path, data, 0o644)
}
