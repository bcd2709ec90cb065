package image

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cloister/cloister/launcher/image/internal/oci"
	"github.com/cloister/cloister/launcher/prune"
)

// Prune removes the disks that can be converted again, and what unfinished pulls have
// downloaded. It asks no registry, and never removes a built image.
func (s *Store) Prune(ctx context.Context, p *prune.Pass) {
	work := filepath.Join(s.root(), "work")
	downloads, _ := fs.Glob(os.DirFS(work), "*/layers") // the pattern is valid
	for _, name := range downloads {
		dir := filepath.Join(work, name)
		p.Remove(prune.Image, "an unfinished pull", dir, os.RemoveAll, filepath.Join(filepath.Dir(dir), "lock"))
	}
	records, err := s.records()
	if p.Fail(err); len(records) == 0 {
		return // an update would delete the disks of an index that is garbled
	}
	if p.DryRun {
		s.prune(ctx, p, records)
		return
	}
	p.Fail(s.update(ctx, func(records []record) ([]record, error) { return s.prune(ctx, p, records), nil }))
}

// prune deletes disks before the index is written, so that it works when there is no room
// left. It returns the records that remain.
func (s *Store) prune(ctx context.Context, p *prune.Pass, records []record) []record {
	left := slices.Clone(records)
	for i, r := range records {
		other := func(o record) bool { return o.RootHash != r.RootHash }
		path := s.disk(r).Path
		if _, err := os.Stat(path); err != nil || slices.IndexFunc(records, func(o record) bool { return !other(o) }) < i {
			continue
		}
		same := slices.DeleteFunc(slices.Clone(records), other)
		var names []string
		for _, o := range same {
			if isNamed(records, o) && !slices.Contains(names, o.Name) {
				names = append(names, o.Name)
			}
		}
		name := strings.Join(append([]string{r.RootHash.String()[:12]}, names...), " ")
		reason := p.Needed[r.RootHash.String()]
		switch {
		case reason != "":
		case slices.ContainsFunc(same, record.isBuilt):
			reason = `it was built here: "cloister image rm" removes it`
		case !slices.ContainsFunc(same, func(o record) bool { return canConvertAgain(ctx, o) }):
			reason = `its archive is gone or has changed: "cloister image rm" removes it`
		}
		if reason != "" {
			p.Keep(prune.Image, name, path, reason)
		} else if p.Remove(prune.Image, name, path, os.Remove) {
			left = slices.DeleteFunc(left, func(o record) bool { return !other(o) })
		}
	}
	return left
}

// canConvertAgain takes a registry to keep what it has served, and looks at a local source.
func canConvertAgain(ctx context.Context, r record) bool {
	var path, tag string
	if _, err := fmt.Sscanf(r.Source, "file %q %q", &path, &tag); err != nil {
		return !strings.Contains(r.Source, " ")
	}
	local, err := oci.OpenLocal(path)
	if err != nil {
		return false
	}
	defer local.Close()
	if local.Tag = tag; local.Path != path {
		return false
	} else if local.Packed() {
		stamp, err := local.Stamp()
		return err == nil && stamp == r.Stamp
	}
	im, err := local.Image(ctx, nil, nil)
	return err == nil && im.ID == r.ID
}
