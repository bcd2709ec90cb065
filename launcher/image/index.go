package image

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/launcher/image/internal/oci"
	"github.com/cloister/cloister/launcher/image/internal/verity"
)

// A store keeps, in a folder for each version of the conversion:
//
//	index.json      what each disk was made from; read without a lock
//	ROOTHASH.disk
//	lock            held to change the index or the set of disks
//	work/*/lock     held to convert; taken before the other, never after
const (
	indexName    = "index.json"
	indexVersion = 1
	diskSuffix   = ".disk"
)

type index struct {
	Version int      `json:"version"`
	Images  []record `json:"images"` // oldest first
}

// record says that a source gave an image, and which disk that became.
type record struct {
	Source     string           `json:"source"`
	Superseded bool             `json:"superseded,omitempty"` // the source has since given another
	Stamp      string           `json:"stamp,omitempty"`      // of a compressed archive
	Name       string           `json:"name"`
	Digest     string           `json:"digest"`
	ID         string           `json:"id"`
	RootHash   manifest.Bytes32 `json:"root_hash"`
	Blocks     uint64           `json:"blocks"`
	Added      time.Time        `json:"added"`
}

func (r record) isBuilt() bool { return strings.HasPrefix(r.Source, builtSource("")) }

// isNamed reports whether r's name still gives r's disk. A tag names one image: the
// newest that it was given to, and a built one before a registry's.
func isNamed(records []record, r record) bool {
	return r.Name != "" && !r.Superseded && (r.isBuilt() || !slices.ContainsFunc(records, func(built record) bool {
		return built.Source == builtSource(r.Name) && !built.Superseded
	}))
}

func (s *Store) root() string { return filepath.Join(s.Dir, fmt.Sprint("v", conversion)) }

func (s *Store) disk(r record) *Disk {
	path := filepath.Join(s.root(), r.RootHash.String()+diskSuffix)
	return &Disk{Path: path, RootHash: r.RootHash, Blocks: r.Blocks, Name: r.Name, Digest: r.Digest}
}

// records reads the index. A garbled one counts as empty, since all in it can be made again.
func (s *Store) records() ([]record, error) {
	path := filepath.Join(s.root(), indexName)
	text, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var ix index
	valid := json.Unmarshal(text, &ix) == nil
	if ix.Version > indexVersion {
		return nil, fmt.Errorf("%s has version %d, and this program knows %d; upgrade it, or delete that folder", path, ix.Version, indexVersion)
	}
	if !valid {
		return nil, nil
	}
	return ix.Images, nil
}

// find returns the newest record that matches and whose disk is there in full.
func (s *Store) find(match func(record) bool) (record, bool) {
	records, _ := s.records() // a miss leads to update, which reports the error
	for _, r := range slices.Backward(records) {
		if match(r) && s.disk(r).checkSize() == nil {
			return r, true
		}
	}
	return record{}, false
}

// alias records that want is served by the disk of have. It writes only if that is news.
func (s *Store) alias(ctx context.Context, want, have record) (record, error) {
	want.ID, want.RootHash, want.Blocks, want.Added = have.ID, have.RootHash, have.Blocks, time.Now().UTC()
	if _, known := s.find(func(r record) bool {
		return r.Source == want.Source && r.Digest == want.Digest && r.Stamp == want.Stamp && !r.Superseded
	}); known {
		return want, nil
	}
	return want, s.update(ctx, func(records []record) ([]record, error) { return insert(records, want), nil })
}

func insert(records []record, added record) []record {
	records = slices.DeleteFunc(records, func(r record) bool {
		return r.Source == added.Source && r.Digest == added.Digest && r.ID == added.ID
	})
	for i, r := range records {
		records[i].Superseded = r.Superseded || r.Source == added.Source
	}
	return append(records, added)
}

// update changes the index under its lock, and then deletes the disks that it
// does not list: those just removed, and any whose maker died before listing it.
func (s *Store) update(ctx context.Context, change func([]record) ([]record, error)) error {
	dir, unlock, err := claim(ctx, s.root(), nil)
	if err != nil {
		return err
	}
	defer unlock()
	records, err := s.records()
	if err != nil {
		return err
	}
	if records, err = change(records); err != nil {
		return err
	}
	text, err := json.MarshalIndent(index{indexVersion, records}, "", "\t")
	if err != nil {
		return err
	}
	if err := atomicfile.WriteFile(filepath.Join(dir, indexName), append(text, '\n'), 0o644); err != nil {
		return err
	}
	files, err := os.ReadDir(dir)
	for _, f := range files {
		hash, isDisk := strings.CutSuffix(f.Name(), diskSuffix)
		if isDisk && !slices.ContainsFunc(records, func(r record) bool { return r.RootHash.String() == hash }) {
			err = errors.Join(err, os.Remove(filepath.Join(dir, f.Name())))
		}
	}
	return err
}

