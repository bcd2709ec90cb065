//go:build !(linux && amd64)

package slim

import (
	"context"
	"errors"
)

// Possible says why this machine cannot run Build, before its packages are fetched.
func Possible() error { return errors.New("compiling the slim kernel needs Linux on amd64") }

func run(context.Context, string, string) error { return Possible() }
