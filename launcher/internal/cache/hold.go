package cache

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
)

// ErrHeld means that some process is using a file.
var ErrHeld = errors.New("it is in use")

// Hold is os.Open, but Seize refuses the file for as long as it is open, in this process
// or in one that inherits it. The error is fs.ErrNotExist if a removal came first.
func Hold(path string) (*os.File, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	lockShared(f)
	if _, err := os.Stat(path); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// Held is a set of files from Hold. It may be released more than once.
type Held []*os.File

// Add holds one more.
func (h *Held) Add(path string) error {
	f, err := Hold(path)
	if err == nil {
		*h = append(*h, f)
	}
	return err
}

// Find holds the file that find returns. If that was removed in between, find is called
// again, and so makes it again. The errors are those of find: whoever reads the file
// will say what else is wrong with it.
func (h *Held) Find(find func() (path string, err error)) error {
	for range 3 {
		path, err := find()
		if err != nil || !errors.Is(h.Add(path), fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// Release closes them all.
func (h *Held) Release() {
	for _, f := range *h {
		_ = f.Close()
	}
}

// Seize is for one who will remove files. It returns ErrHeld if any is held. Otherwise
// every Hold of them waits until release. Files that cannot be opened are passed over.
func Seize(paths ...string) (release func(), err error) {
	var seized Held
	for _, path := range paths {
		f, held := lockExclusive(path)
		if held {
			seized.Release()
			return nil, ErrHeld
		} else if f != nil {
			seized = append(seized, f)
		}
	}
	return seized.Release, nil
}

// Size returns the room that a file takes on its disk, or a folder with all in it.
func Size(path string) (total int64) {
	_ = filepath.WalkDir(path, func(_ string, e fs.DirEntry, err error) error {
		if err == nil && !e.IsDir() {
			if info, err := e.Info(); err == nil {
				total += allocated(info)
			}
		}
		return nil // what cannot be read is not counted
	})
	return total
}
