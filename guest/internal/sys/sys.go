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

// OpenFolder returns an O_PATH descriptor for dir as a process whose root is root
// would find it, so no link leads out.
func OpenFolder(root, dir string) (int, error) {
	const flags = unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC
	top, err := unix.Open(root, flags, 0)
	if err != nil {
		return 0, &os.PathError{Op: "open", Path: root, Err: err}
	}
	defer func() { _ = unix.Close(top) }()
	for {
		fd, err := unix.Openat2(top, dir, &unix.OpenHow{Flags: flags, Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS})
		if err == nil {
			return fd, nil
		} else if !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
			return 0, &os.PathError{Op: "open", Path: dir, Err: err}
		}
	}
}
