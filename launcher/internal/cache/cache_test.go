package cache

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func holds(t *testing.T, dir string, want ...string) {
	t.Helper()
	got, err := fs.Glob(os.DirFS(dir), "*")
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("the folder holds %q, %v, want %q", got, err, want)
	}
}

func TestCommitAndDiscard(t *testing.T) {
	for name, create := range map[string]func(string, fs.FileMode) (*File, error){"best": Create, "named": createNamed} {
		dir := t.TempDir()
		path := filepath.Join(dir, "file")
		for _, step := range []struct {
			text   string
			commit bool
			want   string
		}{{"lost", false, ""}, {"first", true, "first"}, {"lost", false, "first"}, {"second", true, "second"}} {
			f, err := create(dir, 0o600)
			must(t, err)
			_, err = f.WriteString(step.text)
			must(t, err)
			if step.commit {
				must(t, f.Commit(path))
			}
			f.Discard()
			if got, _ := os.ReadFile(path); string(got) != step.want {
				t.Errorf("%s: after %+v the file holds %q", name, step, got)
			}
		}
		holds(t, dir, "file")
	}
}

func TestSweep(t *testing.T) {
	dir := t.TempDir()
	f, err := createNamed(dir, 0o600)
	must(t, err)
	must(t, f.Close())
	temp, err := MkdirTemp(dir)
	must(t, err)
	must(t, WriteFile(filepath.Join(temp, "inner"), nil, 0o600))
	must(t, WriteFile(filepath.Join(dir, "kept"), nil, 0o600))
	must(t, Sweep(dir))
	holds(t, dir, "kept")
}

func TestLock(t *testing.T) {
	path := filepath.Join(t.TempDir(), "lock")
	unlock, err := Lock(t.Context(), path, nil)
	must(t, err)

	ctx, cancel := context.WithCancel(t.Context())
	if _, err := Lock(ctx, path, cancel); !errors.Is(err, context.Canceled) {
		t.Fatalf("a second Lock gives %v", err)
	}
	// The cancelled waiter must not keep the lock when its turn comes.
	second, err := Lock(t.Context(), path, unlock)
	must(t, err)
	second()
	third, err := Lock(t.Context(), path, nil)
	must(t, err)
	third()
}
