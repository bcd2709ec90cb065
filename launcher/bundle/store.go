package bundle

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"github.com/ProtonMail/go-crypto/openpgp"

	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/launcher/bundle/internal/debian"
	"github.com/cloister/cloister/launcher/internal/cache"
)

// The cache:
//
//	lock                  held while anything is written
//	packages/             Debian's files, verified
//	ovmf-HASH             the firmware of a platform that has been used
//	slim/                 the same again, for bundles with the slim kernel
//	chosen-PINS           the record of the packages that setup was told to use
//	substitute-PINS       that of those which stand in for the pinned ones
//	debian-HASH/          a Debian part, named after its record
//	    record.json, firmware.bin, vmlinuz, modules.cpio, image.disk
//	    agent-HASH/       initrd, bundle.lock
//	    stamp-HASH        names the agent folder for a file's stamp
//
// A folder appears by one rename, and a file is only ever replaced by another
// rename, so readers need no lock and a running VM keeps what it opened.
const (
	recordName   = "record.json"
	firmwareName = "firmware.bin"
	kernelName   = "vmlinuz"
	modulesName  = "modules.cpio"
	imageName    = "image.disk"
	initrdName   = "initrd"
	lockName     = "bundle.lock"
	packagesName = "packages"

	debianPrefix = "debian-"
	agentPrefix  = "agent-"
	stampPrefix  = "stamp-"
	ovmfPrefix   = "ovmf-"
)

type store struct {
	Options
	recipe   recipe
	pins     pins
	keys     openpgp.EntityList // in place of Debian's, under test
	compiler compiler
	// system is this machine's, as GOOS/GOARCH.
	system string
}

func newStore(o Options) (*store, error) {
	if o.Agent == "" {
		return nil, errors.New("a guest bundle needs an agent")
	}
	if o.Update && o.Pinned || o.Lock != "" && (o.Update || o.Pinned) {
		return nil, errors.New("--update, --pinned and --lock each name the packages: give only one")
	}
	return locateStore(o)
}

// locateStore is for those who make no initrd.
func locateStore(o Options) (s *store, err error) {
	if o.Dir == "" {
		return nil, errors.New("a guest bundle needs a cache folder")
	}
	if o.Dir, err = filepath.Abs(o.Dir); err != nil {
		return nil, err
	}
	o.Mirror = debian.ChooseMirror(o.Mirror)
	if o.Progress == nil {
		o.Progress = func(string, int64, int64) {}
	}
	if o.CheckAgent == nil {
		o.CheckAgent = func(string) error { return nil }
	}
	if o.Warn == nil {
		o.Warn = func(string) {}
	}
	s = &store{Options: o, recipe: trixie, pins: releasePins(), system: runtime.GOOS + "/" + runtime.GOARCH}
	return s, s.chooseKernel()
}

// canBuild is asked before any download. A build runs Debian's Python.
func (s *store) canBuild() error {
	if s.system != "linux/amd64" {
		return fmt.Errorf(`the guest bundle cannot be built on %s, only on linux/amd64: "cloister setup --release DIR --release-key KEY" installs that of a release`, s.system)
	}
	return nil
}

// A fileCheck is debian.Blob.Present, which is quick, or debian.Blob.Check.
type fileCheck func(debian.Blob, string) error

func (s *store) debianDir(l lock) string {
	return filepath.Join(s.Dir, debianPrefix+shortHash(l.debianPart().encode()))
}

func (s *store) agentDir(l lock, agent debian.Blob) string {
	return filepath.Join(s.debianDir(l), agentPrefix+shortHash([]byte(agent.SHA256)))
}

// follow returns the sibling that the file at path names.
func follow(path string) (string, error) {
	name, err := os.ReadFile(path)
	return filepath.Join(filepath.Dir(path), filepath.Base(strings.TrimSpace(string(name)))), err
}

// point makes the file at path name its sibling, target.
func point(path, target string) error {
	if old, err := follow(path); err == nil && old == target {
		return nil
	}
	return atomicfile.WriteFile(path, []byte(filepath.Base(target)+"\n"), 0o644)
}

func (s *store) checkDebian(l lock, check fileCheck) error {
	dir := s.debianDir(l)
	return cmp.Or(
		check(debian.Sum(l.debianPart().encode()), filepath.Join(dir, recordName)),
		check(l.Firmware, filepath.Join(dir, firmwareName)),
		check(l.Kernel, filepath.Join(dir, kernelName)),
		check(l.Modules, filepath.Join(dir, modulesName)),
		check(l.Image, filepath.Join(dir, imageName)))
}

