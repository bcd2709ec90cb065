//go:build !linux

package qemu

import "errors"

func vsockLink() (*link, error) { return nil, errors.ErrUnsupported }
