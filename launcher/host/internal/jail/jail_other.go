//go:build !linux || !(amd64 || arm64)

package jail

import "errors"

// Enter fails.
func (*Cell) Enter() error {
	return errors.New("a VMM can be confined only on Linux, on amd64 or arm64")
}
