//go:build linux && amd64

package guest

import (
	"context"
	"fmt"
	"maps"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cloister/cloister/guest/wire"
)

// A client that was killed behind a network looks like one that is cut off. Its request
// gives way only to one that needs what it holds, once it has moved no byte for so long.
const (
	retryPatience = 2 * time.Second  // to the same request, made again
	stillPatience = 10 * time.Second // to another kind
)

// A pause of the VM must be held against nobody, so waiting is counted in steps.
const waitStep = 50 * time.Millisecond

// A request is one stream of an owner's connection.
type request struct {
	net.Conn
	// ctx ends with the connection, or when the request is cancelled or displaced.
	// The stream then fails.
	ctx    context.Context
	cancel context.CancelFunc
	asked  wire.Request

	waiting atomic.Int32  // calls of Read and Write in progress
	calls   atomic.Uint64 // and those that have begun
	// closed says that the client of a forwarded port will send no more. It may be gone.
	closed atomic.Bool
}

func newRequest(ctx context.Context, stream net.Conn) *request {
	r := &request{Conn: stream}
	r.ctx, r.cancel = context.WithCancel(ctx)
	context.AfterFunc(r.ctx, func() { _ = hangUp{stream}.Close() })
	return r
}

func (r *request) Read(p []byte) (int, error) { return r.count(r.Conn.Read, p) }

func (r *request) Write(p []byte) (int, error) { return r.count(r.Conn.Write, p) }

func (r *request) count(move func([]byte) (int, error), p []byte) (int, error) {
	r.calls.Add(1)
	r.waiting.Add(1)
	defer r.waiting.Add(-1)
	return move(p)
}

// enter admits a request that the account will have to wait for.
func (b *sandbox) enter(r *request) (leave func(), err error) {
	if b.isFull() {
		b.displace(retryPatience, func(other *request) bool { return other.closed.Load() })
	}
	// A request that has ended takes a moment to leave.
	for left := retryPatience; left > 0 && b.isFull(); left -= waitStep {
		time.Sleep(waitStep)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if err := b.whyEnded(); err != nil {
		return nil, err
	}
	if len(b.requests) >= wire.MaxRequests {
		return nil, fmt.Errorf("the sandbox has %d commands, copies and connections in progress, which is its limit", wire.MaxRequests)
	}
	b.requests[r] = true
	b.running.Add(1)
	return func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		delete(b.requests, r)
		b.running.Done()
	}, nil
}

func (b *sandbox) isFull() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.requests) >= wire.MaxRequests
}

// interrupt leaves requests a moment to tell their callers that they were ended.
func (b *sandbox) interrupt() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.finished.Store(true)
	for r := range b.requests {
		_ = r.SetDeadline(time.Now().Add(2 * time.Second))
	}
}

// displace ends each request that rival picks and that waits for its client for all of
// patience. It returns once none is left that has waited since the call.
func (b *sandbox) displace(patience time.Duration, rival func(*request) bool) {
	stalled := map[*request]uint64{}
	b.mu.Lock()
	for r := range b.requests {
		if rival(r) {
			stalled[r] = r.calls.Load()
		}
	}
	if r := b.collector; r != nil && rival(r) {
		stalled[r] = r.calls.Load()
	}
	b.mu.Unlock()
	for ; len(stalled) > 0 && patience > 0; patience -= waitStep {
		time.Sleep(waitStep)
		maps.DeleteFunc(stalled, func(r *request, calls uint64) bool {
			return r.waiting.Load() == 0 && !r.closed.Load() || r.calls.Load() != calls
		})
	}
	for r := range stalled {
		r.cancel()
	}
}

// take locks lock, and until it has that displaces the requests that may hold it.
func (b *sandbox) take(lock sync.Locker, patience time.Duration, rival func(*request) bool) (unlock func()) {
	var taken atomic.Bool
	const gap = 100 * time.Millisecond
	contest := time.AfterFunc(gap, func() {
		for ; !taken.Load(); time.Sleep(gap) {
			b.displace(patience, rival)
		}
	})
	lock.Lock()
	taken.Store(true)
	contest.Stop()
	return lock.Unlock
}

// takeStill takes b.still alone, or shares it.
func (b *sandbox) takeStill(alone bool) (unlock func()) {
	lock := b.still.RLocker()
	if alone {
		lock = &b.still
	}
	return b.take(lock, stillPatience, func(r *request) bool { return r.asked.Checkpoint != nil || alone && r.asked.Put != nil })
}
