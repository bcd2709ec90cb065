package launcher

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cloister/cloister/launcher/host"
)

type emptyKeeper struct{ host.Keeper }

func (emptyKeeper) Find(context.Context, string) (host.VM, error) { return nil, host.ErrNotFound }

func TestWaitDoesNotOverwriteItsOwnStream(t *testing.T) {
	run, err := Dirs{State: storedState}.tickets().read(storedSandbox)
	if err != nil {
		t.Fatal(err)
	}
	run.Sandbox = false
	c, out := &Client{Dirs: Dirs{State: t.TempDir(), Cache: t.TempDir()}, Runner: emptyKeeper{}}, t.TempDir()
	log, err := os.Create(filepath.Join(out, "log"))
	if err := errors.Join(err, os.Mkdir(c.Dirs.tickets().dir, 0o700), c.Dirs.tickets().write(run.ID, run)); err != nil {
		t.Fatal(err)
	}
	defer func() { _ = log.Close() }()
	for _, to := range []Collection{{Stdout: log}, {Stderr: log}} {
		to.OutDir, to.Overwrite = out, true
		if _, err := c.Wait(t.Context(), run.ID, to); err == nil || !strings.Contains(err.Error(), "the job's stdin, stdout or stderr") {
			t.Errorf("got %v", err)
		}
	}
}
