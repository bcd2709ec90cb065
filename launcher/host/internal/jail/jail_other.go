//go:build !linux

package jail

import (
	"errors"
	"os/exec"
)

// Examine finds nothing.
func Examine() Layers { return Layers{} }

// NewUser returns 0.
func NewUser() int { return 0 }

// Start fails.
func (*Cell) Start(*exec.Cmd) (Cgroup, error) {
	return "", errors.New("a VMM can be confined only on Linux")
}

// OutOfMemory is false.
func (Cgroup) OutOfMemory() bool { return false }

// Remove does nothing.
func (Cgroup) Remove() {}

// RemoveLater does nothing.
func (Cgroup) RemoveLater() {}

// SuspendLimits does nothing.
func SuspendLimits() error { return nil }

// RestoreLimits does nothing.
func RestoreLimits() error { return nil }
