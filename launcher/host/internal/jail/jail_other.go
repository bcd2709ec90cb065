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
func (*Cell) Start(*exec.Cmd) (release func(), err error) {
	return nil, errors.New("a VMM can be confined only on Linux")
}
