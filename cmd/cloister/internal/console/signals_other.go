//go:build !unix

package console

import (
	"os"
	"syscall"
)

var linuxNumbers = map[syscall.Signal]syscall.Signal{syscall.SIGINT: 2, syscall.SIGTERM: 15}

func notifyResize(chan<- os.Signal) {}
