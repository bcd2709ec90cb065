//go:build linux

// Package sys wraps the system calls that the agent and the confinement share.
package sys

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Mount mounts a file system that has no device, creating target if need be.
func Mount(fstype, target string, flags uintptr, options string) error {
	return MountFrom(fstype, fstype, target, flags, options)
}

// MountFrom mounts source, creating target if need be. Links in target are
// followed, so the caller must have made sure that an image put none there.
func MountFrom(source, fstype, target string, flags uintptr, options string) error {
	if err := os.MkdirAll(target, 0o755); err != nil {
		return err
	}
	if err := unix.Mount(source, target, fstype, flags, options); err != nil {
		return fmt.Errorf("mount %s on %s: %w", source, target, err)
	}
	return nil
}

// Set writes a value to an existing file of procfs or cgroupfs.
func Set(path, value string) error {
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteString(value)
	return errors.Join(err, f.Close())
}
