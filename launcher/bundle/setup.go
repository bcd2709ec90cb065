package bundle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/launcher/bundle/internal/debian"
	"github.com/cloister/cloister/launcher/internal/cache"
)

func (s *store) open(ctx context.Context) (*Bundle, error) {
	b := s.ready()
	if b == nil {
		if err := s.refuseToCompile(); err != nil {
			return nil, err
		}
	} else if err := s.CheckAgent(b.record.Agent.SHA256); err != nil {
		return nil, err
	}
	ovmf, err := s.outer().firmware(ctx)
	if err != nil {
		return nil, err
	}
	if b == nil {
		if b, err = s.update(ctx, false); err != nil {
			return nil, err
		}
	}
	b.ovmf = ovmf
	s.warnOfSubstitute(b)
	return b, nil
}

func (s *store) setup(ctx context.Context) (*Bundle, error) {
	ovmf, err := s.outer().firmware(ctx)
	if err != nil {
		return nil, err
	}
	b, err := s.update(ctx, true)
	if err != nil {
		return nil, err
	}
	b.ovmf = ovmf
	s.warnOfSubstitute(b)
	return b, s.outer().withCure(s.outer().exchangeFirmware(ctx))
}

// ready returns the bundle if the cache has it whole.
func (s *store) ready() *Bundle {
	want, err := s.asked()
	stamp, stampErr := agentStamp(s.Agent)
	if err != nil || stampErr != nil || want.Recipe != s.recipe.id() {
		return nil
	}
	record, found := want, true
	if s.Lock == "" {
		record, found = s.inUse(want)
	}
	if !found {
		return nil
	}
	dir, err := follow(filepath.Join(s.debianDir(record), stampPrefix+stamp))
	unstamped := err != nil
	if unstamped {
		a, err := readAgent(s.Agent)
		if err != nil {
			return nil
		}
		dir, stamp = s.agentDir(record, a.Blob), a.stamp
	}
	b, err := s.load(dir)
	if err != nil || s.Lock != "" && record.difference(b.record) != nil {
		return nil
	}
	if unstamped {
		s.noteStamp(dir, stamp)
	}
	b.Source = s.sourceOf(record, want)
	return b
}

// asked returns Options.Lock, or else the plan that this machine wants.
func (s *store) asked() (lock, error) {
	if s.Lock != "" {
		return readLock(s.Lock)
	}
	return s.wanted()
}

// noteStamp spares the next Open from hashing the agent. It needs no lock, and
// if it fails nothing but that time is lost.
func (s *store) noteStamp(dir, stamp string) {
	if stamp != "" {
		_ = point(filepath.Join(filepath.Dir(dir), stampPrefix+stamp), dir)
	}
}

// A builder changes the cache, whose lock it holds.
type builder struct {
	*store
	archive *debian.Archive
	indexes []string // the files of a fresh index that lists the bundle's packages
}

// update builds whatever is missing. If thorough, as for Setup, it hashes what is
// there, tries again for packages that have a substitute, and records a choice.
func (s *store) update(ctx context.Context, thorough bool) (_ *Bundle, err error) {
	defer func() { err = s.withCure(err) }()
	agent, err := readAgent(s.Agent)
	if err != nil {
		return nil, err
	}
	if err := s.CheckAgent(agent.SHA256); err != nil {
		return nil, err
	}
	exact, err := s.exact(agent)
	if err != nil {
		return nil, err
	}
	b, release, err := s.newBuilder(ctx)
	if err != nil {
		return nil, err
	}
	defer release()

	var want, record lock
	switch {
	case exact != nil:
		want, record, err = *exact, exact.debianPart(), b.reproduce(ctx, exact.debianPart())
	case thorough:
		if want, err = b.choose(ctx); err == nil {
			record, err = b.obtain(ctx, want)
		}
	default:
		if want, err = s.wanted(); err == nil {
			record, err = b.obtainForRun(ctx, want)
		}
	}
	unasked := exact == nil && !s.Update && !s.Pinned
	if unasked && isUnavailable(err) && s.maySubstitute(want) {
		record, err = b.substitute(ctx, err, thorough)
	}
	if unasked && errors.Is(err, debian.ErrDropped) {
		return nil, fmt.Errorf("%w\n\"%s --update\" takes Debian's current packages instead, which may change the measurement", err, want.Packages.setupCommand())
	} else if err != nil {
		return nil, err
	}
	bundle, err := b.addAgent(record, agent, exact)
	if err != nil {
		return nil, err
	}
	bundle.Source = s.sourceOf(record, want)
	if err := s.record(thorough, want, record, bundle.Source); err != nil {
		return nil, err
	}
	if exact == nil || thorough {
		var packages []debian.Package
		for _, plan := range s.needed() {
			packages = append(packages, plan.Packages.all()...)
		}
		b.archive.Prune(packages, b.indexes)
	}
	s.expire(bundle)
	if s.Packages != "" && exact == nil && thorough {
		if err := b.savePackages(ctx, record); err != nil {
			return nil, fmt.Errorf("save the packages in %s: %w", s.Packages, err)
		}
	}
	return bundle, nil
}

// record brings the notes up to date, once the bundle is whole.
func (s *store) record(thorough bool, want, used lock, source Source) (err error) {
	switch {
	case thorough && s.Pinned:
		err = s.removeNote(Chosen)
	case thorough && (s.Update || s.Lock != ""):
		// An update that finds the same packages still shows them to be current.
		used.Releases = want.Releases
		err = s.writeNote(Chosen, used)
	}
	if err == nil && (source == Pinned || source == Chosen && thorough) {
		err = s.removeNote(Substitute)
	}
	return err
}

