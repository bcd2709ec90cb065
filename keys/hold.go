package keys

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/keys/internal/audit"
	"github.com/cloister/cloister/keys/internal/mark"
	"github.com/cloister/cloister/keys/internal/store"
)

// A Cause says why a store is held. It is also the action of the log's entry.
type Cause string

// The causes.
const (
	// Restored is a store that was made from a backup.
	Restored Cause = "restore"
	// RolledBack is one that lacks entries which a mark has.
	RolledBack Cause = "rollback"
	// MarkMissing is one whose mark is gone or damaged.
	MarkMissing Cause = "mark_missing"
)

const (
	actionLost = "lost"
	// lostBatch keeps each transaction short.
	lostBatch = 2000
)

var errHeld = fail(Refused, `refused: the broker's store was restored, or may be older than it should be: it releases nothing and accepts no token `+
	`until its operator runs "cloister keys confirm" with a master key`)

// A hold is in a store from when it is found to be old until that is confirmed. Being
// there, it stops every server of the store.
type hold struct {
	Cause Cause `json:"cause"`
	// Since is the time of the last entry before the hold.
	Since time.Time `json:"since"`
	// From has the size of each tenant's log at the start. Lost entries follow it.
	From map[string]uint64 `json:"from"`
}

// placeHold also moves version numbers past all that the lost time can have given out,
// known or not: they go on from the time in milliseconds.
func placeHold(w writer, cause Cause, lost []Entry) error {
	floor, _, err := get[int](w.reader, floorKey)
	if err != nil {
		return err
	}
	for _, e := range lost {
		for _, s := range e.Secrets {
			if e.Outcome == outcomeOK {
				floor = max(floor, s.Version)
			}
		}
	}
	if err := put(w, floorKey, max(floor, int(time.Now().UnixMilli()))); err != nil {
		return err
	}
	h, held, err := get[hold](w.reader, holdKey)
	if err != nil || held && cause != Restored {
		return err
	} else if held {
		return logForAll(w, string(cause))
	}
	tenants, err := list[storedTenant](w.reader, tenantPrefix)
	if err != nil {
		return err
	}
	h = hold{Cause: cause, From: make(map[string]uint64)}
	for _, t := range tenants {
		line, err := w.Get(entryKey(t.Name, t.Log.Size-1))
		if err != nil {
			return err
		}
		if e := (Entry{}); json.Unmarshal(line, &e) == nil && e.Time.After(h.Since) {
			h.Since = e.Time
		}
		h.From[t.Name] = t.Log.Size
	}
	return errors.Join(put(w, holdKey, h), logForAll(w, string(cause)))
}

// holdIfLost settles a disagreement between the store and a mark. It holds the store,
// and adds to its logs each entry that only a mark has. An entry that another server has
// added in that way is not lost any more, so one confirmation serves all servers.
func (c *core) holdIfLost(ctx context.Context) error {
	c.holding.Lock()
	defer c.holding.Unlock()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Hour)
	defer cancel()
	if err := c.followAll(ctx); !errors.Is(err, errWentBack) {
		return err // another request has settled it
	}
	tenants, err := c.allTenants(ctx)
	if err != nil {
		return err
	}
	cause, sources := RolledBack, slices.Clone(c.marks)
	if slices.ContainsFunc(tenants, func(t string) bool { return errors.Is(only(c.heads(t)), errNoMark) }) {
		cause, sources = MarkMissing, append(sources, c.marksElsewhere()...)
	}
	if err := c.takeInLost(ctx, cause, sources); err != nil {
		return err
	}
	for _, m := range c.marks {
		for _, tenant := range tenants {
			if err := c.rejoin(ctx, m, tenant); err != nil {
				return err
			}
		}
	}
	return c.followAll(ctx)
}

