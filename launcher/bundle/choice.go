package bundle

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/launcher/bundle/internal/debian"
)

// A Source says why a bundle has the packages that it has.
type Source string

const (
	// Pinned packages are this release's, and the same on every machine.
	Pinned Source = "pinned"
	// Chosen packages are others that an update, a lock file or a signed release brought.
	Chosen Source = "chosen"
	// Substitute packages stand in for pinned ones that could not be had. A
	// confidential platform never gets them.
	Substitute Source = "substitute"
)

// notePath names the file that records a choice or a substitute. The name depends on
// the pins, so a release with other pins starts from its own.
func (s *store) notePath(source Source) string {
	return filepath.Join(s.Dir, string(source)+"-"+shortHash(s.pinned().encode()))
}

func (s *store) writeNote(source Source, l lock) error {
	return atomicfile.WriteFile(s.notePath(source), l.debianPart().encode(), 0o644)
}

func (s *store) removeNote(source Source) error {
	if err := os.Remove(s.notePath(source)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// wanted returns the plan of the bundle that this machine is to use: its choice, or else the pinned one.
func (s *store) wanted() (lock, error) {
	// If the cache itself cannot be opened, the build names the cure.
	if note, _ := os.Lstat(s.notePath(Chosen)); note == nil {
		return s.pinned(), nil
	}
	l, err := readLock(s.notePath(Chosen))
	if err != nil {
		return l, fmt.Errorf("cannot tell which packages were chosen: %w: choose again with \"%s --pinned\" or --update", err, s.pinned().Packages.setupCommand())
	}
	return l, nil
}

func (s selection) equal(other selection) bool { return slices.Equal(s.all(), other.all()) }

// sourceOf is for a Debian part that is in use where want is wanted.
func (s *store) sourceOf(used, want lock) Source {
	switch {
	case used.Packages.equal(s.pinned().Packages):
		return Pinned
	case used.Packages.equal(want.Packages):
		return Chosen
	}
	return Substitute
}

// maySubstitute is false for a slim kernel too, since a run compiles nothing.
func (s *store) maySubstitute(want lock) bool {
	return !attest.Platform(s.Platform).Confidential() && s.Kernel != Slim && want.Packages.equal(s.pinned().Packages)
}

// parts returns the records of this recipe's Debian parts in the cache, most recently used first.
func (s *store) parts() (records []lock) {
	for _, dir := range named(s.Dir, debianPrefix) {
		if l, err := readLock(filepath.Join(dir.path, recordName)); err == nil && l.Recipe == s.recipe.id() && s.debianDir(l) == dir.path {
			records = append(records, l)
		}
	}
	return records
}

// built returns the record of the Debian part that has plan's packages. The date of
// the index that listed them changes no file, so any will do.
func (s *store) built(plan lock) (lock, bool) {
	if _, err := os.Stat(s.debianDir(plan)); err == nil {
		return plan.debianPart(), true
	}
	same := slices.DeleteFunc(s.parts(), func(l lock) bool { return !l.Packages.equal(plan.Packages) })
	if len(same) == 0 {
		return lock{}, false
	}
	return same[0], true
}

// inUse returns the record of the Debian part that Open takes where want is wanted.
func (s *store) inUse(want lock) (lock, bool) {
	record, found := s.built(want)
	if !s.maySubstitute(want) || found && s.checkDebian(record, debian.Blob.Present) == nil {
		return record, found
	}
	if other, err := readLock(s.notePath(Substitute)); err == nil {
		return other, true
	}
	return record, found
}

// substitute finds other packages than the pinned ones, which cause kept away. It notes
// the result, so that later runs do not wait for those again. With mend, it first
// tries to keep the substitute that there is.
func (b *builder) substitute(ctx context.Context, cause error, mend bool) (lock, error) {
	record, err := readLock(b.notePath(Substitute))
	if err != nil || !mend || b.reproduce(ctx, record) != nil {
		if record, err = b.findSubstitute(ctx, cause); err != nil {
			return lock{}, err
		}
	}
	if !record.Packages.equal(b.pinned().Packages) {
		b.Warn(cause.Error())
	}
	return record, b.writeNote(Substitute, record)
}

// findSubstitute builds from Debian's current packages, or else takes any bundle that is whole.
func (b *builder) findSubstitute(ctx context.Context, cause error) (record lock, err error) {
	// A mirror that gave no answer is not waited for again.
	if failed, _ := errors.AsType[*debian.UnavailableError](cause); failed.Status != 0 {
		record, err = b.current(ctx, func(releases []debian.Release) error {
			if stale := checkFresh(releases, nil); stale != nil {
				b.Warn(stale.Error())
			}
			return nil
		})
		if err == nil {
			record, err = b.obtain(ctx, record)
		}
		if !isUnavailable(err) {
			return record, err
		}
	}
	for _, record := range b.parts() {
		if b.checkDebian(record, debian.Blob.Check) == nil {
			return record, nil
		}
	}
	return lock{}, cause
}

func (s *store) warnOfSubstitute(b *Bundle) {
	if b.Source == Substitute {
		s.Warn(fmt.Sprintf("this release's pinned packages could not be had, so a simulated guest has others (kernel %s), and its measurement and default image may differ "+
			`from other machines': "cloister setup" tries again, and "cloister setup --update" chooses Debian's current ones`, b.KernelVersion))
	}
}

// current returns the plan of Debian's current packages, unless accept refuses their index.
func (b *builder) current(ctx context.Context, accept func([]debian.Release) error) (lock, error) {
	if err := b.canBuild(); err != nil {
		return lock{}, err
	}
	index, err := b.archive.Index(ctx, b.recipe.Suites)
	if err != nil {
		return lock{}, err
	}
	if err := accept(index.Releases); err != nil {
		return lock{}, err
	}
	b.indexes = index.Files
	packages, err := b.recipe.choose(index)
	return b.plan(index.Releases, packages), err
}

// checkFresh refuses an index that has expired, or is older than the one since which updates are wanted.
func checkFresh(releases, since []debian.Release) error {
	const cure = "check the clock, or name another mirror in CLOISTER_DEBIAN_MIRROR"
	for i, r := range releases {
		// A date in the future, which a lock file can claim, must not stop updates.
		if i < len(since) && r.Date.Before(since[i].Date) && since[i].Date.Before(time.Now()) {
			return fmt.Errorf("the mirror's index of %s dates from %s, before the bundle's: %s", r.Suite, r.Date.Format(time.DateTime), cure)
		}
		if !r.ValidUntil.IsZero() && time.Now().After(r.ValidUntil) {
			return fmt.Errorf("the mirror's index of %s expired on %s, so security updates may be missing: %s", r.Suite, r.ValidUntil.Format(time.DateOnly), cure)
		}
	}
	return nil
}

func isUnavailable(err error) bool {
	_, ok := errors.AsType[*debian.UnavailableError](err)
	return ok
}
