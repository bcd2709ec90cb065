// Package cache has the locks that a folder needs when processes share it.
package cache

import (
	"context"
	"time"

	"github.com/rogpeppe/go-internal/lockedfile"
)

// patience is how long Lock waits before it says so.
const patience = 200 * time.Millisecond

// Lock takes the lock at path, against other processes and goroutines alike.
// The system releases it if the process dies. The empty file at path stays,
// since removing it would let two holders lock two different files.
//
// If the lock is busy, Lock calls waiting once, unless that is nil.
func Lock(ctx context.Context, path string, waiting func()) (unlock func(), err error) {
	type result struct {
		unlock func()
		err    error
	}
	taken := make(chan result)
	go func() {
		unlock, err := lockedfile.MutexAt(path).Lock()
		select {
		case taken <- result{unlock, err}:
		case <-ctx.Done():
			// The system call cannot be interrupted, so it outlives a cancelled Lock.
			if err == nil {
				unlock()
			}
		}
	}()
	slow := time.After(patience)
	for {
		select {
		case r := <-taken:
			return r.unlock, r.err
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-slow:
			if waiting != nil {
				waiting()
			}
		}
	}
}
