package bundle

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/cloister/cloister/launcher/bundle/internal/debian"
	"github.com/cloister/cloister/launcher/internal/cache"
	"github.com/cloister/cloister/launcher/prune"
)

// Prune removes the superseded bundles of both kernels, and the initrds of other agents
// than o.Agent, which may be empty. The bundle in use and the platforms' firmware always
// stay, since Debian may have dropped what they were made from.
func Prune(ctx context.Context, o Options, p *prune.Pass) {
	for _, o.Kernel = range []string{Stock, Slim} {
		s, err := locateStore(o)
		if err == nil {
			err = s.prune(ctx, p)
		}
		p.Fail(err)
	}
}

func (s *store) prune(ctx context.Context, p *prune.Pass) error {
	if _, err := os.Stat(s.Dir); err != nil {
		return nil // there is no such cache
	}
	if !p.DryRun {
		unlock, err := s.lock(ctx)
		if err != nil {
			return err
		}
		defer unlock()
	}
	// If the choice cannot be read, any bundle may be the chosen one.
	if _, err := s.wanted(); err != nil {
		return err
	}
	needed := s.neededDirs()
	agent, _ := debian.SumFile(s.Agent) // without one, no initrd is in use
	for rank, dir := range named(s.Dir, debianPrefix) {
		name, reason := filepath.Base(dir.path), ""
		l, err := readLock(filepath.Join(dir.path, recordName))
		if err == nil {
			name, reason = fmt.Sprintf("%s kernel %s", l.Packages.kernelKind(), l.KernelVersion), p.Needed[l.ImageRootHash.String()]
		}
		if slices.Contains(needed, dir.path) {
			reason = "this release uses it"
		}
		switch {
		case reason != "":
			s.pruneInitrds(p, name, dir.path, reason, s.agentDir(l, agent))
		case rank == 0 && len(needed) == 0: // nothing has taken its place yet
			p.RemoveIfAll(prune.Bundle, name, dir.path, s.discard, heldIn(dir.path)...)
		default:
			p.Remove(prune.Bundle, name, dir.path, s.discard, heldIn(dir.path)...)
		}
	}
	for _, dir := range named(s.Dir, kernelPrefix) {
		if slices.Contains(s.neededKernels(), dir.path) {
			p.Keep(prune.Bundle, "compiled kernel", dir.path, "this release uses it")
		} else {
			p.RemoveIfAll(prune.Bundle, "compiled kernel", dir.path, s.discard)
		}
	}
	for _, file := range named(s.Dir, ovmfPrefix) {
		p.Keep(prune.Bundle, "firmware", file.path, "Debian may have dropped it")
	}
	if packages := filepath.Join(s.Dir, packagesName); cache.Size(packages) > 0 {
		p.RemoveIfAll(prune.Bundle, "Debian's packages", packages, s.discard)
	}
	return nil
}

// pruneInitrds keeps a bundle, with no other agent's folder than keep.
func (s *store) pruneInitrds(p *prune.Pass, name, dir, reason, keep string) {
	p.Keep(prune.Bundle, name, dir, reason)
	whole := len(p.Items) - 1
	for _, other := range named(dir, agentPrefix) {
		if other.path != keep {
			p.Remove(prune.Bundle, "initrd of another agent", other.path, s.discard, heldIn(other.path)...)
			p.Items[whole].Size -= p.Items[len(p.Items)-1].Size
		}
	}
}
