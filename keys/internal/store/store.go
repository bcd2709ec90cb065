// Package store keeps a broker's records: ordered keys and opaque values, in
// memory, in a bbolt file or in PostgreSQL.
package store

import (
	"context"
	"errors"
	"slices"
	"strings"
)

// A Store is safe for concurrent use.
type Store interface {
	// View calls read with a snapshot.
	View(ctx context.Context, read func(Reader) error) error
	// Update calls write while no other Update runs, in this process or another.
	// If it returns nil, all the changes are durable. If write fails, none is made.
	Update(ctx context.Context, write func(*Tx) error) error
	// Erase overwrites what is left of deleted and replaced values, where the store can.
	Erase() error
	Close() error
}

// A Reader returns values that stay valid, and that the caller must not change.
type Reader interface {
	// Get returns nil if there is no such key.
	Get(key string) ([]byte, error)
	// Scan returns, in byte order, the first limit records that start with prefix
	// and come after the key after.
	Scan(prefix, after string, limit int) ([]Record, error)
}

// A Record is a key and its value, which is never empty.
type Record struct {
	Key   string
	Value []byte
}

// ErrStop ends an Each early, and without an error.
var ErrStop = errors.New("stop")

// Each visits the records that start with prefix, in order.
func Each(r Reader, prefix string, visit func(Record) error) error {
	return EachAfter(r, prefix, "", visit)
}

// EachAfter is Each for the records that come after a key.
func EachAfter(r Reader, prefix, after string, visit func(Record) error) error {
	const page = 128
	for {
		records, err := r.Scan(prefix, after, page)
		if err != nil {
			return err
		}
		for _, record := range records {
			if err := visit(record); errors.Is(err, ErrStop) {
				return nil
			} else if err != nil {
				return err
			}
			after = record.Key
		}
		if len(records) < page {
			return nil
		}
	}
}

// A Tx gathers changes, and reads as if they had been made.
type Tx struct {
	base    Reader
	changes table // nil deletes
}

func newTx(base Reader) *Tx { return &Tx{base, make(table)} }

// Put keeps value, which the caller must not change afterwards.
func (t *Tx) Put(key string, value []byte) { t.changes[key] = value }

// Delete removes key, if it is there.
func (t *Tx) Delete(key string) { t.changes[key] = nil }

// Get implements Reader.
func (t *Tx) Get(key string) ([]byte, error) {
	if value, ok := t.changes[key]; ok {
		return value, nil
	}
	return t.base.Get(key)
}

// Scan implements Reader.
func (t *Tx) Scan(prefix, after string, limit int) ([]Record, error) {
	changed := t.changes.sorted(prefix, after)
	// Each change hides at most one stored record.
	stored, err := t.base.Scan(prefix, after, limit+len(changed))
	if err != nil {
		return nil, err
	}
	stored = slices.DeleteFunc(stored, func(r Record) bool { _, ok := t.changes[r.Key]; return ok })
	all := append(stored, slices.DeleteFunc(changed, func(r Record) bool { return r.Value == nil })...)
	slices.SortFunc(all, byKey)
	return all[:min(limit, len(all))], nil
}

type table map[string][]byte

func (t table) Get(key string) ([]byte, error) { return t[key], nil }

func (t table) Scan(prefix, after string, limit int) ([]Record, error) {
	records := t.sorted(prefix, after)
	return records[:min(limit, len(records))], nil
}

func (t table) sorted(prefix, after string) []Record {
	var records []Record
	for key, value := range t {
		if key > after && strings.HasPrefix(key, prefix) {
			records = append(records, Record{key, value})
		}
	}
	slices.SortFunc(records, byKey)
	return records
}

func byKey(a, b Record) int { return strings.Compare(a.Key, b.Key) }
