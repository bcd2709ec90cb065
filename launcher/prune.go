package launcher

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/cloister/cloister/launcher/bundle"
	"github.com/cloister/cloister/launcher/image"
	"github.com/cloister/cloister/launcher/prune"
)

// PruneOptions says how far [Client.Prune] goes.
type PruneOptions struct {
	// All also removes what no run needs now, but might not be had again, such as Debian's packages.
	All bool
	// DryRun removes nothing.
	DryRun bool
	// Runners are the folders of runners on this machine, whose uploads it removes.
	Runners []string
}

// Prune lists what takes room, and removes what can be made again, unless a VM is using it
// or a checkpoint needs it. It is safe beside other processes. It never removes a checkpoint,
// a built image or results. After an error, the items still say what was done.
func (c *Client) Prune(ctx context.Context, o PruneOptions) ([]prune.Item, error) {
	c, err := c.withDefaults()
	if err != nil {
		return nil, err
	}
	p := &prune.Pass{All: o.All, DryRun: o.DryRun}
	options := bundle.Options{Progress: c.Progress}
	if a, err := c.findAgent(); err == nil {
		options.Agent = a.Path
	}
	if p.Needed, err = c.neededImages(); err != nil {
		p.Fail(errors.Join(errors.New("images and bundles were left alone, since a sandbox or checkpoint may need any of them"), err))
	} else {
		(&image.Store{Dir: c.Dirs.Images()}).Prune(ctx, p)
		for _, options.Dir = range []string{c.Dirs.bundles(), filepath.Join(c.Dirs.Cache, "dist", "bundle")} {
			bundle.Prune(ctx, options, p)
		}
		for _, path := range entries(p, c.Dirs.keptImages()) {
			if reason := p.Needed[filepath.Base(path)]; reason != "" {
				p.Keep(prune.CheckpointImage, shortName(path), path, reason)
			} else {
				p.Remove(prune.CheckpointImage, shortName(path), path, os.Remove)
			}
		}
	}
	for _, dir := range entries(p, c.agentCache()) {
		if dir == filepath.Dir(options.Agent) {
			p.Keep(prune.Bundle, "agent", dir, "this release uses it")
		} else {
			p.RemoveIfAll(prune.Bundle, "agent of another program", dir, os.RemoveAll, filepath.Join(dir, "lock"))
		}
	}
	for _, path := range entries(p, filepath.Join(c.local().CacheDir, "snapshots")) {
		if filepath.Ext(path) == ".snapshot" {
			p.Remove(prune.Snapshot, shortName(path), path, os.Remove)
		}
	}
	for _, runner := range o.Runners {
		pruneRunner(p, runner)
	}
	c.listIrreplaceable(p)
	return p.Items, p.Err()
}

// pruneRunner removes uploads, for which a runner asks again when it misses them.
func pruneRunner(p *prune.Pass, dir string) {
	for _, tenant := range entries(p, filepath.Join(dir, "files")) {
		for _, path := range entries(p, tenant) {
			p.Remove(prune.Upload, shortName(path), path, os.Remove)
		}
	}
	for _, tenant := range entries(p, filepath.Join(dir, "checkpoints")) {
		for _, path := range entries(p, tenant) {
			p.Keep(prune.Checkpoint, shortName(path), path, `it is a tenant's: its owner's "cloister sandbox checkpoint rm" removes it`)
		}
	}
}

func (c *Client) listIrreplaceable(p *prune.Pass) {
	for _, path := range entries(p, string(c.Dirs.shelf())) {
		name := filepath.Base(path)
		p.Keep(prune.Checkpoint, name[:min(len(name), checkpointIDLength)], path, `"cloister sandbox checkpoint rm" removes it`)
	}
	for _, path := range entries(p, c.Dirs.unclaimed()) {
		p.Keep(prune.Unclaimed, filepath.Base(path), path, "it has a run's results: move or delete "+path)
	}
}

// entries lists the paths in dir, without the hidden ones, which are still being written.
func entries(p *prune.Pass, dir string) (paths []string) {
	found, err := os.ReadDir(dir)
	if !errors.Is(err, fs.ErrNotExist) {
		p.Fail(err)
	}
	for _, e := range slices.DeleteFunc(found, func(e fs.DirEntry) bool { return e.Name()[0] == '.' }) {
		paths = append(paths, filepath.Join(dir, e.Name()))
	}
	return paths
}

// shortName is for a file that is named after a hash.
func shortName(path string) string {
	name := filepath.Base(path)
	return name[:min(len(name), 12)]
}
