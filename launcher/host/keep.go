package host

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cloister/cloister/guest/wire"
)

// A Keeper is a Runner whose VMs can outlive the client that launched them.
//
// Destroy on a VM that was kept or found only drops this client's connections.
// Several clients may Dial one VM at once. A connection to the agent ends with
// the client that made it, so a later client makes its own.
type Keeper interface {
	Runner
	// Keep holds vm, which this Keeper launched or found, for ttl from now.
	// Keeping it again sets a new ttl, and gives the same id. A ttl that is too
	// long gets a *KeepLimitError.
	Keep(ctx context.Context, vm VM, ttl time.Duration) (id string, err error)
	// Find returns a VM that was kept, or ErrNotFound.
	Find(ctx context.Context, id string) (VM, error)
	// Remove returns when a VM that was kept is gone, or with ErrNotFound.
	Remove(ctx context.Context, id string) error
}

// A KeepLimitError gives the longest time for which a Keeper holds this caller's VMs.
type KeepLimitError struct{ Longest time.Duration }

func (e *KeepLimitError) Error() string {
	return "the runner keeps a VM for up to " + e.Longest.String()
}

// ErrNotFound means that a Keeper has no such VM for this caller.
var ErrNotFound = errors.New("the runner has no such VM: it has ended, or was lost with its runner")

// ErrLost is an ErrNotFound for a kept VM that is known to have ended unasked, with any output that it had.
var ErrLost = fmt.Errorf("%w", ErrNotFound)

// MaxClients is how many a VM serves at once. Each has buffers on both sides, which must
// stay in proportion to the memory that the VM was admitted with.
func MaxClients(memory int64) int { return int(min(max(memory>>21, 32), wire.MaxRequests)) }

// SpareConnections leave room to refuse a command, or to collect results, while a VM has
// all its clients.
const SpareConnections = 16

// ErrCrowded means that a VM takes no further connection until one has ended.
var ErrCrowded = errors.New("the sandbox has all the commands, copies and connections that it can have at once: 256, or fewer with under 512M of memory")
