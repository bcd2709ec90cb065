//go:build linux && amd64

package proxy

import (
	"net"
	"sync"
	"time"
)

// batchSize is the most that waits to be written to one connection.
const batchSize = 256 << 10

var batches = sync.Pool{New: func() any { return new([batchSize]byte) }}

// A batcher joins writes that follow each other without a pause. TLS writes each
// record by itself, and each write wakes the workload, which on one processor costs
// about as much as the record's cipher. No timer is involved: a goroutine writes
// what is waiting as soon as it gets to run.
type batcher struct {
	net.Conn

	mu      sync.Mutex
	changed *sync.Cond
	waiting []byte // from batches, or nil
	sending bool
	err     error
}

func newBatcher(conn net.Conn) *batcher {
	b := &batcher{Conn: conn}
	b.changed = sync.NewCond(&b.mu)
	return b
}

// Write reports the failure of an earlier one.
func (b *batcher) Write(p []byte) (written int, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for written < len(p) && b.err == nil {
		if len(b.waiting) == batchSize {
			b.changed.Wait()
			continue
		} else if b.waiting == nil {
			b.waiting = batches.Get().(*[batchSize]byte)[:0]
		}
		n := min(len(p)-written, batchSize-len(b.waiting))
		b.waiting, written = append(b.waiting, p[written:][:n]...), written+n
		if !b.sending {
			b.sending = true
			go b.send()
		}
	}
	return written, b.err
}

func (b *batcher) send() {
	b.mu.Lock()
	defer b.mu.Unlock()
	// Writes only append, so what is being sent stays as it is.
	for sent := 0; sent < len(b.waiting) && b.err == nil; {
		next := b.waiting[sent:]
		b.mu.Unlock()
		n, err := b.Conn.Write(next)
		b.mu.Lock()
		sent, b.err = sent+n, err
	}
	batches.Put((*[batchSize]byte)(b.waiting[:batchSize]))
	b.waiting, b.sending = nil, false
	b.changed.Broadcast()
}

// SetWriteDeadline does nothing. TLS sets one in the past once it has written its last
// record, which would lose what is still waiting.
func (*batcher) SetWriteDeadline(time.Time) error { return nil }

// flush waits until the workload has room for what is left, or has gone.
func (b *batcher) flush() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for b.sending {
		b.changed.Wait()
	}
}

func (b *batcher) Close() error {
	b.flush()
	return b.Conn.Close()
}
