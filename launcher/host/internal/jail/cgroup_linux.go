package jail

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	cgroupRoot   = "/sys/fs/cgroup"
	cgroupPrefix = "cloister-vm-"
	// maxThreads allows for the most vCPUs, and QEMU's pools for disks.
	maxThreads = 512
)

// delegatedCgroup returns a folder of cgroup v2 whose children can have limits. It
// never picks one that is another manager's: a VM there would escape the limits that
// were put on this process.
func delegatedCgroup() string {
	if dir := os.Getenv("CLOISTER_CGROUP"); dir != "" {
		return dir
	}
	own := ownCgroup()
	if own == "" {
		return ""
	}
	// Only the root of the tree has both processes and controllers for its children.
	if controls(own) && unix.Access(own, unix.W_OK) == nil {
		return own
	}
	// This is what systemd makes of Delegate=yes with DelegateSubgroup=.
	parent := filepath.Dir(own)
	var mark [1]byte
	if _, err := unix.Getxattr(parent, "user.delegate", mark[:]); err == nil && mark[0] == '1' &&
		unix.Access(parent, unix.W_OK) == nil && lists(parent, "cgroup.controllers") && !strings.HasPrefix(filepath.Base(parent), "user@") {
		return parent
	}
	return ""
}

func ownCgroup() string {
	data, _ := os.ReadFile("/proc/self/cgroup")
	if _, own, ok := strings.Cut("\n"+string(data), "\n0::"); ok {
		return filepath.Join(cgroupRoot, strings.TrimSpace(own))
	}
	return ""
}

func controls(dir string) bool { return lists(dir, "cgroup.subtree_control") }

func lists(dir, file string) bool {
	data, _ := os.ReadFile(filepath.Join(dir, file))
	names := strings.Fields(string(data))
	return slices.Contains(names, "memory") && slices.Contains(names, "pids")
}

func set(dir, file, value string) error {
	f, err := os.OpenFile(filepath.Join(dir, file), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteString(value)
	return errors.Join(err, f.Close())
}

// newCgroup makes one for a process to be born in, and opens its folder.
func newCgroup(parent string, memory int64) (*os.File, error) {
	if err := restoreLimits(parent); err != nil {
		return nil, err
	}
	sweep(parent)
	dir := filepath.Join(parent, cgroupName(memory))
	if err := os.Mkdir(dir, 0o755); err != nil {
		return nil, err
	}
	f, err := os.Open(dir)
	if err := errors.Join(err, limit(dir, memory)); err != nil {
		_, _ = f.Close(), unix.Rmdir(dir)
		return nil, err
	}
	return f, nil
}

func cgroupName(memory int64) string {
	return fmt.Sprintf("%s%d-%s-%d", cgroupPrefix, time.Now().Unix(), rand.Text(), memory)
}

func limit(dir string, memory int64) error {
	// A paused guest would be the first to go to disk. A kernel without swap has no such file.
	_ = set(dir, "memory.swap.max", "0")
	return errors.Join(set(dir, "memory.max", strconv.FormatInt(memory, 10)), set(dir, "pids.max", strconv.Itoa(maxThreads)))
}

// OutOfMemory reports whether the kernel has killed c's process for lack of memory, at
// c's own limit or at any other. It may be called from a thread that is confined.
func (c Cgroup) OutOfMemory() bool {
	var events []byte
	if c != "" {
		var elsewhere sync.WaitGroup
		elsewhere.Go(func() { events, _ = os.ReadFile(filepath.Join(string(c), "memory.events")) })
		elsewhere.Wait()
	}
	_, count, found := strings.Cut(string(events), "\noom_kill ")
	return found && !strings.HasPrefix(count, "0")
}

// Remove may be called from a thread that is confined.
func (c Cgroup) Remove() {
	if c != "" {
		var elsewhere sync.WaitGroup
		elsewhere.Go(func() { _ = unix.Rmdir(string(c)) }) // or else sweep will
		elsewhere.Wait()
	}
}

// RemoveLater leaves a shell to remove c once its process is gone, which it tries for an hour.
func (c Cgroup) RemoveLater() {
	if c == "" {
		return
	}
	const script = `n=0; while [ -d "$1" ] && ! rmdir -- "$1" && [ $((n += 1)) -lt 3600 ]; do sleep 1; done`
	janitor := exec.Command("/bin/sh", "-c", script, "cloister-janitor", string(c))
	janitor.Env, janitor.SysProcAttr = []string{"PATH=" + os.Getenv("PATH") + ":/usr/bin:/bin"}, &syscall.SysProcAttr{Setsid: true}
	if closeInherited(janitor); janitor.Start() == nil { // or else sweep will
		go func() { _ = janitor.Wait() }()
	}
}

// sweep removes the cgroups of killed owners. The kernel keeps any that has a
// process, and a young one may be about to get its own.
func sweep(parent string) {
	entries, _ := os.ReadDir(parent)
	for _, entry := range entries {
		rest, ours := strings.CutPrefix(entry.Name(), cgroupPrefix)
		made, _, _ := strings.Cut(rest, "-")
		if seconds, err := strconv.ParseInt(made, 10, 64); ours && err == nil && time.Since(time.Unix(seconds, 0)) > time.Minute {
			_ = unix.Rmdir(filepath.Join(parent, entry.Name()))
		}
	}
}
