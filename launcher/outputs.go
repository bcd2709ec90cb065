package launcher

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/internal/cache"
)

const (
	// partialSuffix marks the files of a workload that was killed, perhaps in mid-write.
	partialSuffix = ".partial"
	maxWarnings   = 10
)

// checkOutDir finds out before the run that its results could not be kept. It
// creates nothing, so that a refused run leaves nothing.
func checkOutDir(dir string) error {
	if dir == "" {
		return nil
	}
	existing := filepath.Clean(dir)
	info, err := os.Stat(existing)
	for errors.Is(err, fs.ErrNotExist) && filepath.Dir(existing) != existing {
		existing = filepath.Dir(existing)
		info, err = os.Stat(existing)
	}
	if err == nil && !info.IsDir() {
		err = errors.New("it is not a folder")
	}
	if err == nil {
		var probe *cache.File
		if probe, err = cache.Create(existing, 0o600); err == nil {
			probe.Discard()
			return nil
		}
	}
	if cause, ok := errors.AsType[*fs.PathError](err); ok {
		err = cause.Err
	}
	return fmt.Errorf("cannot write results to %q: %w", dir, err)
}

// outputs writes a hostile tree below dir.
//
// Paths are safe to use as they are because of two rules. wire.ReceiveTree gives
// an entry only after its folder. And a folder is accepted only as a real one,
// which nothing here ever replaces, so no link is followed, old or new.
type outputs struct {
	dir string
	// partial says that the workload was killed, and failed that it gave up.
	partial, failed bool
	warn            func(string)

	files, skipped int
	lost           string // the latest entry that could not be written
	err            error  // why the first such could not
}

func (o *outputs) write(e wire.Entry, content io.Reader) error {
	if e.Path == "." {
		if e.Kind != manifest.Folder {
			return errors.New("/out is not a folder")
		}
		return os.MkdirAll(o.dir, 0o777)
	}
	if o.lost != "" && strings.HasPrefix(e.Path, o.lost+"/") {
		return nil
	}
	// One file in the way is no reason to lose the rest.
	if err := o.create(e, content); err != nil {
		o.lost = e.Path
		if o.err == nil {
			o.err = fmt.Errorf("could not save %q: %w", "/out/"+e.Path, err)
		}
	}
	return nil
}

func (o *outputs) create(e wire.Entry, content io.Reader) error {
	local := filepath.FromSlash(e.Path)
	// Windows has more ways to leave a folder than Linux.
	if !filepath.IsLocal(local) || filepath.Separator != '/' && strings.ContainsRune(e.Path, filepath.Separator) {
		return errors.New("its name is not allowed on this system")
	}
	name := filepath.Join(o.dir, local)
	if o.partial && e.Kind != manifest.Folder {
		name += partialSuffix
	}
	switch e.Kind {
	case wire.Skipped:
		o.skip(e, e.Target)
		return nil
	case manifest.Folder:
		return makeFolder(name)
	case manifest.Link:
		if !o.staysInside(e) {
			o.skip(e, "it is a link that could lead outside")
			return nil
		}
		if info, err := os.Lstat(name); err == nil && !info.IsDir() {
			_ = os.Remove(name)
		}
		return os.Symlink(e.Target, name)
	}
	o.files++
	return writeWhole(name, e.Kind == manifest.Executable, content)
}

func makeFolder(name string) error {
	err := os.Mkdir(name, 0o777)
	if !errors.Is(err, fs.ErrExist) {
		return err
	}
	if info, err := os.Lstat(name); err != nil || !info.IsDir() {
		return fmt.Errorf("%q is in the way, and is not a folder", name)
	}
	return nil
}

// writeWhole gives a file its name only when all of it has arrived.
func writeWhole(name string, executable bool, content io.Reader) error {
	mode := fs.FileMode(0o666)
	if executable {
		mode = 0o777
	}
	f, err := cache.Create(filepath.Dir(name), mode)
	if err != nil {
		return err
	}
	defer f.Discard()
	if _, err := io.Copy(f, content); err != nil {
		return err
	}
	return f.Commit(name)
}

// staysInside allows ".." only at the start of a target, where it climbs real
// folders. After a name, which may be a link, there is no telling where it goes.
func (o *outputs) staysInside(link wire.Entry) bool {
	named := false
	for part := range strings.SplitSeq(link.Target, "/") {
		if part == ".." && named {
			return false
		}
		named = named || part != ".." && part != "." && part != ""
	}
	target := path.Join(path.Dir(link.Path), link.Target)
	if path.IsAbs(link.Target) || filepath.Separator != '/' || target != "." && !wire.IsLocal(target) {
		return false
	}
	// The folder may hold links of the user's own, which can lead anywhere.
	root, err := os.OpenRoot(o.dir)
	if err != nil {
		return false
	}
	defer func() { _ = root.Close() }()
	_, err = root.Stat(target)
	return err == nil || errors.Is(err, fs.ErrNotExist)
}

func (o *outputs) skip(e wire.Entry, reason string) {
	if o.skipped++; o.skipped <= maxWarnings {
		o.warn(fmt.Sprintf("%.200q is left out: %.100s", "/out/"+e.Path, reason))
	}
}

func (o *outputs) finish() error {
	if o.skipped > maxWarnings {
		o.warn(fmt.Sprintf("%d more entries of /out are left out", o.skipped-maxWarnings))
	}
	if o.partial && o.files > 0 {
		o.warn(fmt.Sprintf("the workload did not finish, so its files in %q end in %q", o.dir, partialSuffix))
	} else if o.failed && o.files > 0 {
		o.warn(fmt.Sprintf("the workload failed, so its files in %q may be incomplete", o.dir))
	}
	return o.err
}
