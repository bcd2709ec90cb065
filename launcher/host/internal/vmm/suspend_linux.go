package vmm

import (
	"errors"

	"golang.org/x/sys/unix"
)

// Suspend stops the process where it stands, or lets it go on. Its memory stays
// where it is. Unlike a VMM's own pause this needs no monitor, and the guest's
// clock does not fall behind.
func (p *Process) Suspend(stopped bool) error {
	select {
	case <-p.done:
		return errors.New("the VM has ended")
	default:
	}
	signal := unix.SIGCONT
	if stopped {
		signal = unix.SIGSTOP
	}
	// It leads a process group, in which a jailed VMM is its child.
	return unix.Kill(-p.cmd.Process.Pid, signal)
}
