// Package prune has what the stores of a cache share when they give back room.
package prune

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/cloister/cloister/launcher/internal/cache"
)

// A Kind is a sort of thing that takes room.
type Kind string

// The kinds. A pass never removes the last two.
const (
	Image           Kind = "image"
	Bundle          Kind = "bundle"
	Snapshot        Kind = "snapshot"
	Upload          Kind = "upload"
	CheckpointImage Kind = "checkpoint-image"
	Checkpoint      Kind = "checkpoint"
	Unclaimed       Kind = "unclaimed"
)

// An Item is a file or folder that takes room.
type Item struct {
	Kind Kind   `json:"kind"`
	Name string `json:"name"`
	Path string `json:"path"`
	Size int64  `json:"size_bytes"`
	// Removed says that it was, or in a dry run that it would be. Otherwise Reason says why not.
	Removed bool   `json:"removed"`
	Reason  string `json:"reason,omitempty"`
}

// A Pass goes through the stores once.
type Pass struct {
	// All also removes what no run needs now, but might not be had again.
	All bool
	// DryRun removes nothing.
	DryRun bool
	// Needed says, by root hash, what needs a disk. Such a disk stays.
	Needed map[string]string

	// Items lists what has been seen.
	Items []Item
	errs  []error
}

// Keep lists an item that stays.
func (p *Pass) Keep(kind Kind, name, path, reason string) {
	p.Items = append(p.Items, Item{Kind: kind, Name: name, Path: path, Size: cache.Size(path), Reason: reason})
}

// Remove lists an item, and calls remove with its path unless a run holds that or one
// of the files within. It reports whether the item counts as removed.
func (p *Pass) Remove(kind Kind, name, path string, remove func(path string) error, within ...string) bool {
	release, err := cache.Seize(append(within, path)...)
	if err != nil {
		p.Keep(kind, name, path, "a run is using it")
		return false
	}
	defer release()
	size := cache.Size(path)
	if !p.DryRun {
		if err := remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			p.Keep(kind, name, path, "it could not be removed")
			p.Fail(fmt.Errorf("remove %s %s: %w", kind, name, err))
			return false
		}
	}
	p.Items = append(p.Items, Item{Kind: kind, Name: name, Path: path, Size: size, Removed: true})
	return true
}

// RemoveIfAll is Remove if p.All, and otherwise Keep.
func (p *Pass) RemoveIfAll(kind Kind, name, path string, remove func(path string) error, within ...string) {
	if p.All {
		p.Remove(kind, name, path, remove, within...)
	} else {
		p.Keep(kind, name, path, "it might not be had again: --all removes it")
	}
}

// Fail notes an error, which may be nil. The pass goes on.
func (p *Pass) Fail(err error) { p.errs = append(p.errs, err) }

// Err returns every error that was noted.
func (p *Pass) Err() error { return errors.Join(p.errs...) }
