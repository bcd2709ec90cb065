package jail

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// SuspendLimits lets systemd start a unit again whose VMMs have stayed. From version 258
// it starts the main process in the unit's own cgroup, which the kernel refuses while
// that gives controllers to its children. The unit's own limits still hold.
func SuspendLimits() error {
	if own := ownCgroup(); delegatedCgroup() == filepath.Dir(own) {
		return suspendLimits(own)
	}
	return nil
}

// suspendLimits leaves alone a parent that has cgroups of another program's.
func suspendLimits(own string) error {
	parent := filepath.Dir(own)
	entries, err := os.ReadDir(parent)
	if err != nil || !controls(parent) {
		return err
	}
	for _, entry := range entries {
		if name := entry.Name(); entry.IsDir() && name != filepath.Base(own) && name != ".control" && !strings.HasPrefix(name, cgroupPrefix) {
			return nil
		}
	}
	return set(parent, "cgroup.subtree_control", "-memory -pids")
}

// RestoreLimits undoes SuspendLimits, and what systemd may do to the same effect.
func RestoreLimits() error {
	if parent := delegatedCgroup(); parent != "" && !off() {
		return restoreLimits(parent)
	}
	return nil
}

// restoreLimits gives parent's children their controllers. A cgroup loses its limits
// with those, so each has its memory in its name.
func restoreLimits(parent string) error {
	if controls(parent) {
		return nil
	} else if err := set(parent, "cgroup.subtree_control", "+memory +pids"); err != nil {
		return err
	}
	entries, err := os.ReadDir(parent)
	for _, entry := range entries {
		name := entry.Name()
		if memory, bad := strconv.ParseInt(name[strings.LastIndex(name, "-")+1:], 10, 64); bad == nil && strings.HasPrefix(name, cgroupPrefix) {
			if failed := limit(filepath.Join(parent, name), memory); !errors.Is(failed, os.ErrNotExist) { // its VM may just have ended
				err = errors.Join(err, failed)
			}
		}
	}
	return err
}