// marksElsewhere returns a mark for each folder in which this user has had the broker.
func (c *core) marksElsewhere() (marks []mark.Mark) {
	entries, _ := os.ReadDir(c.otherMarks)
	for _, e := range entries {
		if e.IsDir() {
			marks = append(marks, mark.Mark{Dir: filepath.Join(c.otherMarks, e.Name())})
		}
	}
	return marks
}

// takeInLost adds to the store's logs each entry that only marks have. It holds the
// store if there is one, and always for MarkMissing.
func (c *core) takeInLost(ctx context.Context, cause Cause, marks []mark.Mark) error {
	lost, err := c.findLost(ctx, marks)
	if err != nil {
		return err
	}
	for first := true; len(lost) > 0 || first && cause == MarkMissing; first = false {
		batch := lost[:min(lostBatch, len(lost))]
		if err := c.records.Update(ctx, func(tx *store.Tx) error { return recordLost(c.dataKey.writer(tx), cause, batch) }); err != nil {
			return err
		}
		lost = lost[len(batch):]
	}
	return nil
}

// original returns the entry that line is, or that it reports as lost.
func original(line []byte) []byte {
	var e struct{ Lost json.RawMessage }
	if bytes.Contains(line, []byte(`"lost":`)) && json.Unmarshal(line, &e) == nil && e.Lost != nil {
		return e.Lost
	}
	return line
}

// findLost returns the entries of marks that the store does not have. It reads the
// marks twice, so that it holds only hashes of the others.
func (c *core) findLost(ctx context.Context, marks []mark.Mark) (lost [][]byte, err error) {
	missing := make(map[manifest.Bytes32]bool)
	for _, m := range marks {
		err = errors.Join(err, m.Each(func(line []byte) { missing[audit.Leaf(original(line))] = true }))
	}
	err = errors.Join(err, c.view(ctx, func(r reader) error {
		tenants, err := list[storedTenant](r, tenantPrefix)
		for _, t := range tenants {
			err = errors.Join(err, eachEntry(r, t.Name, 0, func(line []byte) error {
				delete(missing, audit.Leaf(original(line)))
				return nil
			}))
		}
		return err
	}))
	for _, m := range marks {
		err = errors.Join(err, m.Each(func(line []byte) {
			line = original(line)
			if leaf := audit.Leaf(line); missing[leaf] && json.Unmarshal(line, new(Entry)) == nil {
				delete(missing, leaf)
				lost = append(lost, line)
			}
		}))
	}
	return lost, err
}

func recordLost(w writer, cause Cause, lines [][]byte) error {
	entries := make([]Entry, len(lines))
	for i, line := range lines {
		if err := json.Unmarshal(line, &entries[i]); err != nil {
			return err
		}
	}
	if err := placeHold(w, cause, entries); err != nil {
		return err
	}
	for i, e := range entries {
		t, _, err := get[Tenant](w.reader, tenantPrefix+e.Tenant)
		if err != nil {
			return err
		} else if !t.Removed.IsZero() {
			t.Name = ""
		}
		if _, err := appendEntry(w, Entry{Time: time.Now(), Tenant: cmp.Or(t.Name, OperatorTenant), Actor: localActor, Action: actionLost, Lost: lines[i]}); err != nil {
			return err
		}
	}
	return nil
}

// rejoin has m begin a tenant's log anew, after an empty line, if the store lacks its
// head. Earlier lines stay, since the store may go back again.
func (c *core) rejoin(ctx context.Context, m mark.Mark, tenant string) error {
	return m.Extend(tenant, func(last []byte, add func([]byte)) error {
		return c.view(ctx, func(r reader) error {
			h, err := c.parseHead(m, tenant, last)
			if err == nil {
				_, err = h.find(r)
			}
			if !errors.Is(err, errWentBack) {
				return err
			}
			_, exists, err := get[Tenant](r, tenantPrefix+tenant)
			if add(nil); !exists {
				return err
			}
			return copyEntries(r, tenant, 0, add)
		})
	})
}
