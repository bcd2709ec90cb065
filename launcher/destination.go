package launcher

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/internal/cache"
)

// draftPrefix starts the name of what is in a folder of results only while they arrive.
const draftPrefix = ".cloister-tmp-"

func (job Job) wantsOutput() bool { return job.OutDir != "" || !job.Discard }

// protected returns the absolute paths that job's results must never replace.
func (job Job) protected() []string {
	names := slices.Clone(job.Protected)
	for _, in := range job.Inputs {
		names = append(names, in.Path)
	}
	// An image's path may be followed by a colon and a tag.
	for end := len(job.Image); end > 0; end = strings.LastIndexByte(job.Image[:end], ':') {
		if _, err := os.Lstat(job.Image[:end]); err == nil {
			names = append(names, job.Image[:end])
		}
	}
	paths := absolute(names...)
	slices.Sort(paths)
	return slices.Compact(paths)
}

// checkDestination finds out before a run that its results could not be kept, or would
// replace what they must not. It creates nothing, so that a refused run leaves nothing.
// What an interrupted collection has left under the name draft does not count.
func (c *Client) checkDestination(job Job, draft string) error {
	dir := withoutClimbs(job.OutDir)
	if err := checkWritable(dir); err != nil || dir == "" || !isTaken(dir, draft) {
		return err
	} else if !job.Overwrite {
		return fmt.Errorf("--out %q is not empty: name a new folder, or give --overwrite to replace all that it holds after a success", dir)
	}
	c, err := c.withDefaults()
	if err != nil {
		return err
	}
	home, _ := os.UserHomeDir()
	for _, kept := range [][2]string{
		{".", "the working directory"}, {home, "your home folder"}, {c.Dirs.State, "Cloister's keys"}, {c.Dirs.Cache, "Cloister's cache"},
		{filepath.Join(dir, ".git"), "a git repository"},
	} {
		if _, err := os.Lstat(kept[0]); err == nil && holds(dir, kept[0]) {
			return fmt.Errorf("--overwrite would remove all that %q holds, and that includes %s: give --out a folder of its own", dir, kept[1])
		}
	}
	for _, stream := range []any{job.Stdin, job.Stdout, job.Stderr} {
		if name := findStream(dir, stream); name != "" {
			return fmt.Errorf("--overwrite would remove %q, which is the job's stdin, stdout or stderr: put it beside --out", name)
		}
	}
	return CheckReplaceable(dir, job.protected())
}

// findStream returns the name that stream has below dir, if it is a file there.
func findStream(dir string, stream any) (found string) {
	file, ok := stream.(interface{ Stat() (fs.FileInfo, error) })
	if !ok {
		return ""
	}
	want, err := file.Stat()
	if err != nil || !want.Mode().IsRegular() {
		return ""
	}
	// The slash is for a dir that is a link.
	_ = filepath.Walk(dir+"/", func(name string, info fs.FileInfo, _ error) error {
		if os.SameFile(info, want) {
			found = name
			return fs.SkipAll
		}
		return nil
	})
	return found
}

// CheckReplaceable fails if to replace the file or folder name would change one of those
// that are protected.
func CheckReplaceable(name string, protected []string) error {
	for _, other := range protected {
		if holds(name, other) || holds(other, name) {
			return fmt.Errorf("to replace %q would change %q, which the job reads: choose another name", name, other)
		}
	}
	return nil
}

// isTaken reports whether there is anything at name but a folder that is empty, or has
// only the entries in except.
func isTaken(name string, except ...string) bool {
	if _, err := os.Lstat(name); err != nil {
		return false
	}
	entries, err := readFolder(name, except)
	return err != nil || len(entries) > 0
}

// readFolder passes over except, and the empty folder that a new file system comes with.
func readFolder(dir string, except []string) ([]fs.DirEntry, error) {
	entries, err := os.ReadDir(dir)
	return slices.DeleteFunc(entries, func(e fs.DirEntry) bool {
		if e.Name() != "lost+found" || !e.IsDir() {
			return slices.Contains(except, e.Name())
		}
		found, _ := os.ReadDir(filepath.Join(dir, e.Name()))
		return len(found) == 0
	}), err
}

