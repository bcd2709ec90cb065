package rootfs

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sync/errgroup"
)

const (
	libraries = "usr/lib/x86_64-linux-gnu"
	loader    = libraries + "/ld-linux-x86-64.so.2"
	python    = "usr/bin/python3"

	// compilers is fixed, not the number of CPUs: the bytes that Python writes
	// for a module can depend on what the same process compiled before.
	compilers = 2
)

// compileScript compiles the files named on standard input. The image is
// read-only, so Python need not compare a cached module with its source.
const compileScript = `
import py_compile, sys
for name in sys.stdin.read().splitlines():
    py_compile.compile(name, dfile="/" + name, doraise=True,
                       invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
`

// CompilePython adds the byte code of every Python module under /usr/lib, if the
// tree has Python. It runs that Python on this machine, in the empty folder
// scratch, with the tree's own loader and libraries.
func (t Tree) CompilePython(ctx context.Context, scratch string) error {
	if !t.isFile(python) {
		return nil
	}
	if runtime.GOOS != "linux" || runtime.GOARCH != "amd64" {
		return errors.New("the guest bundle can be built only on linux/amd64: copy the cache from such a machine")
	}
	var sources, needed []string
	for _, name := range t.Paths() {
		switch {
		case !t.isFile(name):
		case strings.HasPrefix(name, "usr/lib/python3") && strings.HasSuffix(name, ".py"):
			sources = append(sources, name)
		case name == python, path.Dir(name) == libraries && strings.Contains(name, ".so."):
			needed = append(needed, name)
		}
	}
	if err := t.copyOut(scratch, append(needed, sources...)); err != nil {
		return err
	}
	g, ctx := errgroup.WithContext(ctx)
	for worker := range compilers {
		var list strings.Builder
		for i := worker; i < len(sources); i += compilers {
			list.WriteString(sources[i] + "\n")
		}
		g.Go(func() error { return compile(ctx, scratch, list.String()) })
	}
	if err := g.Wait(); err != nil {
		return err
	}
	return fs.WalkDir(os.DirFS(scratch), ".", func(name string, _ fs.DirEntry, err error) error {
		if err != nil || !strings.HasSuffix(name, ".pyc") {
			return err
		}
		data, err := os.ReadFile(filepath.Join(scratch, name))
		t.write(name, data)
		return err
	})
}

// copyOut writes plain files only, so no link can lead out of dir.
func (t Tree) copyOut(dir string, names []string) error {
	for _, name := range names {
		data, err := t.Read(name)
		if err != nil {
			return err
		}
		file := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(file), 0o700); err != nil {
			return err
		}
		if err := os.WriteFile(file, data, 0o700); err != nil {
			return err
		}
	}
	return nil
}

func compile(ctx context.Context, dir, list string) error {
	// Paths are relative, because the loader gives meaning to ":" and "$" in them.
	cmd := exec.CommandContext(ctx, "./"+loader, "--inhibit-cache", "--library-path", libraries, "./"+python, "-BSs", "-Wignore", "-c", compileScript)
	cmd.Dir = dir
	cmd.Env = []string{"PYTHONHOME=usr", "PYTHONHASHSEED=0", "PYTHONSAFEPATH=1", "PYTHONUTF8=1", "LC_ALL=C"}
	cmd.Stdin = strings.NewReader(list)
	out, err := cmd.CombinedOutput()
	switch {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("cannot run Debian's Python in %s: %w: if that file system is mounted noexec, set CLOISTER_HOME to a folder on another", dir, err)
	}
	out = bytes.TrimSpace(out)
	return fmt.Errorf("compile Python's modules: %w: %q", err, out[bytes.LastIndexByte(out, '\n')+1:])
}
