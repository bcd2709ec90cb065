package keys

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/cloister/cloister/keys/internal/mark"
)

// Every change to a store has an entry in a log. A mark is a copy of those logs
// outside the store, written after each commit and before its answer. So a store may
// be ahead of a mark, and one that lacks a mark's last entry has gone back in time.

// errWentBack means that the store and a mark disagree, and that core.holdIfLost must run.
var errWentBack = errors.New("the store is older than its mark")

// attachMarks brings the marks up to date, and holds the store if it is older than one.
func (h Home) attachMarks(ctx context.Context, o *opened) error {
	key := o.Key().String()
	o.marks = []mark.Mark{{Dir: filepath.Join(h.path(markFolder), key), Durable: true}}
	// A further server of a shared store starts with no mark, and so does a folder
	// from before there were marks.
	o.needsMark = o.config == nil && o.place == boltStore || o.config != nil && o.config.Marked
	if h.Marks != "" && o.config != nil {
		dir, err := filepath.Abs(h.Dir)
		if err == nil {
			dir, err = filepath.EvalSymlinks(dir)
		}
		if err != nil {
			return err
		}
		o.otherMarks = filepath.Join(h.Marks, key)
		second := mark.Mark{Dir: filepath.Join(o.otherMarks, fmt.Sprintf("%.8x", sha256.Sum256([]byte(dir))))}
		// An older copy of a folder agrees with the mark inside it. So a folder in a new
		// place is compared with the marks of the earlier places, before it gets its own.
		if _, err := os.Stat(second.Dir); errors.Is(err, fs.ErrNotExist) {
			if err := o.takeInLost(ctx, RolledBack, o.marksElsewhere()); err != nil {
				return err
			}
		}
		// A service may have no folder to write in but h.Dir.
		if second.Extend(OperatorTenant, func([]byte, func([]byte)) error { return nil }) == nil {
			o.marks = append(o.marks, second)
		}
	}
	if err := o.watch(ctx); err != nil {
		return err
	}
	if o.needsMark = true; o.config == nil || o.config.Marked {
		return nil
	}
	o.config.Marked = true
	return h.save(*o.config)
}

// A head is the last entry that a mark has of a tenant.
type head struct {
	tenant string
	line   []byte
	// next is the index of the entry after it, and 0 if there is no head.
	next uint64
}

// entryIndex reports false for a line that is not an entry.
func entryIndex(line []byte) (uint64, bool) {
	var e struct{ Index *uint64 }
	if json.Unmarshal(line, &e) != nil || e.Index == nil || bytes.ContainsRune(line, '\n') {
		return 0, false
	}
	return *e.Index, true
}

// errNoMark is errWentBack for a mark that is missing or damaged.
var errNoMark = fmt.Errorf("%w, as far as can be told", errWentBack)

func (c *core) parseHead(m mark.Mark, tenant string, line []byte) (head, error) {
	index, ok := entryIndex(line)
	switch always := tenant == OperatorTenant || tenant == DefaultTenant; {
	case ok:
		return head{tenant, line, index + 1}, nil
	case m.Durable && (len(line) > 0 || always && c.needsMark):
		return head{}, errNoMark
	case len(line) > 0:
		return head{}, errWentBack
	}
	return head{tenant: tenant}, nil
}

// heads returns those that bear on a request of a tenant. The caller must read them
// before it takes a snapshot of the store, or else within an Update.
func (c *core) heads(tenant string) (all []head, err error) {
	for _, m := range c.marks {
		for _, tenant := range slices.Compact([]string{OperatorTenant, tenant}) {
			line, err := m.Last(tenant)
			if err != nil {
				return nil, err
			}
			h, err := c.parseHead(m, tenant, line)
			if err != nil {
				return nil, err
			}
			all = append(all, h)
		}
	}
	// Two marks mostly agree.
	if half := len(all) / 2; len(c.marks) == 2 && slices.EqualFunc(all[:half], all[half:], func(a, b head) bool { return bytes.Equal(a.line, b.line) }) {
		return all[:half], nil
	}
	return all, nil
}