func checkWritable(dir string) error {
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
		var probe *atomicfile.File
		if probe, err = atomicfile.Create(existing, 0o600); err == nil {
			probe.Discard()
			return nil
		}
	}
	return fmt.Errorf("cannot write results to %q: %w", dir, withoutPath(err))
}

// A destination chooses the folder that a run's output is written to, and then puts
// that in its place. The caller must call close.
type destination struct {
	client    *Client
	outDir    string
	overwrite bool
	// protected are the job's inputs and the other files that it reads.
	protected []string
	// draft names this guest's temporary folder in outDir. repeatable says that the guest
	// can be asked again, so an interrupted attempt must leave nothing else there.
	draft      string
	repeatable bool

	dir string
	// staged says that dir is that temporary folder.
	staged bool
	// diverted is why dir is not outDir.
	diverted error
}

func (vg *verifiedGuest) destination() *destination {
	return &destination{
		client: vg.Client, outDir: withoutClimbs(vg.job.OutDir), overwrite: vg.job.Overwrite, protected: vg.job.protected(),
		draft: draftOf(vg.keys), repeatable: vg.mode == wire.Resume && vg.command == nil,
	}
}

func draftOf(guest wire.Keys) string { return fmt.Sprintf("%s%.4x", draftPrefix, guest.Signing[:]) }

// takeTurn waits for any other run that is delivering to outDir. Both would find it empty,
// or one would remove what the other is writing. Call done after close.
func (d *destination) takeTurn(ctx context.Context) (done func()) {
	done = func() {}
	// Where there can be no lock, to deliver without one is better than not to.
	locks := filepath.Join(d.client.Dirs.Cache, "locks")
	if d.outDir == "" || os.MkdirAll(d.outDir, 0o700) != nil || os.MkdirAll(locks, 0o700) != nil {
		return done
	}
	resolved, _ := filepath.EvalSymlinks(filepath.Join(absolute(d.outDir)...))
	// A lock's file is never removed, so folders share 256 of them.
	name := filepath.Join(locks, fmt.Sprintf("out-%02x", sha256.Sum256([]byte(resolved))[0]))
	if unlock, err := cache.Lock(ctx, name, func() { d.client.Progress("waiting for another run's results", 0, 0) }); err == nil {
		return unlock
	}
	return done
}

// open returns an empty folder. It looks at outDir again, which may have changed during the run.
func (d *destination) open() (_ string, err error) {
	if d.outDir != "" {
		if d.dir, d.staged = d.outDir, d.repeatable || isTaken(d.outDir); d.staged {
			d.dir = filepath.Join(d.outDir, d.draft)
			err = removeAll(d.dir)
		}
		if err = errors.Join(err, os.MkdirAll(d.dir, 0o700)); err == nil {
			return d.dir, nil
		}
		d.staged, d.diverted = false, fmt.Errorf("cannot write results to %q: %w", d.outDir, withoutPath(err))
	}
	pattern := "cloister-out-" + stamp() + "-"
	// Inside an input it would change that digest, and be sent to the next job.
	if d.client.Unclaimed != "" && !slices.ContainsFunc(d.protected, func(input string) bool { return holds(input, d.client.Unclaimed) }) {
		if d.dir, err = os.MkdirTemp(d.client.Unclaimed, pattern); err == nil {
			return d.dir, nil
		}
	}
	parent := d.client.Dirs.unclaimed()
	if d.dir, err = "", os.MkdirAll(parent, 0o700); err == nil {
		d.dir, err = os.MkdirTemp(parent, pattern)
	}
	return d.dir, err
}

func stamp() string { return time.Now().Format("20060102-150405") }

