package store

import (
	"context"
	"sync"
)

type memory struct {
	mu      sync.RWMutex
	records table
}

// Memory returns an empty store that ends with the process.
func Memory() Store { return &memory{records: make(table)} }

func (m *memory) View(_ context.Context, read func(Reader) error) error {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return read(m.records)
}

func (m *memory) Update(_ context.Context, write func(*Tx) error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	tx := newTx(m.records)
	if err := write(tx); err != nil {
		return err
	}
	for key, value := range tx.changes {
		if m.records[key] = value; value == nil {
			delete(m.records, key)
		}
	}
	return nil
}

func (m *memory) Erase() error { return nil }

func (m *memory) Close() error { return nil }
