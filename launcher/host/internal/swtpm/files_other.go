//go:build !linux

package swtpm

import (
	"errors"
	"os"
)

func memoryFile() (*os.File, error) { return nil, errors.ErrUnsupported }

func socketPair() (a, b *os.File, err error) { return nil, nil, errors.ErrUnsupported }
