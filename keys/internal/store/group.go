package store

import (
	"cmp"
	"context"
	"maps"
	"sync"
	"time"
)

// commitTimeout bounds one group. No caller's context may, as the others share it.
const commitTimeout = 20 * time.Second

// Grouped returns s with the Updates that wait together committed together, so
// that they share one flush to disk. Each still succeeds or fails alone.
func Grouped(s Store) Store { return &group{Store: s} }

type group struct {
	Store

	mu       sync.Mutex // guards both
	queue    []*waiter
	draining bool
}

type waiter struct {
	ctx   context.Context
	write func(*Tx) error
	err   error
	done  chan struct{}
}

func (g *group) Update(ctx context.Context, write func(*Tx) error) error {
	w := &waiter{ctx: ctx, write: write, done: make(chan struct{})}
	g.mu.Lock()
	if g.queue = append(g.queue, w); !g.draining {
		g.draining = true
		go g.drain()
	}
	g.mu.Unlock()
	<-w.done
	return w.err
}

func (g *group) drain() {
	for {
		g.mu.Lock()
		waiters := g.queue
		g.queue, g.draining = nil, len(waiters) > 0
		g.mu.Unlock()
		if len(waiters) == 0 {
			return
		}
		err := g.commit(waiters)
		for _, w := range waiters {
			// A refusal may rest on a change that was then lost, so err comes first.
			w.err = cmp.Or(err, w.err)
			close(w.done)
		}
	}
}

func (g *group) commit(waiters []*waiter) error {
	ctx, cancel := context.WithTimeout(context.Background(), commitTimeout)
	defer cancel()
	return g.Store.Update(ctx, func(all *Tx) error {
		all.base = remembering{all.base, make(table)}
		for _, w := range waiters {
			if w.err = w.ctx.Err(); w.err != nil {
				continue
			}
			one := newTx(all)
			if w.err = w.write(one); w.err == nil {
				maps.Copy(all.changes, one.changes)
			}
		}
		return nil
	})
}

// remembering spares a group the round trips for records that all its members read.
type remembering struct {
	Reader
	seen table
}

func (r remembering) Get(key string) ([]byte, error) {
	if value, ok := r.seen[key]; ok {
		return value, nil
	}
	value, err := r.Reader.Get(key)
	if err == nil {
		r.seen[key] = value
	}
	return value, err
}
