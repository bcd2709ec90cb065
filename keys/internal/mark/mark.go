// Package mark keeps lines outside a broker's store: one file for each tenant,
// which only grows. Any number of processes may share it.
package mark

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/rogpeppe/go-internal/lockedfile"

	"github.com/cloister/cloister/attest/shared/atomicfile"
)

// The prefix keeps a tenant such as "con" from naming a device on Windows.
const prefix, suffix = "log-", ".jsonl"

// A Mark is a folder, which need not exist yet.
type Mark struct {
	Dir string
	// Durable has Extend flush to the disk.
	Durable bool
}

func (m Mark) path(tenant string) string { return filepath.Join(m.Dir, prefix+tenant+suffix) }

// Tenants lists those that have a file.
func (m Mark) Tenants() (tenants []string, err error) {
	entries, err := os.ReadDir(m.Dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, e := range entries {
		if name, ok := strings.CutPrefix(e.Name(), prefix); ok && strings.HasSuffix(name, suffix) {
			tenants = append(tenants, strings.TrimSuffix(name, suffix))
		}
	}
	return tenants, err
}

// read takes no lock, so that it never waits for an Extend.
func (m Mark) read(tenant string, use func(*os.File) error) error {
	f, err := os.Open(m.path(tenant))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return errors.Join(use(f), f.Close())
}

// Last returns a tenant's last whole line, which is empty if there is none.
func (m Mark) Last(tenant string) (line []byte, err error) {
	err = m.read(tenant, func(f *os.File) (err error) {
		line, _, err = last(f)
		return err
	})
	return line, err
}

// last also returns where that line ends. A crash may have left half a line after it.
func last(f *os.File) (line []byte, end int64, err error) {
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return nil, 0, err
	}
	for window := int64(2 << 10); ; window *= 4 {
		start := max(0, size-window)
		tail := make([]byte, size-start)
		n, err := f.ReadAt(tail, start)
		if err != nil && !errors.Is(err, io.EOF) {
			return nil, 0, err
		}
		to := bytes.LastIndexByte(tail[:n], '\n')
		if from := bytes.LastIndexByte(tail[:max(0, to)], '\n'); from >= 0 || start == 0 {
			return tail[from+1 : max(0, to)], start + int64(to) + 1, nil
		}
	}
}

// Each visits every whole line of every tenant.
func (m Mark) Each(visit func(line []byte)) error {
	tenants, err := m.Tenants()
	for _, tenant := range tenants {
		err = errors.Join(err, m.read(tenant, func(f *os.File) error {
			for lines := bufio.NewReader(f); ; {
				line, err := lines.ReadBytes('\n')
				if errors.Is(err, io.EOF) {
					return nil
				} else if err != nil {
					return err
				}
				visit(line[:len(line)-1])
			}
		}))
	}
	return err
}

// Extend appends the lines that write adds, given the last one so far. No other
// Extend for that tenant runs meanwhile.
func (m Mark) Extend(tenant string, write func(last []byte, add func(line []byte)) error) (err error) {
	if err := os.MkdirAll(m.Dir, 0o700); err != nil {
		return err
	}
	// The lock has a file of its own, because on Windows it would keep readers out.
	lock, err := lockedfile.OpenFile(filepath.Join(m.Dir, "lock-"+tenant), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, lock.Close()) }()
	f, err := os.OpenFile(m.path(tenant), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	line, end, err := last(f)
	if err != nil {
		return err
	}
	// Half a line that is written over has no line end, and so is never read.
	out, added := bufio.NewWriter(io.NewOffsetWriter(f, end)), false
	if err := write(line, func(line []byte) {
		_, _ = out.Write(line) // Flush reports any failure
		_ = out.WriteByte('\n')
		added = true
	}); err != nil {
		return err
	}
	if err := out.Flush(); err != nil || !added || !m.Durable {
		return err
	}
	if err := f.Sync(); err != nil || end > 0 {
		return err
	}
	return errors.Join(atomicfile.SyncDir(m.Dir), atomicfile.SyncDir(filepath.Dir(m.Dir)))
}
