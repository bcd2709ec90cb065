package bundle

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/cloister/cloister/launcher/bundle/internal/debian"
)

// maxAge is how long packages are taken to be current without asking. Debian has
// a new kernel more often than that.
const maxAge = 30 * 24 * time.Hour

// A Status says which packages a machine's bundle has, or will have once it is built.
type Status struct {
	// Kernel is [Stock] or [Slim].
	Kernel string `json:"kernel"`
	Source Source `json:"source"`
	// Date is when they were last known to be Debian's newest.
	Date time.Time `json:"date"`
	// Checked says that the mirror was asked. Newer then lists what it has, as "NAME VERSION".
	Checked bool     `json:"checked"`
	Newer   []string `json:"newer,omitempty"`
	// Due says that an update is: by Newer if Checked, and otherwise by Date.
	Due bool `json:"update_due"`
}

// Inspect covers the stock kernel's bundle, and the slim one's if it has been set up.
// It builds nothing and needs no agent. It uses the network only if ask is set.
func Inspect(ctx context.Context, o Options, ask bool) (all []Status, err error) {
	for _, o.Kernel = range []string{Stock, Slim} {
		s, err := locateStore(o)
		if err != nil {
			return all, err
		}
		if o.Kernel == Slim && len(named(s.Dir, debianPrefix)) == 0 {
			continue
		}
		status, err := s.inspect(ctx, ask)
		if err != nil {
			return all, err
		}
		all = append(all, status)
	}
	return all, nil
}

func (s *store) inspect(ctx context.Context, ask bool) (Status, error) {
	want, err := s.wanted()
	if err != nil {
		return Status{}, err
	}
	used := want
	if l, ok := s.inUse(want); ok && !l.Packages.equal(want.Packages) {
		used = l
	}
	status := Status{Kernel: used.Packages.kernelKind(), Source: s.sourceOf(used, want), Checked: ask}
	for _, r := range used.Releases {
		if r.Date.After(status.Date) {
			status.Date = r.Date
		}
	}
	if !ask {
		status.Due = time.Since(status.Date) > maxAge
		return status, nil
	}
	index, err := s.readIndex(ctx, used.Releases)
	if err != nil {
		return Status{}, err
	}
	current, err := s.recipe.choose(index)
	for _, p := range current.all() {
		// A point release moves a file from the security archive to the main one.
		if !slices.ContainsFunc(used.Packages.all(), func(q debian.Package) bool { return p.Blob == q.Blob }) {
			status.Newer, status.Due = append(status.Newer, fmt.Sprintf("%s %s", p.Name, p.Version)), true
		}
	}
	return status, err
}