// Entry is an image in a Store. Entries with the same root hash share one file.
type Entry struct {
	Disk
	// FormerName is set in place of Name if that now names another image.
	FormerName string
	Size       int64 // of the file, in bytes
	Added      time.Time
}

func (s *Store) entry(r record) Entry {
	return Entry{Disk: *s.disk(r), Size: verity.DiskSize(int64(r.Blocks)), Added: r.Added}
}

// List returns the store's images, newest first.
func (s *Store) List() ([]Entry, error) {
	records, err := s.records()
	var entries []Entry
	for _, r := range slices.Backward(records) {
		e := s.entry(r)
		if r.Name != "" && !isNamed(records, r) {
			if slices.ContainsFunc(records, func(o record) bool { return o.RootHash == r.RootHash && isNamed(records, o) }) {
				continue
			}
			e.Name, e.FormerName = "", r.Name
		}
		if e.checkSize() == nil {
			entries = append(entries, e)
		}
	}
	return entries, err
}

// Remove deletes the disk of the image that a name or path now gives, or of the
// one whose digest or root hash begins with which, of at least 8 digits. It
// returns every entry that it removed. If there is none, the error wraps fs.ErrNotExist.
// A built image that has another name loses only this one.
func (s *Store) Remove(ctx context.Context, which string) ([]Entry, error) {
	if s.Dir == "" {
		return nil, errNoDir
	}
	var removed []Entry
	err := s.update(ctx, func(records []record) ([]record, error) {
		doomed, err := selectDisks(records, which)
		var left []record
		for _, r := range records {
			if doomed[r.RootHash] && (r.Source == builtSource(which) || !hasAnotherName(records, r.RootHash, which)) {
				removed = append(removed, s.entry(r))
			} else {
				left = append(left, r)
			}
		}
		return left, err
	})
	if err != nil {
		return nil, err
	}
	return removed, nil
}

// hasAnotherName reports whether a disk was built under name, and under another that still stands for it.
func hasAnotherName(records []record, disk manifest.Bytes32, name string) bool {
	var this, other bool
	for _, r := range records {
		if r.RootHash == disk && r.Name != "" && r.isBuilt() && !r.Superseded {
			same := r.Source == builtSource(name)
			this, other = this || same, other || !same
		}
	}
	return this && other
}

func selectDisks(records []record, which string) (map[manifest.Bytes32]bool, error) {
	sources := []string{builtSource(which)}
	if path, err := filepath.Abs(which); err == nil {
		sources = append(sources, localSource(path, ""))
	}
	if remote, err := oci.OpenRemote(which); err == nil {
		sources = append(sources, remote.Name())
		remote.Close()
	}
	digits := strings.TrimPrefix(strings.ToLower(which[strings.LastIndex(which, "@")+1:]), "sha256:")

	for _, source := range sources {
		if i := slices.IndexFunc(records, func(r record) bool { return r.Source == source && !r.Superseded }); i >= 0 {
			return map[manifest.Bytes32]bool{records[i].RootHash: true}, nil
		}
	}
	byName, byHash := map[manifest.Bytes32]bool{}, map[manifest.Bytes32]bool{}
	for _, r := range records {
		if r.Name == which && isNamed(records, r) {
			byName[r.RootHash] = true
		}
		if len(digits) >= 8 && (strings.HasPrefix(r.RootHash.String(), digits) || strings.HasPrefix(r.Digest, "sha256:"+digits)) {
			byHash[r.RootHash] = true
		}
	}
	switch {
	case len(byName) == 1:
		return byName, nil
	case len(byName) > 1:
		return nil, fmt.Errorf("%d images came from files called %q; give the path or the root hash", len(byName), which)
	case len(byHash) == 1:
		return byHash, nil
	case len(byHash) > 1:
		return nil, fmt.Errorf("%q begins the hashes of %d images; give more digits", which, len(byHash))
	}
	return nil, fmt.Errorf("image %q in the store: %w", which, fs.ErrNotExist)
}
