package rootfs

import (
	"archive/tar"
	"context"
	"fmt"
	"io"
	"slices"

	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/launcher/bundle/internal/debian"
)

// Unpack fetches the packages and returns their files, which wait in the folder
// work until discard.
func Unpack(ctx context.Context, archive *debian.Archive, work string, packages []debian.Package) (trees []Tree, discard func(), err error) {
	trees = make([]Tree, len(packages))
	spools := make([]*atomicfile.File, len(packages))
	discard = func() {
		for _, f := range spools {
			if f != nil {
				f.Discard()
			}
		}
	}
	return trees, discard, archive.Fetch(ctx, packages, func(ctx context.Context, p debian.Package) (err error) {
		i := slices.Index(packages, p)
		if spools[i], err = atomicfile.Create(work, 0o600); err != nil {
			return err
		}
		trees[i] = Tree{}
		err = debian.Walk(ctx, archive.Path(p), func(h *tar.Header, r io.Reader) error { return trees[i].Add(h, r, spools[i].File) })
		if err != nil {
			return fmt.Errorf("unpack %s: %w", p.Name, err)
		}
		return nil
	})
}
