//go:build !linux

package doctor

import "errors"

func vmTypes() (int, error) { return 0, errors.ErrUnsupported }