// find returns the size of the tenant's log in the store, if that has h.
func (h head) find(r reader) (uint64, error) {
	t, _, err := get[storedTenant](r, tenantPrefix+h.tenant)
	if err != nil || h.next == 0 {
		return t.Log.Size, err
	}
	stored, err := r.Get(entryKey(h.tenant, h.next-1))
	if err == nil && (t.Log.Size < h.next || !bytes.Equal(stored, h.line)) {
		err = errWentBack
	}
	return t.Log.Size, err
}

// checkStore returns errWentBack if r lacks one of heads, or errHeld if it is held and
// that concerns the caller. Only the holder of a master key may use a held store.
func (c caller) checkStore(r reader, heads []head, releasing bool) error {
	for _, h := range heads {
		if _, err := h.find(r); err != nil {
			return err
		}
	}
	if c.token.ID == localActor && !releasing {
		return nil
	}
	held, err := r.Get(holdKey)
	if err == nil && held != nil {
		return errHeld
	}
	return err
}

// checked runs try, and again after holding the store if try finds that it went back.
func (c *core) checked(ctx context.Context, try func() error) error {
	if err := try(); !errors.Is(err, errWentBack) {
		return err
	} else if err := c.holdIfLost(ctx); err != nil {
		return err
	}
	return try()
}

// guard is checkStore for a request that may only read.
func (b *Broker) guard(ctx context.Context) error {
	return b.checked(ctx, func() error {
		heads, err := b.heads(b.caller.tenant)
		if err != nil {
			return err
		}
		return b.view(ctx, func(r reader) error { return b.caller.checkStore(r, heads, false) })
	})
}

// follow copies a tenant's new entries to each mark. It stops at once where a mark has
// the first size entries, which is how changes that commit together share one flush.
// With a size of 0 it always asks the store.
func (c *core) follow(ctx context.Context, tenant string, size uint64) error {
	for _, m := range c.marks {
		if err := m.Extend(tenant, func(last []byte, add func([]byte)) error {
			h, err := c.parseHead(m, tenant, last)
			if err != nil || size > 0 && h.next >= size {
				return err
			}
			return c.view(ctx, func(r reader) error {
				stored, err := h.find(r)
				if err == nil && stored < size {
					err = errWentBack
				}
				if err != nil || stored == h.next {
					return err
				}
				return copyEntries(r, tenant, h.next, add)
			})
		}); err != nil {
			return fmt.Errorf("update the mark in %s: %w", m.Dir, err)
		}
	}
	return nil
}

// copyEntries leaves out what is damaged, which a verifier of the log will find.
func copyEntries(r reader, tenant string, from uint64, add func([]byte)) error {
	return eachEntry(r, tenant, from, func(line []byte) error {
		if _, ok := entryIndex(line); ok {
			add(line)
		}
		return nil
	})
}

// allTenants lists those that the store or a mark knows.
func (c *core) allTenants(ctx context.Context) (names []string, err error) {
	for _, m := range c.marks {
		marked, err := m.Tenants()
		if err != nil {
			return nil, err
		}
		names = append(names, marked...)
	}
	err = c.view(ctx, func(r reader) error {
		tenants, err := list[Tenant](r, tenantPrefix)
		for _, t := range tenants {
			names = append(names, t.Name)
		}
		return err
	})
	return slices.Compact(slices.Sorted(slices.Values(names))), err
}

// followAll takes in what other processes have changed, and what a crash left unmarked.
func (c *core) followAll(ctx context.Context) error {
	tenants, err := c.allTenants(ctx)
	for _, tenant := range tenants {
		if err == nil {
			err = c.follow(ctx, tenant, 0)
		}
	}
	return err
}

func (c *core) watch(ctx context.Context) error {
	return c.checked(ctx, func() error { return c.followAll(ctx) })
}
