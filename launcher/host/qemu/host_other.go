//go:build !linux

package qemu

import (
	"errors"
	"net"
	"os"
	"syscall"
)

var errNotLinux = errors.New("VMs can be launched only on Linux")

func checkHost(int64) error { return errNotLinux }

// KVMOpens reports false: KVM is Linux's.
func KVMOpens() bool { return false }

// HostIdentity is empty where there is no KVM.
func HostIdentity() string { return "" }

func socketPair() (net.Conn, *os.File, error) { return nil, nil, errNotLinux }

func childAttributes() *syscall.SysProcAttr { return nil }
