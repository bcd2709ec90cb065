package atomicfile

import (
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

func TestCommitNewReplacesNothing(t *testing.T) {
	for _, create := range []func(string, fs.FileMode) (*File, error){Create, createNamed} {
		dir := t.TempDir()
		path := filepath.Join(dir, "key")
		for _, step := range []struct {
			content string
			want    error
		}{{"first", nil}, {"second", fs.ErrExist}} {
			f, err := create(dir, 0o600)
			must(t, err)
			_, err = f.WriteString(step.content)
			must(t, err)
			if err := f.CommitNew(path); !errors.Is(err, step.want) {
				t.Errorf("the %s commit: got %v, want %v", step.content, err, step.want)
			}
			f.Discard()
		}
		if got, err := os.ReadFile(path); string(got) != "first" {
			t.Errorf("the file holds %q, %v", got, err)
		}
		holds(t, dir, "key")
	}
}
