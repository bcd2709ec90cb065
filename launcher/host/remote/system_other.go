//go:build !linux

package remote

import (
	"errors"
	"os/exec"
)

var errNotLinux = errors.New("a runner needs Linux: name one with --host")

var thisMachine = machine{
	memory:   func() (int64, int64, error) { return 0, 0, errNotLinux },
	freeDisk: func(string) (int64, error) { return 0, errNotLinux },
}

func atSocket[T any](path string, use func(string) (T, error)) (T, error) { return use(path) }

func detach(*exec.Cmd) error { return errNotLinux }