// close notes in r where the output is. arrived says that the guest has signed for what it sent,
// and all of that is saved, and whole that nothing was left out of it.
func (d *destination) close(arrived, whole bool, r *Result) error {
	if d.staged && !arrived && d.repeatable {
		if os.Remove(d.dir) != nil {
			r.SavedIn = d.dir
			d.client.Warn(fmt.Sprintf("what has arrived is in %q, until you try again", d.dir))
		}
		return nil
	} else if d.staged && !isTaken(d.outDir, d.draft) {
		if err := errors.Join(moveEntries(d.dir, d.outDir), os.Remove(d.dir)); err != nil {
			return err
		}
		d.dir = d.outDir
	}
	switch {
	case d.dir == "":
		return d.diverted
	case d.dir == d.outDir:
		if r.SavedIn = d.dir; r.Outcome == Exited && r.ExitStatus != 0 && isTaken(d.dir) {
			d.client.Warn(fmt.Sprintf("the workload failed, so its files in %q may be incomplete", d.dir))
		}
		return nil
	case d.staged && d.overwrite && arrived && whole && r.succeeded():
		return d.replace(r)
	}
	var occupied error
	if d.staged && !d.overwrite {
		occupied = fmt.Errorf("--out %q is no longer empty", d.outDir)
	}
	if os.Remove(d.dir) == nil { // which it is only if it is empty
		return errors.Join(d.diverted, occupied)
	}
	if r.SavedIn = d.dir; d.staged {
		r.SavedIn = d.moveBeside(d.dir, "failed")
		d.client.Warn(fmt.Sprintf("%q is left as it was, and this run's output is in %q", d.outDir, r.SavedIn))
	} else if d.diverted == nil {
		d.client.Warn(fmt.Sprintf("the output is saved in %q: --out DIR chooses the folder, and --discard drops it", d.dir))
	} else {
		d.client.Warn(fmt.Sprintf("the output is saved in %q", d.dir))
	}
	return errors.Join(d.diverted, occupied)
}

// replace moves entries and not outDir itself, which may be a link or a mount point.
func (d *destination) replace(r *Result) error {
	r.SavedIn = d.dir
	earlier, err := os.MkdirTemp(d.outDir, draftPrefix)
	if err != nil {
		return fmt.Errorf("replace %q: %w; the output is in %q", d.outDir, err, d.dir)
	}
	if err := moveEntries(d.outDir, earlier, filepath.Base(d.dir), filepath.Base(earlier)); err != nil {
		err = errors.Join(err, moveEntries(earlier, d.outDir), os.Remove(earlier))
		r.SavedIn = d.moveBeside(d.dir, "new")
		return fmt.Errorf("replace %q: %w; the output is in %q", d.outDir, err, r.SavedIn)
	}
	if err := moveEntries(d.dir, d.outDir); err != nil {
		return fmt.Errorf("replace %q: %w; some output is in %q, and the earlier files are in %q", d.outDir, err, d.dir, earlier)
	}
	if r.SavedIn = d.outDir; r.Outcome == Withheld {
		d.client.Warn(fmt.Sprintf("only the recipients can tell whether the job succeeded, so the earlier output is kept in %q", d.moveBeside(earlier, "earlier")))
		return removeAll(d.dir)
	}
	return errors.Join(removeAll(d.dir), removeAll(earlier))
}

// moveBeside gives a folder in outDir a name beside outDir, and returns where it then is.
func (d *destination) moveBeside(dir, word string) string {
	outDir, _ := filepath.Abs(d.outDir)
	if filepath.Base(outDir) == filepath.Base(d.outDir) {
		outDir = filepath.Clean(d.outDir)
	}
	name := fmt.Sprintf("%s.%s-%s-%s", outDir, word, stamp(), filepath.Base(dir)[len(draftPrefix):])
	if os.Rename(dir, name) != nil {
		return dir
	}
	return name
}

func moveEntries(from, to string, except ...string) error {
	entries, err := readFolder(from, except)
	for _, e := range entries {
		if err != nil {
			break
		}
		source, target := filepath.Join(from, e.Name()), filepath.Join(to, e.Name())
		// A folder can get another parent only while it is writable.
		if info, statErr := e.Info(); statErr == nil && info.IsDir() && info.Mode()&0o200 == 0 && os.Chmod(source, info.Mode()|0o200) == nil {
			defer func() { _ = os.Chmod(target, info.Mode()) }()
		}
		err = os.Rename(source, target)
	}
	return err
}

// removeAll also removes what read-only folders hold.
func removeAll(dir string) error {
	_ = filepath.WalkDir(dir, func(name string, e fs.DirEntry, _ error) error {
		if e != nil && e.IsDir() {
			_ = os.Chmod(name, 0o700) // or else RemoveAll says why it cannot go on
		}
		return nil
	})
	return os.RemoveAll(dir)
}