// load returns the bundle in an agent's folder, and notes that it was used.
func (s *store) load(dir string) (*Bundle, error) {
	l, err := readLock(filepath.Join(dir, lockName))
	if err != nil {
		return nil, err
	}
	if s.agentDir(l, l.Agent) != dir {
		return nil, fmt.Errorf("%s has changed", filepath.Join(dir, lockName))
	}
	for _, used := range []string{filepath.Dir(dir), dir} {
		_ = os.Chtimes(used, time.Time{}, time.Now()) // a read-only cache is never pruned
	}
	if err := cmp.Or(s.checkDebian(l, debian.Blob.Present), l.Initrd.Present(filepath.Join(dir, initrdName))); err != nil {
		return nil, err
	}
	return newBundle(dir, l), nil
}

// publish moves a finished folder to dir. If dir exists, its damaged files are
// replaced one by one and the rest stay as they are.
func publish(temp, dir string) error {
	if err := os.Chmod(temp, 0o755); err != nil {
		return err
	}
	if _, err := os.Stat(dir); errors.Is(err, fs.ErrNotExist) {
		return os.Rename(temp, dir)
	}
	entries, err := os.ReadDir(temp)
	if err != nil {
		return err
	}
	for _, e := range entries {
		from, to := filepath.Join(temp, e.Name()), filepath.Join(dir, e.Name())
		good, err := debian.SumFile(from)
		if err == nil && good.Check(to) != nil {
			err = os.Rename(from, to)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// What is superseded goes after a week without use, or after an hour if several
// others have been used since. Until then another version of Cloister may want it.
const (
	keepRecent = 3
	shortGrace = time.Hour
	longGrace  = 7 * 24 * time.Hour
)

// needed returns the plans whose Debian parts are not superseded.
func (s *store) needed() []lock {
	plans := []lock{s.pinned()}
	for _, source := range []Source{Chosen, Substitute} {
		if l, err := readLock(s.notePath(source)); err == nil {
			plans = append(plans, l)
		}
	}
	return plans
}

func (s *store) neededDirs() (dirs []string) {
	for _, plan := range s.needed() {
		if l, ok := s.built(plan); ok {
			dirs = append(dirs, s.debianDir(l))
		}
	}
	return dirs
}

// expire removes superseded bundles and initrds. Whatever it fails to remove, the next call finds.
func (s *store) expire(b *Bundle) {
	agent := filepath.Dir(b.Initrd)
	s.expireFolders(s.Dir, debianPrefix, append(s.neededDirs(), filepath.Dir(agent))...)
	for _, base := range named(s.Dir, debianPrefix) {
		s.expireFolders(base.path, agentPrefix, agent)
		for _, stamp := range named(base.path, stampPrefix) {
			target, _ := follow(stamp.path)
			if _, err := os.Stat(target); errors.Is(err, fs.ErrNotExist) || stamp.idle > longGrace {
				_ = os.Remove(stamp.path)
			}
		}
		_ = os.Chtimes(base.path, time.Time{}, time.Now().Add(-base.idle)) // a removal is no use of it
	}
}

func (s *store) expireFolders(dir, prefix string, keep ...string) {
	for rank, f := range named(dir, prefix) {
		if slices.Contains(keep, f.path) || f.idle < shortGrace || rank < keepRecent && f.idle < longGrace {
			continue
		}
		if release, err := cache.Seize(heldIn(f.path)...); err == nil {
			_ = s.discard(f.path)
			release()
		}
	}
}

// heldIn lists the files that a run holds while it uses a folder of the cache.
func heldIn(dir string) []string {
	files := []string{filepath.Join(dir, initrdName), filepath.Join(dir, imageName)}
	for _, agent := range named(dir, agentPrefix) {
		files = append(files, filepath.Join(agent.path, initrdName))
	}
	return files
}

// discard moves a folder away before it deletes it, so that nobody opens half a bundle.
func (s *store) discard(dir string) error {
	trash, err := atomicfile.MkdirTemp(s.Dir)
	if err != nil {
		return os.RemoveAll(dir) // the disk may be too full for a new folder
	}
	return errors.Join(os.Rename(dir, filepath.Join(trash, "old")), os.RemoveAll(trash))
}

type cached struct {
	path string
	idle time.Duration
}

// named lists the entries of dir that are called prefix plus a short hash, most
// recently used first.
func named(dir, prefix string) []cached {
	var found []cached
	entries, _ := os.ReadDir(dir)
	for _, e := range entries {
		hash, ok := strings.CutPrefix(e.Name(), prefix)
		if info, err := e.Info(); ok && err == nil && len(hash) == len(shortHash(nil)) {
			found = append(found, cached{filepath.Join(dir, e.Name()), time.Since(info.ModTime())})
		}
	}
	slices.SortFunc(found, func(a, b cached) int { return cmp.Compare(a.idle, b.idle) })
	return found
}
