package store

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/cloister/cloister/keys/internal/servertest"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func update(t *testing.T, s Store, write func(*Tx)) {
	t.Helper()
	if err := s.Update(t.Context(), func(tx *Tx) error { write(tx); return nil }); err != nil {
		t.Error(err)
	}
}

func view(t *testing.T, s Store, read func(Reader)) {
	t.Helper()
	if err := s.View(t.Context(), func(r Reader) error { read(r); return nil }); err != nil {
		t.Error(err)
	}
}

func wantKeys(t *testing.T, r Reader, prefix, after string, limit int, want ...string) {
	t.Helper()
	var got []string
	for _, record := range must(r.Scan(prefix, after, limit)) {
		got = append(got, record.Key)
	}
	if !slices.Equal(got, want) {
		t.Errorf("Scan(%q, %q, %d) = %q, want %q", prefix, after, limit, got, want)
	}
}

// conform tests one store, through two handles where it can have them.
func conform(t *testing.T, a, b Store) {
	one := []byte{1}
	t.Run("is empty at first", func(t *testing.T) {
		view(t, a, func(r Reader) { wantKeys(t, r, "", "", 1) })
	})
	t.Run("keeps any bytes", func(t *testing.T) {
		value := bytes.Repeat([]byte("\x00\xff'\\"), 1<<19)
		update(t, a, func(tx *Tx) { tx.Put("v/é'; --%", value) })
		view(t, b, func(r Reader) {
			if !bytes.Equal(must(r.Get("v/é'; --%")), value) || must(r.Get("v/é")) != nil {
				t.Error("got another value")
			}
		})
	})
	t.Run("scans in byte order", func(t *testing.T) {
		update(t, a, func(tx *Tx) {
			for _, key := range []string{"s/é", "s/a", "s/B", "s/", "s0", "s", "s/a/1"} {
				tx.Put(key, one)
			}
		})
		view(t, b, func(r Reader) {
			wantKeys(t, r, "s/", "", 10, "s/", "s/B", "s/a", "s/a/1", "s/é")
			wantKeys(t, r, "s/", "s/B", 2, "s/a", "s/a/1")
			wantKeys(t, r, "s/", "s/é", 2)
		})
	})
	t.Run("reads its own changes", func(t *testing.T) {
		update(t, a, func(tx *Tx) {
			tx.Delete("s/")
			tx.Delete("s/B")
			tx.Delete("s/absent")
			tx.Put("s/b", one)
			wantKeys(t, tx, "s/", "", 3, "s/a", "s/a/1", "s/b")
		})
		view(t, b, func(r Reader) { wantKeys(t, r, "s/", "", 9, "s/a", "s/a/1", "s/b", "s/é") })
	})
	t.Run("pages", func(t *testing.T) {
		update(t, a, func(tx *Tx) {
			for i := range 1000 {
				tx.Put(fmt.Sprintf("p/%04d", i), one)
			}
		})
		view(t, b, func(r Reader) {
			n := 0
			if err := Each(r, "p/", func(Record) error { n++; return nil }); err != nil || n != 1000 {
				t.Errorf("visited %d: %v", n, err)
			}
		})
	})
	t.Run("takes turns, and drops only what fails", func(t *testing.T) {
		failure := errors.New("no")
		var writers sync.WaitGroup
		for i := range 40 {
			writers.Go(func() {
				want := []error{nil, nil, nil, failure}[i%4]
				if err := []Store{a, b}[i%2].Update(t.Context(), func(tx *Tx) error {
					n, _ := strconv.Atoi(string(must(tx.Get("counter"))))
					tx.Put("counter", []byte(strconv.Itoa(n+1)))
					return want
				}); !errors.Is(err, want) {
					t.Errorf("got %v, want %v", err, want)
				}
			})
		}
		writers.Wait()
		view(t, a, func(r Reader) {
			if got := string(must(r.Get("counter"))); got != "30" {
				t.Errorf("counted %s, want 30", got)
			}
		})
	})
	t.Run("views a snapshot", func(t *testing.T) {
		var writer sync.WaitGroup
		view(t, a, func(r Reader) {
			before := must(r.Get("counter"))
			writer.Go(func() { update(t, b, func(tx *Tx) { tx.Delete("counter") }) })
			time.Sleep(50 * time.Millisecond) // some stores make the writer wait
			if after := must(r.Get("counter")); before == nil || !bytes.Equal(before, after) {
				t.Errorf("read %q and then %q", before, after)
			}
		})
		writer.Wait()
	})
}

func TestConformance(t *testing.T) {
	for name, start := range map[string]func(*testing.T) func(*testing.T) (Store, Store){
		"memory": func(*testing.T) func(*testing.T) (Store, Store) {
			return func(*testing.T) (Store, Store) { s := Memory(); return s, s }
		},
		"bolt": func(*testing.T) func(*testing.T) (Store, Store) {
			return func(t *testing.T) (Store, Store) { s := must(Bolt(filepath.Join(t.TempDir(), "db"))); return s, s }
		},
		"postgres": func(t *testing.T) func(*testing.T) (Store, Store) {
			database := servertest.Postgres(t)
			return func(t *testing.T) (Store, Store) {
				url := database(t)
				return must(Postgres(t.Context(), url)), must(Postgres(t.Context(), url))
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			open := start(t)
			for kind, wrap := range map[string]func(Store) Store{"plain": func(s Store) Store { return s }, "grouped": Grouped} {
				t.Run(kind, func(t *testing.T) {
					a, b := open(t)
					conform(t, wrap(a), wrap(b))
					if err := errors.Join(a.Close(), b.Close()); err != nil {
						t.Error(err)
					}
				})
			}
		})
	}
}

func TestBoltIsForOneProcess(t *testing.T) {
	path := filepath.Join(t.TempDir(), "db")
	first := must(Bolt(path))
	if _, err := Bolt(path); !errors.Is(err, ErrBusy) {
		t.Errorf("got %v", err)
	}
	if err := first.Close(); err != nil {
		t.Error(err)
	}
}

// A fullDisk runs each write and then fails to keep it.
type fullDisk struct {
	Store
	commits atomic.Int32
	gate    chan struct{}
}

var errFull = errors.New("disk is full")

func (d *fullDisk) Update(ctx context.Context, write func(*Tx) error) error {
	d.commits.Add(1)
	<-d.gate
	return d.Store.Update(ctx, func(tx *Tx) error { return errors.Join(write(tx), errFull) })
}

func TestAGroupSharesOneCommitAndItsFailure(t *testing.T) {
	disk := &fullDisk{Store: Memory(), gate: make(chan struct{})}
	g := &group{Store: disk}
	var writers sync.WaitGroup
	write := func() {
		if err := g.Update(t.Context(), func(*Tx) error { return nil }); !errors.Is(err, errFull) {
			t.Errorf("got %v", err)
		}
	}
	for writers.Go(write); disk.commits.Load() == 0; {
		time.Sleep(time.Millisecond)
	}
	for range 20 {
		writers.Go(write)
	}
	for waiting := 0; waiting < 20; time.Sleep(time.Millisecond) {
		g.mu.Lock()
		waiting = len(g.queue)
		g.mu.Unlock()
	}
	close(disk.gate)
	if writers.Wait(); disk.commits.Load() != 2 {
		t.Errorf("21 writes took %d commits, want 2", disk.commits.Load())
	}
}
