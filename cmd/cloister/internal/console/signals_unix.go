//go:build unix

package console

import (
	"os"
	"os/signal"
	"syscall"
)

// linuxNumbers has the signals that are forwarded, with their numbers in the guest.
var linuxNumbers = map[syscall.Signal]syscall.Signal{
	syscall.SIGHUP: 1, syscall.SIGINT: 2, syscall.SIGQUIT: 3, syscall.SIGUSR1: 10, syscall.SIGUSR2: 12, syscall.SIGTERM: 15,
}

func notifyResize(c chan<- os.Signal) { signal.Notify(c, syscall.SIGWINCH) }
