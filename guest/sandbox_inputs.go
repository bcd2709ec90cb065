//go:build linux && amd64

package guest

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"path"
	"path/filepath"
	"syscall"
)

// watchInputs returns a function that lists the manifest's inputs which have been
// changed since, by their index. To change one back does not hide that, since a
// workload cannot set a file's ctime.
func (s *session) watchInputs(dir string) (changed func() []int) {
	openings := s.job.Disclosure
	states := func() (all [][sha256.Size]byte) {
		for _, in := range s.manifest.Inputs {
			name, _ := openings.Open(in.Name) // receiveInputs has opened it
			all = append(all, treeState(path.Join(dir, name)))
		}
		return all
	}
	before := states()
	return func() (indexes []int) {
		for i, state := range states() {
			if state != before[i] {
				indexes = append(indexes, i)
			}
		}
		return indexes
	}
}

// treeState digests which files are there, and when each last changed. It reads none.
func treeState(root string) (sum [sha256.Size]byte) {
	hash := sha256.New()
	err := filepath.WalkDir(root, func(_ string, d fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := d.Info()
		if err == nil {
			stat := info.Sys().(*syscall.Stat_t)
			_, err = fmt.Fprintln(hash, stat.Ino, stat.Size, stat.Ctim)
		}
		return err
	})
	if err == nil {
		hash.Sum(sum[:0])
	}
	return sum
}
