package store

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

// ErrBusy means that another process has the file open.
var ErrBusy = errors.New("another process has the broker's store open")

const bucket = "cloister"

type bolt struct{ db *bbolt.DB }

// Bolt opens or makes the store in a file, for this process alone.
func Bolt(path string) (Store, error) {
	db, err := bbolt.Open(path, 0o600, &bbolt.Options{Timeout: time.Millisecond, FreelistType: bbolt.FreelistMapType})
	if errors.Is(err, bolterrors.ErrTimeout) {
		return nil, ErrBusy
	} else if err != nil {
		return nil, fmt.Errorf("open %s: %w", path, err)
	}
	return bolt{db}, nil
}

func (b bolt) View(_ context.Context, read func(Reader) error) error {
	return b.db.View(func(tx *bbolt.Tx) error {
		if records := tx.Bucket([]byte(bucket)); records != nil {
			return read(boltReader{records})
		}
		return read(table(nil))
	})
}

func (b bolt) Update(_ context.Context, write func(*Tx) error) error {
	return b.db.Update(func(native *bbolt.Tx) error {
		records, err := native.CreateBucketIfNotExists([]byte(bucket))
		if err != nil {
			return err
		}
		tx := newTx(boltReader{records})
		if err := write(tx); err != nil {
			return err
		}
		// In any other order, a large transaction takes bbolt quadratic time.
		for _, r := range tx.changes.sorted("", "") {
			if r.Value == nil {
				err = records.Delete([]byte(r.Key))
			} else {
				err = records.Put([]byte(r.Key), r.Value)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}

func (b bolt) Close() error { return b.db.Close() }

// A boltReader copies values, since bbolt's own end with the transaction.
type boltReader struct{ records *bbolt.Bucket }

func (r boltReader) Get(key string) ([]byte, error) {
	return bytes.Clone(r.records.Get([]byte(key))), nil
}

func (r boltReader) Scan(prefix, after string, limit int) ([]Record, error) {
	var records []Record
	c := r.records.Cursor()
	key, value := c.Seek([]byte(max(prefix, after+"\x00")))
	for ; key != nil && len(records) < limit && strings.HasPrefix(string(key), prefix); key, value = c.Next() {
		records = append(records, Record{string(key), bytes.Clone(value)})
	}
	return records, nil
}
