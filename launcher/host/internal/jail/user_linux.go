package jail

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

const nobody = 65534

// NewUser returns a user and group for one cell, or 0 if this process cannot
// change to another, or could not end it afterwards.
func NewUser() int {
	const needed = 1<<unix.CAP_SETUID | 1<<unix.CAP_SETGID | 1<<unix.CAP_KILL | 1<<unix.CAP_CHOWN
	var held [2]unix.CapUserData
	if off() || os.Geteuid() != 0 || unix.Capget(capHeader(), &held[0]) != nil || held[0].Effective&needed != needed {
		return 0
	}
	// A container may have only the first 65536 ids, or only one.
	for _, id := range []int{SpareUser(), nobody} {
		if mapped("/proc/self/uid_map", id) && mapped("/proc/self/gid_map", id) {
			return id
		}
	}
	return 0
}

func capHeader() *unix.CapUserHeader {
	return &unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
}

func mapped(file string, id int) bool {
	data, err := os.ReadFile(file)
	for line := range strings.Lines(string(data)) {
		var first, outside, count int64
		if _, err := fmt.Sscan(line, &first, &outside, &count); err == nil && int64(id) >= first && int64(id) < first+count {
			return true
		}
	}
	return err != nil // a kernel without user namespaces has every id
}

func (c *Cell) dropPrivilege(cmd *exec.Cmd, landlock bool) error {
	if c.User == 0 {
		// This thread shares the VMM's user and its Landlock domain, so /proc would
		// otherwise show the VMM our memory and our pipes.
		if err := unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0); err != nil {
			return os.NewSyscallError("prctl", err)
		}
		// Under no_new_privs, not even root gets capabilities back by exec.
		return os.NewSyscallError("capset", unix.Capset(capHeader(), &new([2]unix.CapUserData)[0]))
	}
	user := &syscall.Credential{Uid: uint32(c.User), Gid: uint32(c.User)}
	cmd.SysProcAttr.Credential = user
	needed := slices.Clone(c.Devices)
	if c.Socket != "" {
		needed = append(needed, c.Socket)
	}
	for _, path := range needed {
		if info, err := os.Stat(path); err == nil && info.Mode()&0o066 == 0o060 {
			user.Groups = append(user.Groups, group(info))
		}
	}
	closed, capability := cmd.Path, uintptr(unix.CAP_DAC_READ_SEARCH)
	if i := slices.IndexFunc(needed, func(path string) bool { return !reachable(path, 0o6, user.Groups) }); i >= 0 {
		closed, capability = needed[i], unix.CAP_DAC_OVERRIDE
	} else if reachable(cmd.Path, 0o5, user.Groups) {
		return nil
	}
	// What is root's alone, as /dev/sev often is, takes a capability. Landlock then
	// keeps the VMM from using that on any other file.
	var held [2]unix.CapUserData
	if _ = unix.Capget(capHeader(), &held[0]); held[0].Permitted&(1<<capability) == 0 {
		capability = unix.CAP_DAC_OVERRIDE // Docker grants only this one
	}
	const keepThroughSetuid = 1 << 2 // SECBIT_NO_SETUID_FIXUP, or exec could not find the program
	if !landlock || unix.Prctl(unix.PR_SET_SECUREBITS, keepThroughSetuid, 0, 0, 0) != nil {
		return fmt.Errorf("it does not run as root, and only root can use %s: open that to a group or to all, or set CLOISTER_CONFINE=off", closed)
	}
	cmd.SysProcAttr.AmbientCaps = []uintptr{capability}
	return nil
}

func group(info fs.FileInfo) uint32 { return info.Sys().(*syscall.Stat_t).Gid }

// reachable reports whether modes give a stranger in groups that access to path.
// What does not exist is for the VMM to complain of.
func reachable(path string, access fs.FileMode, groups []uint32) bool {
	allows := func(path string, access fs.FileMode) bool {
		info, err := os.Stat(path)
		if err == nil && slices.Contains(groups, group(info)) {
			access <<= 3
		}
		return err != nil || info.Mode()&access == access
	}
	resolved, err := filepath.EvalSymlinks(path)
	if err != nil {
		return true
	}
	for _, dir := range []string{path, resolved} {
		for dir != filepath.Dir(dir) {
			if dir = filepath.Dir(dir); !allows(dir, 0o1) {
				return false
			}
		}
	}
	return allows(path, access)
}
