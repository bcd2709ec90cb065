//go:build !linux

package vmm

// Suspend always fails.
func (*Process) Suspend(bool) error { return errNotLinux }
