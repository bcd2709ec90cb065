//go:build linux && amd64

package guest

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/guest/internal/confine"
	"github.com/cloister/cloister/guest/internal/sys"
)

// ownFolders are always writable, and hide whatever the image has there.
var ownFolders = []string{"/sandbox", "/out", "/tmp"}

func isBelow(name, dir string) bool {
	return strings.HasPrefix(name+"/", strings.TrimSuffix(dir, "/")+"/")
}

// locate returns the path, free of links, of what the workload would call dir.
func locate(dir string) (string, error) {
	fd, err := sys.OpenFolder(rootDir, dir)
	if err != nil {
		return "", err
	}
	defer func() { _ = unix.Close(fd) }()
	at, err := os.Readlink("/proc/self/fd/" + strconv.Itoa(fd))
	return path.Join("/", strings.TrimPrefix(at, rootDir)), err
}

// handOver gives the workload a folder of the image and all that is in it. A
// writable mount would be of no use while the files were root's.
func handOver(dir string, spec confine.Spec) error {
	at, err := locate(dir)
	if errors.Is(err, fs.ErrNotExist) {
		at, err = makeFolder(dir)
	}
	if err != nil {
		return fmt.Errorf("--writable: %w", err)
	}
	return filepath.WalkDir(rootDir+at, func(name string, _ fs.DirEntry, err error) error {
		if err == nil {
			err = os.Lchown(name, spec.UID, spec.GID)
		}
		if errors.Is(err, unix.ENOSPC) {
			return fmt.Errorf("--writable %s has more files than the disk has room for: raise --disk", dir)
		}
		return err
	})
}

// makeFolder makes dir and its missing parents.
func makeFolder(dir string) (string, error) {
	parent, err := locate(path.Dir(dir))
	if errors.Is(err, fs.ErrNotExist) {
		parent, err = makeFolder(path.Dir(dir))
	}
	if err != nil {
		return "", err
	}
	at := path.Join(parent, path.Base(dir))
	return at, os.Mkdir(rootDir+at, 0o755)
}

// lockRoot makes read-only all that the manifest does not call writable. Until
// then the agent may add files of its own below rootDir.
func (s *session) lockRoot(spec *confine.Spec) error {
	writable := slices.Clone(ownFolders)
	for _, dir := range slices.Concat(spec.Writable, s.manifest.Writable) {
		// Where an odd image stands in the way of a home, the workload goes without.
		at, err := locate(dir)
		covered := slices.ContainsFunc(writable, func(w string) bool { return isBelow(at, w) })
		if err != nil || covered || at == "/" && !slices.Contains(s.manifest.Writable, dir) {
			continue
		}
		if writable = append(writable, at); at != "/" {
			if err := bindInPlace(rootDir + at); err != nil {
				return err
			}
		}
	}
	spec.Writable = writable
	inputs, err := s.inputPaths()
	if err != nil {
		return err
	}
	if err := lockInputs(rootDir, inputs); err != nil || slices.Contains(writable, "/") {
		return err
	}
	return makeReadOnly(rootDir)
}

// inputPaths says of each input, by the workload's path, whether it is read-only.
func (s *session) inputPaths() (map[string]bool, error) {
	paths := map[string]bool{}
	for _, input := range s.manifest.Inputs {
		name, err := s.open(input.Name, "an input's name")
		if err != nil {
			return nil, err
		}
		paths[path.Join("/sandbox", name)] = input.ReadOnly
	}
	return paths, nil
}

// lockInputs mounts each read-only path of the workload on itself, below root. A mount point
// cannot be renamed or removed, so the folders that lead to it become mount points too.
func lockInputs(root string, readOnly map[string]bool) error {
	pinned := map[string]bool{root + "/sandbox": true}
	for _, name := range slices.Sorted(maps.Keys(readOnly)) {
		if !readOnly[name] {
			continue
		}
		at := root
		for part := range strings.SplitSeq(name[1:], "/") {
			if at += "/" + part; pinned[at] {
				continue
			}
			pinned[at] = true
			if info, err := os.Lstat(at); err != nil || info.Mode()&fs.ModeSymlink != 0 {
				return refuse(fmt.Sprintf("read-only input %q is not a file or a folder", name))
			}
			if err := bindInPlace(at); err != nil {
				return err
			}
		}
		if err := makeReadOnly(at); err != nil {
			return err
		}
	}
	return nil
}

func bindInPlace(name string) error {
	return os.NewSyscallError("bind "+name, unix.Mount(name, name, "", unix.MS_BIND|unix.MS_REC, ""))
}

// makeReadOnly affects one mount, and none of those below it.
func makeReadOnly(mount string) error {
	return os.NewSyscallError("remount "+mount, unix.Mount("", mount, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY|noPrivilege, ""))
}
