package bundle

import (
	"context"
	_ "embed"
	"encoding/json"
	"fmt"
	"os"
	"sync"

	"github.com/cloister/cloister/launcher/bundle/internal/debian"
	"github.com/cloister/cloister/launcher/bundle/internal/slim"
)

// pinsFile is written by "make pins".
//
//go:embed pins.json
var pinsFile []byte

// pins are the packages that this release builds its bundles from, so that every
// machine gets the same measurement on any day.
type pins struct {
	// Releases are the signed indexes that listed them.
	Releases []debian.Release `json:"releases"`
	Stock    selection        `json:"stock"`
	// The slim kernel's bundle has the same firmware and image.
	SlimSource    debian.Package   `json:"slim_source"`
	SlimToolchain []debian.Package `json:"slim_toolchain"`
}

var releasePins = sync.OnceValue(func() (p pins) {
	if err := json.Unmarshal(pinsFile, &p); err != nil {
		panic(err) // a test reads the file
	}
	return p
})

// pinned returns the plan of the release's own bundle.
func (s *store) pinned() lock {
	packages := s.pins.Stock
	if s.Kernel == Slim {
		packages.Kernel, packages.Toolchain = s.pins.SlimSource, s.pins.SlimToolchain
	}
	return s.plan(s.pins.Releases, packages)
}

// plan returns a lock that says what to build from, and not yet what comes out.
func (s *store) plan(releases []debian.Release, packages selection) lock {
	return lock{Version: lockVersion, Recipe: s.recipe.id(), Releases: releases, Packages: packages}
}

// CurrentPins returns what pins.json would hold if it were made today. It is for "make pins".
func CurrentPins(ctx context.Context) ([]byte, error) {
	s := &store{Options: Options{Mirror: debian.ChooseMirror(""), Progress: func(string, int64, int64) {}}, recipe: trixie, pins: releasePins()}
	p, err := s.currentPins(ctx)
	if err != nil {
		return nil, err
	}
	data, err := json.MarshalIndent(p, "", "  ")
	return append(data, '\n'), err
}

func (s *store) currentPins(ctx context.Context) (p pins, err error) {
	index, err := s.readIndex(ctx, s.pins.Releases)
	if err != nil {
		return p, err
	}
	p.Releases = index.Releases
	if p.Stock, err = s.recipe.choose(index); err == nil {
		p.SlimSource, p.SlimToolchain, err = slim.Choose(index)
	}
	return p, err
}

// readIndex reads Debian's current index without touching the cache, and checks that it is fresh.
func (s *store) readIndex(ctx context.Context, since []debian.Release) (*debian.Index, error) {
	dir, err := os.MkdirTemp("", "cloister-index-")
	if err != nil {
		return nil, err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	archive, err := s.newArchive(dir)
	if err != nil {
		return nil, err
	}
	defer archive.Mirror.Close()
	index, err := archive.Index(ctx, s.recipe.Suites)
	if err != nil {
		return nil, fmt.Errorf("look for newer packages: %w", err)
	}
	return index, checkFresh(index.Releases, since)
}
