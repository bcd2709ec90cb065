package remote

import (
	"crypto/sha256"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/iotest"

	"github.com/cloister/cloister/launcher/host"
)

func TestAFailedCheckpointLeavesTheLastOneWhole(t *testing.T) {
	var free atomic.Int64
	free.Store(100 << 30)
	s := newSite(t, func(s *site) { s.machine.freeDisk = func(string) (int64, error) { return free.Load(), nil } })
	ctx, shelf := t.Context(), s.client().Shelf()
	text := strings.Repeat("next", 1<<18)
	first, next, size := sha256.Sum256([]byte("first")), sha256.Sum256([]byte(text)), int64(len(text))
	check(t, shelf.Put(ctx, first, 5, strings.NewReader("first")))

	wantRefusal(t, shelf.Put(ctx, first, 5, strings.NewReader("other")), codeInvalid, "digest and size")
	free.Store(diskReserve)
	wantRefusal(t, shelf.Put(ctx, next, size, strings.NewReader(text)), codeFailed, "disk has no room")
	free.Store(100 << 30)
	s.quota(func(q *Quota) { q.Storage = mib })
	wantRefusal(t, shelf.Put(ctx, next, size, strings.NewReader(text)), codeTooLarge, "quota of 1M")
	s.quota(func(q *Quota) { *q = DefaultQuota() })

	// The runner stops with half of the next one.
	stop := readerFunc(func([]byte) (int, error) {
		s.stop()
		<-s.stopped
		return 0, io.EOF
	})
	if shelf.Put(ctx, next, size, io.MultiReader(strings.NewReader(text[:size/2]), stop, iotest.ErrReader(io.ErrUnexpectedEOF))) == nil {
		t.Fatal("half a checkpoint was stored")
	}
	again := serveHome(t, s.home)
	stored := func() []string {
		names, err := filepath.Glob(s.home.path("checkpoints") + "/*/*")
		check(t, err)
		return names
	}
	if names := stored(); len(names) != 1 {
		t.Errorf("the runner has %q", names)
	}

	stranger := again.tenant("stranger").Shelf()
	if _, err := stranger.Get(ctx, first); !errors.Is(err, host.ErrNoCheckpoint) {
		t.Errorf("another tenant gets %v", err)
	}
	check(t, stranger.Delete(ctx, first))
	shelf = again.client().Shelf()
	content, err := shelf.Get(ctx, first)
	check(t, err)
	got, err := io.ReadAll(content)
	if check(t, errors.Join(err, content.Close())); string(got) != "first" {
		t.Errorf("got %q", got)
	}

	check(t, stranger.Put(ctx, next, size, strings.NewReader(text)))
	check(t, errors.Join(shelf.Delete(ctx, first), s.home.RemoveTenant(ctx, "stranger")))
	eventually(t, "no checkpoint is left", func() bool { return len(stored()) == 0 })
}

func TestOnlyARemovalDeletesATenantsCheckpoints(t *testing.T) {
	t.Parallel()
	s := newSite(t)
	older, err := os.ReadFile(s.home.path(tenantsFile))
	check(t, err)
	check(t, s.tenant("late").Shelf().Put(t.Context(), sha256.Sum256([]byte("work")), 4, strings.NewReader("work")))
	newer, err := os.ReadFile(s.home.path(tenantsFile))
	check(t, err)
	stored := func() int {
		s.revoke()
		names, err := filepath.Glob(s.home.path("checkpoints") + "/*/*")
		check(t, err)
		return len(names)
	}

	check(t, os.WriteFile(s.home.path(tenantsFile), older, 0o600))
	if stored() != 1 {
		t.Error("a register from before the tenant was made cost it its checkpoint")
	}
	check(t, os.WriteFile(s.home.path(tenantsFile), newer, 0o600))
	check(t, s.home.RemoveTenant(t.Context(), "late"))
	if stored() != 0 {
		t.Error("the checkpoint outlasts its tenant")
	}
}
