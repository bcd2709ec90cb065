//go:build linux && amd64

package confine

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/guest/internal/sys"
	"github.com/cloister/cloister/guest/wire"
)

// runInit is PID 1 of the workload's namespaces. The workload is not, so that
// signals affect it as they do any other process.
func runInit(spec Spec, agent *json.Decoder) (wire.Exit, error) {
	unix.CloseOnExec(cgroupFD)
	if err := enterRoot(spec.Root); err != nil {
		return wire.Exit{}, err
	}
	if err := unix.Sethostname([]byte(Hostname)); err != nil {
		return wire.Exit{}, err
	}
	// startStage closes these, so the workload alone decides when its output ends.
	stdio := []*os.File{os.Stdin, os.Stdout, os.Stderr}
	workload, control, err := startStage(stageDrop, spec, stdio, &syscall.SysProcAttr{
		UseCgroupFD: true, CgroupFD: cgroupFD, Cloneflags: unix.CLONE_NEWCGROUP,
		Setsid: true, Setctty: spec.Terminal,
	})
	if err != nil {
		return wire.Exit{}, err
	}
	// A successful exec closes the socket with nothing said.
	var r report
	if json.NewDecoder(control).Decode(&r) == nil {
		if r.Error != "" {
			return wire.Exit{}, errors.New(r.Error)
		}
		return r.Exit, nil
	}
	go forwardSignals(agent, workload.Pid)
	return reap(workload.Pid)
}

func enterRoot(root string) error {
	// hidepid keeps this process, which is root's, out of the workload's sight.
	if err := sys.Mount("proc", root+"/proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "hidepid=invisible"); err != nil {
		return err
	}
	if err := os.Chdir(root); err != nil {
		return err
	}
	// pivot_root refuses an initramfs. Moving the mount over it leaves no way
	// back either, where chroot alone would.
	if err := unix.Mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return fmt.Errorf("move the root: %w", err)
	}
	return errors.Join(unix.Chroot("."), os.Chdir("/"))
}

func forwardSignals(agent *json.Decoder, pid int) {
	var number uint8
	for agent.Decode(&number) == nil {
		target := pid
		// A keyboard sends these two to a whole job, and shells rely on that.
		if sig := unix.Signal(number); sig == unix.SIGINT || sig == unix.SIGQUIT {
			target = -pid
		}
		_ = unix.Kill(target, unix.Signal(number))
	}
}

// reap collects orphans until the workload's first process ends.
func reap(pid int) (wire.Exit, error) {
	for {
		var status unix.WaitStatus
		got, err := unix.Wait4(-1, &status, 0, nil)
		switch {
		case err != nil && !errors.Is(err, unix.EINTR):
			return wire.Exit{}, err
		case got == pid && status.Signaled():
			return wire.Exit{Outcome: wire.Signaled, Code: uint8(status.Signal())}, nil
		case got == pid:
			return wire.Exit{Outcome: wire.Exited, Code: uint8(status.ExitStatus())}, nil
		}
	}
}
