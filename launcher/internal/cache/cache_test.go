package cache

import (
	"context"
	"errors"
	"path/filepath"
	"testing"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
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
