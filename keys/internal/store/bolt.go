package store

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
)

// ErrBusy means that another process has the file open.
var ErrBusy = errors.New("another process has the broker's store open")

// ErrReplaced means that the file is no longer the one that was opened.
var ErrReplaced = errors.New("the broker's store was replaced while it was open: start the broker again")

const bucket = "cloister"

type bolt struct {
	db   *bbolt.DB
	file *os.File // bbolt's own
	info os.FileInfo
	// erasing keeps transactions out, since an open one may still read a free page.
	erasing sync.RWMutex
	// writing makes a commit and the change of committed one step.
	writing   sync.Mutex
	committed atomic.Int64
}

// Bolt opens or makes the store in a file, for this process alone. It finishes any
// Erase that a crash cut short.
func Bolt(path string) (Store, error) {
	b := new(bolt)
	db, err := bbolt.Open(path, 0o600, &bbolt.Options{
		Timeout: time.Millisecond, FreelistType: bbolt.FreelistMapType,
		OpenFile: func(path string, flag int, mode os.FileMode) (_ *os.File, err error) {
			b.file, err = os.OpenFile(path, flag, mode)
			return b.file, err
		},
	})
	if errors.Is(err, bolterrors.ErrTimeout) {
		return nil, ErrBusy
	} else if err != nil {
		return nil, fmt.Errorf("open %s: %w", path, err)
	}
	b.db = db
	b.info, err = b.file.Stat()
	err = errors.Join(err, db.View(func(tx *bbolt.Tx) error {
		b.committed.Store(int64(tx.ID()))
		return nil
	}))
	if err == nil {
		err = b.Erase()
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("open %s: %w", path, err), db.Close())
	}
	return b, nil
}

// same notices a file that was moved over this one, and by the number of its last
// transaction one that was copied over it. bbolt would damage the latter.
func (b *bolt) same(transaction int, least, most int64) error {
	info, err := os.Stat(b.db.Path())
	if errors.Is(err, os.ErrNotExist) || err == nil && (!os.SameFile(info, b.info) || int64(transaction) < least || int64(transaction) > most) {
		return ErrReplaced
	}
	return err
}

func (b *bolt) View(_ context.Context, read func(Reader) error) error {
	b.erasing.RLock()
	defer b.erasing.RUnlock()
	before := b.committed.Load()
	return b.db.View(func(tx *bbolt.Tx) error {
		if err := b.same(tx.ID(), before, b.committed.Load()+1); err != nil {
			return err
		}
		if records := tx.Bucket([]byte(bucket)); records != nil {
			return read(boltReader{records})
		}
		return read(table(nil))
	})
}

func (b *bolt) Update(_ context.Context, write func(*Tx) error) error {
	b.erasing.RLock()
	defer b.erasing.RUnlock()
	b.writing.Lock()
	defer b.writing.Unlock()
	next := b.committed.Load() + 1
	return b.db.Update(func(native *bbolt.Tx) error {
		if err := b.same(native.ID(), next, next); err != nil {
			return err
		}
		native.OnCommit(func() { b.committed.Store(next) })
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

// Erase writes zeros over every page that is not in use. No state of the store needs
// those, so a crash at any point does no harm.
func (b *bolt) Erase() error {
	b.erasing.Lock()
	defer b.erasing.Unlock()
	return b.db.View(func(tx *bbolt.Tx) error {
		if err := b.same(tx.ID(), b.committed.Load(), b.committed.Load()); err != nil {
			return err
		}
		// Until the last commit is on the disk, the one before it needs its pages.
		if err := b.file.Sync(); err != nil {
			return err
		}
		size := b.db.Info().PageSize
		page, zeros := make([]byte, size), make([]byte, size)
		for id := 0; ; id++ {
			// A commit that failed may have written past the pages that bbolt knows.
			if info, err := tx.Page(id); err != nil {
				return err
			} else if info != nil && info.Type != "free" {
				continue
			}
			n, err := b.file.ReadAt(page, int64(id)*int64(size))
			if !bytes.Equal(page[:n], zeros[:n]) {
				_, err = b.file.WriteAt(zeros[:n], int64(id)*int64(size))
			}
			if errors.Is(err, io.EOF) {
				return b.file.Sync()
			} else if err != nil {
				return err
			}
		}
	})
}

func (b *bolt) Close() error { return b.db.Close() }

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
