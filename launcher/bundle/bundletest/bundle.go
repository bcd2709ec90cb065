package bundletest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"testing"

	"github.com/cloister/cloister/launcher/bundle"
	"github.com/cloister/cloister/launcher/bundle/internal/debian"
)

// ErrNoFirmware means that Debian has dropped a platform's firmware, which no other can replace.
var ErrNoFirmware = errors.New("the pinned firmware cannot be had")

// Snapshot is the snapshot archive of tests, which ask none unless the environment names one.
func Snapshot() string { return cmp.Or(os.Getenv("CLOISTER_DEBIAN_SNAPSHOT"), "off") }

// Open is [bundle.Open] for tests, which must pass however old the pins are. It makes a
// substitute the cache's choice, so that every platform takes it and no run warns of it.
func Open(ctx context.Context, o bundle.Options) (*bundle.Bundle, error) {
	o.Snapshot = Snapshot()
	simulated := o
	simulated.Platform = ""
	b, err := bundle.Open(ctx, simulated)
	if err == nil && b.Source == bundle.Substitute {
		simulated.Lock = b.LockFile
		_, err = bundle.Setup(ctx, simulated)
	}
	if err != nil {
		return nil, err
	}
	if b, err = bundle.Open(ctx, o); errors.Is(err, debian.ErrDropped) {
		err = fmt.Errorf("%w: %w", ErrNoFirmware, err)
	}
	return b, err
}

// Need is Open, and skips the test if there is no firmware.
func Need(tb testing.TB, o bundle.Options) *bundle.Bundle {
	tb.Helper()
	b, err := Open(tb.Context(), o)
	if errors.Is(err, ErrNoFirmware) {
		tb.Skip(err)
	} else if err != nil {
		tb.Fatal(err)
	}
	return b
}