// exact reads Options.Lock, and refuses at once a lock that cannot be met.
func (s *store) exact(a *agent) (*lock, error) {
	if s.Lock == "" {
		return nil, nil
	}
	l, err := readLock(s.Lock)
	switch {
	case err != nil:
		return nil, err
	case l.Recipe != s.recipe.id():
		return nil, fmt.Errorf("lock file %s is from a Cloister that builds bundles differently: use the version that wrote it", s.Lock)
	case l.Agent != a.Blob:
		return nil, fmt.Errorf("lock file %s is for another guest agent than %s: expected SHA-256 %.64q, actual %q: use the same release, or build it from the same commit with the same Go",
			s.Lock, s.Agent, l.Agent.SHA256, a.SHA256)
	}
	return &l, nil
}

func (s *store) newArchive(dir string) (*debian.Archive, error) {
	archive, err := debian.NewArchive(dir, s.Mirror, s.Progress)
	if err != nil {
		return nil, err
	}
	if archive.Snapshot = s.Snapshot; s.keys != nil {
		archive.Keys = s.keys
	}
	return archive, nil
}

func (s *store) newBuilder(ctx context.Context) (b *builder, release func(), err error) {
	archive, err := s.newArchive(filepath.Join(s.Dir, packagesName))
	if err != nil {
		return nil, nil, err
	}
	unlock, err := s.lock(ctx)
	if err != nil {
		return nil, nil, err
	}
	return &builder{store: s, archive: archive}, func() { archive.Mirror.Close(); unlock() }, nil
}

func (s *store) lock(ctx context.Context) (unlock func(), err error) {
	if unlock, err = cache.Lock(ctx, filepath.Join(s.Dir, "lock"), func() { s.Progress("Waiting for another setup", 0, 0) }); err == nil {
		_ = atomicfile.Sweep(s.Dir) // leftovers are in nobody's way
	}
	return unlock, err
}

// choose returns the plan that Setup is asked for.
func (b *builder) choose(ctx context.Context) (lock, error) {
	if b.Pinned {
		return b.pinned(), nil
	}
	old, err := b.wanted()
	if !b.Update {
		return old, err
	} else if err != nil {
		old = b.pinned()
	}
	return b.current(ctx, func(releases []debian.Release) error { return checkFresh(releases, old.Releases) })
}

// obtainForRun is obtain for Open, which checks little and stays with a substitute.
func (b *builder) obtainForRun(ctx context.Context, want lock) (lock, error) {
	record, found := b.inUse(want)
	if !found {
		return b.obtain(ctx, want)
	}
	// The modules go into a new initrd, which would record their damage as sound.
	if cmp.Or(b.checkDebian(record, debian.Blob.Present), record.Modules.Check(filepath.Join(b.debianDir(record), modulesName))) == nil {
		return record, nil
	}
	if err := b.reproduce(ctx, record); err != nil {
		return lock{}, fmt.Errorf("the guest bundle is damaged: %w", err)
	}
	return record, nil
}

// obtain returns the Debian part that has plan's packages, whole and in the cache.
func (b *builder) obtain(ctx context.Context, plan lock) (lock, error) {
	if record, ok := b.built(plan); ok {
		return record, b.reproduce(ctx, record)
	}
	if err := b.importSaved(plan); err != nil {
		return lock{}, err
	}
	return b.build(ctx, plan, nil)
}

// reproduce makes sure that the cache holds exactly the Debian part want.
func (b *builder) reproduce(ctx context.Context, want lock) error {
	damage := b.checkDebian(want, debian.Blob.Check)
	if damage == nil {
		return nil
	}
	if _, err := os.Stat(b.debianDir(want)); err == nil {
		b.Warn(fmt.Sprintf("repairing the guest bundle: %v", damage))
	}
	if err := b.importSaved(want); err != nil {
		return err
	}
	_, err := b.build(ctx, want, want.difference)
	return err
}

// importSaved takes what it can from Options.Packages. The pins vouch for their own packages.
func (b *builder) importSaved(want lock) error {
	if _, err := os.Stat(b.Packages); b.Packages == "" || err != nil && b.Lock == "" {
		return nil
	}
	unsigned, err := b.archive.Import(b.Packages, want.Packages.all(), b.pinned().Packages.all())
	if err != nil {
		return fmt.Errorf("saved packages: %w", err)
	}
	if len(unsigned) > 0 {
		b.Warn(fmt.Sprintf("not using %s from %s: no signed index there lists them: add the InRelease and Packages.xz files that they came with",
			strings.Join(unsigned, ", "), b.Packages))
	}
	return nil
}

func (b *builder) savePackages(ctx context.Context, l lock) error {
	if err := b.archive.Fetch(ctx, l.Packages.all(), func(context.Context, debian.Package) error { return nil }); err != nil {
		return err
	}
	return b.archive.Export(b.Packages, l.Packages.all())
}

// withCure adds advice to an error in writing to the cache.
func (s *store) withCure(err error) error {
	var failed *fs.PathError
	switch {
	case !errors.As(err, &failed) || !strings.HasPrefix(failed.Path, s.Dir) && !strings.HasPrefix(s.Dir, failed.Path):
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		return fmt.Errorf("%w: building the guest bundle takes about 600 MB in %s: free some space, or set CLOISTER_HOME to a folder on another disk", err, s.Dir)
	case errors.Is(err, fs.ErrPermission), errors.Is(err, syscall.EROFS), errors.Is(err, syscall.ENOTDIR):
		return fmt.Errorf("cannot use the cache %s: %w: set CLOISTER_HOME to a folder that you can write to", s.Dir, err)
	}
	return err
}
