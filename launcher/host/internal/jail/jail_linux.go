package jail

import (
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// Examine changes nothing.
func Examine() Layers {
	return Layers{Off: off(), Root: os.Geteuid() == 0 && NewUser() == 0, Landlock: landlockABI(), Cgroup: delegatedCgroup()}
}

// Start starts cmd in the cell. Go runs no code between fork and exec, so the limits
// are put on the calling thread, from which cmd inherits them. That thread must be
// locked for good, and not the main one. Remove the cgroup once cmd has ended.
func (c *Cell) Start(cmd *exec.Cmd) (cgroup Cgroup, err error) {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = new(syscall.SysProcAttr)
	}
	if parent := delegatedCgroup(); parent != "" && c.Memory > 0 && !off() {
		folder, err := newCgroup(parent, c.Memory)
		if err != nil {
			return "", fmt.Errorf("give it a cgroup: %w", err)
		}
		defer func() { _ = folder.Close() }()
		cgroup, cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = Cgroup(folder.Name()), true, int(folder.Fd())
	}
	if !off() {
		closeInherited(cmd)
	}
	if err = c.enter(cmd); err == nil {
		err = cmd.Start()
	}
	if err != nil {
		cgroup.Remove()
		return "", err
	}
	return cgroup, nil
}

// closeInherited keeps from cmd the files that our own parent left open to us.
func closeInherited(cmd *exec.Cmd) {
	entries, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		if flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); err == nil && flags&unix.FD_CLOEXEC == 0 {
			// A nil file is closed in the child.
			cmd.ExtraFiles = append(cmd.ExtraFiles, make([]*os.File, max(0, fd-2-len(cmd.ExtraFiles)))...)
		}
	}
}

func (c *Cell) enter(cmd *exec.Cmd) error {
	if c.Jailer {
		return nil
	}
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		return os.NewSyscallError("prctl", err)
	}
	if off() {
		return installFilter(c.filter(false))
	}
	abi := landlockABI()
	if err := c.dropPrivilege(cmd, abi > 0); err != nil {
		return err
	}
	if abi > 0 {
		if err := c.restrictFiles(cmd.Path, abi); err != nil {
			return fmt.Errorf("apply Landlock: %w", err)
		}
	}
	return installFilter(c.filter(true))
}
