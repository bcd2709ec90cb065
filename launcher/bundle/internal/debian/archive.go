package debian

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path"
	"path/filepath"
	"slices"
	"sync"

	"github.com/ProtonMail/go-crypto/openpgp"
	"golang.org/x/sync/errgroup"
)

const (
	parallelDownloads = 6
	partialPrefix     = ".partial-"
)

// ErrDropped is wrapped by the error for a package that neither the mirror nor the snapshot archive gave.
var ErrDropped = errors.New("is not on the mirror")

// Archive keeps verified copies of a mirror's files in a folder.
type Archive struct {
	Mirror *Mirror
	// Snapshot is the URL of the archive that has what Mirror has dropped, or "off".
	// It defaults to $CLOISTER_DEBIAN_SNAPSHOT, then to Debian's own.
	Snapshot string
	Keys     openpgp.EntityList
	// Dir receives each file once it is whole and has passed its checks.
	// The caller must hold a lock on it.
	Dir string
	// Progress is called by one goroutine at a time.
	Progress func(what string, done, total int64)
}

// ChooseMirror returns the one named, or else the user's, or else Debian's own.
func ChooseMirror(named string) string {
	return cmp.Or(named, os.Getenv("CLOISTER_DEBIAN_MIRROR"), "https://deb.debian.org/debian")
}

// NewArchive returns one that trusts Debian's keys, and makes its folder.
func NewArchive(dir, mirror string, progress func(what string, done, total int64)) (a *Archive, err error) {
	a = &Archive{Dir: dir, Progress: progress}
	if a.Mirror, err = NewMirror(mirror); err != nil {
		return nil, err
	}
	if a.Keys, err = Keys(); err != nil {
		return nil, err
	}
	return a, os.MkdirAll(dir, 0o755)
}

// Path returns where Fetch puts p.
func (a *Archive) Path(p Package) string { return filepath.Join(a.Dir, path.Base(p.Path)) }

// Index fetches and verifies the package indexes of the suites.
func (a *Archive) Index(ctx context.Context, suites []string) (*Index, error) {
	const step = "Reading Debian's package index"
	x := &Index{newest: map[string]*entry{}}
	var releases []signedRelease
	var total int64
	a.Progress(step, 0, 0)
	for _, suite := range suites {
		r, file, err := a.release(ctx, suite)
		if err != nil {
			return nil, err
		}
		releases, total = append(releases, r), total+r.index.Size
		x.Releases, x.Files = append(x.Releases, r.Release), append(x.Files, file)
	}
	advance := a.meter(step, total)
	for _, r := range releases {
		file, dir := a.indexFile(r.Suite, r.index, indexName), "dists/"+r.Suite+"/"+indexDir
		// The name by hash stays valid while the mirror is being updated.
		var err error
		if r.byHash {
			err = a.fetch(ctx, r.Suite, dir+"by-hash/SHA256/"+r.index.SHA256, r.index, file, advance)
		}
		if !r.byHash || isGone(err) {
			err = a.fetch(ctx, r.Suite, dir+indexName, r.index, file, advance)
		}
		if err == nil {
			err = readIndex(file, r.Suite, x.add)
		}
		if err != nil {
			return nil, err
		}
		x.Files = append(x.Files, file)
	}
	return x, nil
}

func (a *Archive) indexFile(suite string, b Blob, name string) string {
	return filepath.Join(a.Dir, suite+"_"+b.SHA256[:12]+"_"+name)
}

func (a *Archive) release(ctx context.Context, suite string) (r signedRelease, file string, err error) {
	u := a.Mirror.url(suite, "dists/"+suite+"/InRelease")
	err = install(a.Dir, func(f *os.File) (string, error) {
		// This is the first contact, so a silent mirror gets less time.
		quick := *a.Mirror
		quick.Stall /= 2
		if err := quick.download(ctx, u, f, maxReleaseSize, func(int64) {}); err != nil {
			return "", err
		}
		data, err := os.ReadFile(f.Name())
		if err != nil {
			return "", err
		}
		if r, err = verifyRelease(data, a.Keys); err == nil && r.Suite != suite {
			err = fmt.Errorf("it is for the suite %q", r.Suite)
		}
		if err != nil {
			return "", fmt.Errorf("refusing the InRelease file of %s from %s: %w: check the clock, then %s", suite, u.Host, err, mirrorCure)
		}
		file = a.indexFile(suite, Sum(data), "InRelease")
		return file, nil
	})
	return r, file, err
}

// Fetch downloads those of the packages that the folder lacks, and calls ready
// for each package as soon as it is there, from several goroutines.
func (a *Archive) Fetch(ctx context.Context, packages []Package, ready func(context.Context, Package) error) error {
	var total int64
	for _, p := range packages {
		total += p.Size
	}
	advance := a.meter("Fetching Debian's packages", total)
	// Largest first, so that the long jobs overlap with the short ones.
	packages = slices.SortedStableFunc(slices.Values(packages), func(p, q Package) int { return int(q.Size - p.Size) })
	g, ctx := errgroup.WithContext(ctx)
	g.SetLimit(parallelDownloads)
	for _, p := range packages {
		g.Go(func() error {
			err := a.fetch(ctx, p.Suite, p.Path, p.Blob, a.Path(p), advance)
			if isGone(err) {
				err = a.fetchDropped(ctx, p, err, advance)
			}
			if err != nil {
				return err
			}
			return ready(ctx, p)
		})
	}
	return g.Wait()
}

// isGone counts 403 too, which is how object stores and some caches say so.
func isGone(err error) bool {
	var e *UnavailableError
	return errors.As(err, &e) && slices.Contains([]int{http.StatusNotFound, http.StatusGone, http.StatusForbidden}, e.Status)
}

func (a *Archive) fetch(ctx context.Context, suite, remote string, want Blob, file string, advance func(int64)) error {
	return a.fetchFrom(ctx, a.Mirror, a.Mirror.url(suite, remote), remote, want, file, advance)
}

func (a *Archive) fetchFrom(ctx context.Context, m *Mirror, u *url.URL, name string, want Blob, file string, advance func(int64)) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if want.Check(file) == nil {
		advance(want.Size)
		return nil
	}
	return install(a.Dir, func(f *os.File) (string, error) {
		// One byte more than is wanted shows up a file that is too long.
		if err := m.download(ctx, u, f, want.Size+1, advance); err != nil {
			return "", err
		}
		got, err := SumFile(f.Name())
		if err == nil && got != want {
			err = fmt.Errorf("refusing %s from %s: expected SHA-256 %s (%d bytes), actual %s (%d bytes): try again later, or %s",
				name, u.Host, want.SHA256, want.Size, got.SHA256, got.Size, m.cure)
		}
		return file, err
	})
}

func (a *Archive) meter(what string, total int64) func(int64) {
	var mu sync.Mutex
	var done int64
	return func(n int64) {
		mu.Lock()
		defer mu.Unlock()
		done += n
		a.Progress(what, min(done, total), total)
	}
}

// install lets write fill a temporary file in dir, and moves it to the path that
// write returns. It does not sync: these files are hashed before every use.
func install(dir string, write func(*os.File) (string, error)) error {
	f, err := os.CreateTemp(dir, partialPrefix)
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(f.Name()) }()
	file, err := write(f)
	if err := errors.Join(err, f.Chmod(0o644), f.Close()); err != nil {
		return err
	}
	return os.Rename(f.Name(), file)
}
