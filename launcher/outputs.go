package launcher

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/guest/wire"
)

// maxLeftOut bounds the entries that are named as left out.
const maxLeftOut = 10

// outputs writes a hostile tree into a folder. The caller must call open, and finish.
//
// No link is followed, old or new: wire.ReceiveTree gives an entry only after its
// folder, a folder is accepted only as a real one, and links are made last.
type outputs struct {
	// name is that of the tree's root within the folder, or ".". from is its path in the guest.
	name, from string
	// partial says that the workload was killed, perhaps in mid-write.
	partial bool
	// merge lets files replace those that are there, and folders be added to.
	merge bool
	warn  func(string)

	root *os.Root
	// exposed holds the folders that other users can enter. What goes into one is made private.
	exposed        map[string]bool
	tree           wire.Links
	links, folders []wire.Entry

	files, skipped int
	leftOut        []string
	lost           string // the latest entry that could not be written
	err            error  // why the first such could not
}

// open starts to write into dir, whose entries will end up in the folder final.
func (o *outputs) open(dir, final string) (err error) {
	info, err := os.Stat(final)
	o.exposed = map[string]bool{".": err != nil || isExposed(info)}
	o.root, err = os.OpenRoot(dir)
	return err
}

func isExposed(folder fs.FileInfo) bool { return folder.Mode().Perm()&0o011 != 0 }

func (o *outputs) write(e wire.Entry, content io.Reader) error {
	if e.Path == "." && o.name == "." {
		if e.Kind != manifest.Folder {
			return fmt.Errorf("%s is not a folder", o.from)
		}
		return nil
	}
	if o.lost == "." || o.lost != "" && strings.HasPrefix(e.Path, o.lost+"/") {
		return nil
	}
	// One file in the way is no reason to lose the rest.
	o.note(e, o.create(e, content))
	return nil
}

func (o *outputs) note(e wire.Entry, err error) {
	if err != nil {
		o.lost, o.err = e.Path, cmp.Or(o.err, fmt.Errorf("could not save %.300q: %w", path.Join(o.from, e.Path), withoutPath(err)))
	}
}

// withoutPath returns the cause of a failed operation on a file, for a message that names the file itself.
func withoutPath(err error) error {
	if cause, ok := errors.AsType[*fs.PathError](err); ok {
		return cause.Err
	}
	return err
}

func (o *outputs) create(e wire.Entry, content io.Reader) error {
	if e.Kind == wire.Skipped {
		o.skip(e, e.Target)
		return nil
	}
	// Windows has more ways to leave a folder than Linux.
	if !filepath.IsLocal(filepath.FromSlash(e.Path)) || filepath.Separator != '/' && strings.ContainsRune(e.Path, filepath.Separator) {
		return errors.New("its name is not allowed on this system")
	}
	if o.partial && e.Kind != manifest.Folder {
		e.Path = wire.PartialName(e.Path)
	}
	if o.exposed[path.Dir(o.at(e))] {
		e.Mode &= 0o700
	}
	switch e.Kind {
	case manifest.Folder:
		// No link is added, so none may be climbed out of: a later copy could change where it leads.
		o.tree.Add(e)
		return o.makeFolder(e)
	case manifest.Link:
		o.links = append(o.links, e)
		return nil
	}
	o.files++
	return o.writeWhole(e, content)
}

// at returns e's path within o.root.
func (o *outputs) at(e wire.Entry) string { return path.Join(o.name, e.Path) }

// makeRoom fails if e would replace what it may not. On a file system that ignores
// case, that can be an earlier entry.
func (o *outputs) makeRoom(e wire.Entry) error {
	if info, err := o.root.Lstat(o.at(e)); err == nil && (!o.merge || info.Mode().Type()&^fs.ModeSymlink != 0) {
		return errInTheWay
	}
	return nil
}

var errInTheWay = errors.New("something of that name is in the way")

func (o *outputs) makeFolder(e wire.Entry) error {
	name := o.at(e)
	err := o.root.Mkdir(name, 0o700)
	if err == nil {
		o.folders = append(o.folders, e)
	} else if info, statErr := o.root.Lstat(name); statErr == nil {
		// A root that exists has been found to be empty.
		if !info.IsDir() || !o.merge && e.Path != "." {
			return errInTheWay
		}
		o.exposed[name], err = o.exposed[path.Dir(name)] && isExposed(info), nil
	}
	return err
}

// writeWhole gives a file its name only when all of it has arrived. It is written at the
// top of the folder, since its own path may be too long for the system to take at once.
func (o *outputs) writeWhole(e wire.Entry, content io.Reader) error {
	f, err := atomicfile.Create(o.root.Name(), 0o600)
	if err != nil {
		return err
	}
	defer f.Discard()
	if _, err := io.Copy(f, content); err != nil {
		return err
	}
	draft := draftPrefix + rand.Text()
	if err := f.Replace(filepath.Join(o.root.Name(), draft)); err != nil {
		return err
	}
	o.setAttributes(draft, e.Mode|0o400, e.ModTime)
	if err = o.makeRoom(e); err == nil {
		err = o.root.Rename(draft, o.at(e))
	}
	if err != nil {
		_ = o.root.Remove(draft)
	}
	return err
}

// setAttributes ignores errors, which mean that the file system has no such attributes.
// The caller must leave the user the right to read.
func (o *outputs) setAttributes(name string, mode fs.FileMode, modified time.Time) {
	_, _ = o.root.Chtimes(name, time.Time{}, modified), o.root.Chmod(name, mode)
}

func (o *outputs) makeLinks() {
	const outside = "it is a link that could lead outside"
	var made []wire.Entry
	for _, e := range o.links {
		if filepath.Separator != '/' || o.tree.Leaves(e) {
			o.skip(e, outside)
			continue
		}
		err := o.makeRoom(e)
		if err == nil {
			_ = o.root.Remove(o.at(e)) // if that fails, so does Symlink
			err = o.root.Symlink(e.Target, o.at(e))
		}
		if o.note(e, err); err == nil {
			made = append(made, e)
		}
	}
	// The folder may hold links of the user's own, which can lead anywhere.
	for _, e := range made {
		_, err := o.root.Stat(o.at(e))
		if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ENOTDIR) && !errors.Is(err, syscall.ELOOP) {
			o.note(e, o.root.Remove(o.at(e)))
			o.skip(e, outside)
		}
	}
}

func (o *outputs) skip(e wire.Entry, reason string) {
	if o.skipped++; o.skipped <= maxLeftOut {
		o.leftOut = append(o.leftOut, fmt.Sprintf("%.200q is left out: %.100s", path.Join(o.from, e.Path), reason))
	}
}

// finish returns why an entry could not be saved. Those that must not be are in leftOut.
func (o *outputs) finish() error {
	if o.root == nil {
		return nil
	}
	o.makeLinks()
	for _, e := range slices.Backward(o.folders) {
		o.setAttributes(o.at(e), e.Mode|0o500, e.ModTime)
	}
	if o.skipped > maxLeftOut {
		o.leftOut = append(o.leftOut, fmt.Sprintf("%d more entries are left out", o.skipped-maxLeftOut))
	}
	for _, message := range o.leftOut {
		o.warn(message)
	}
	if o.partial && o.files > 0 {
		o.warn(`the workload did not finish, so the names of its files end in ".partial"`)
	}
	return errors.Join(o.err, o.root.Close())
}
