package slim

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"
)

// isolated gives a process namespaces of its own. It has no network, and since
// it is their PID 1, all its descendants end with it.
func isolated() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{
		Cloneflags:   syscall.CLONE_NEWUSER | syscall.CLONE_NEWPID | syscall.CLONE_NEWNET,
		Unshareflags: syscall.CLONE_NEWNS,
		UidMappings:  []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
		GidMappings:  []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
		Pdeathsig:    syscall.SIGKILL,
	}
}

// Possible says why this machine cannot run Build, before its packages are fetched.
func Possible() error {
	// No such program can exist, so ENOTDIR shows that each step before exec worked.
	_, err := syscall.ForkExec("/dev/null/none", nil, &syscall.ProcAttr{Sys: isolated()})
	if errors.Is(err, syscall.ENOTDIR) {
		return nil
	}
	return fmt.Errorf("compiling the slim kernel needs a user namespace, which this system refuses (%w): "+
		"on Ubuntu, set the sysctl kernel.apparmor_restrict_unprivileged_userns to 0; elsewhere, check user.max_user_namespaces "+
		"and kernel.unprivileged_userns_clone; in a container, allow namespaces or build outside it", err)
}

// enter is run by the static BusyBox, $0, since it starts outside the root, $1.
const enter = `umask 022
: >"$1/dev/null"
"$0" mount -o bind /dev/null "$1/dev/null"
exec "$0" chroot "$1" /usr/bin/sh -ec "cd /build; $2"`

// run runs a shell command in /build, with root as its root.
func run(ctx context.Context, root, command string) error {
	busybox := filepath.Join(root, "usr/bin/busybox")
	cmd := exec.CommandContext(ctx, busybox, "sh", "-ec", enter, busybox, root, command)
	cmd.Env, cmd.Dir, cmd.SysProcAttr = environment, root, isolated()
	// Pdeathsig fires when the thread that started the process ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	output, err := cmd.CombinedOutput()
	if ctx.Err() != nil {
		return context.Cause(ctx)
	} else if err != nil {
		return fmt.Errorf("build the slim kernel: %q: %w\n%s", command, err, lastLines(output, 25))
	}
	return nil
}

func lastLines(text []byte, n int) []byte {
	lines := bytes.Split(bytes.TrimSpace(text), []byte("\n"))
	return bytes.Join(lines[max(0, len(lines)-n):], []byte("\n"))
}
