//go:build !linux

package vmm

import (
	"errors"
	"net"
	"os"
	"os/exec"
)

var errNotLinux = errors.New("VMs can be launched only on Linux")

// CheckHost always fails.
func CheckHost(int64) error { return errNotLinux }

// CheckRoom always fails.
func CheckRoom(string, int64) error { return errNotLinux }

// MayOpen always fails.
func MayOpen(string) error { return errNotLinux }

// SocketPair always fails.
func SocketPair() (net.Conn, *os.File, error) { return nil, nil, errNotLinux }

// SendFile always fails.
func SendFile(net.Conn, *os.File, string) error { return errNotLinux }

// MemoryFile always fails.
func MemoryFile(string, int64) (*os.File, error) { return nil, errNotLinux }

// Dup always fails.
func Dup(*os.File) (*os.File, error) { return nil, errNotLinux }

func onMainThread() bool { return false }

func bindToParent(*exec.Cmd) {}
