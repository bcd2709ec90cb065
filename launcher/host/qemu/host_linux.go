package qemu

import (
	"fmt"
	"io"
	"net"
	"os"
	"regexp"
	"syscall"

	"golang.org/x/sys/unix"
)

func checkHost(memory int64) error {
	var info unix.Sysinfo_t
	if err := unix.Sysinfo(&info); err != nil {
		return err
	}
	if total := int64(info.Totalram) * int64(info.Unit); memory > total {
		return fmt.Errorf("the guest is to have %dM of memory and this machine has %dM: lower --memory", memory>>20, total>>20)
	}
	return nil
}

// KVMOpens reports whether this user may use KVM, which does not say that it works.
func KVMOpens() bool { return unix.Access("/dev/kvm", unix.R_OK|unix.W_OK) == nil }

// HostIdentity describes what decides whether KVM works: kernel, processor and QEMU.
func HostIdentity() string {
	kernel, _ := os.ReadFile("/proc/version")
	identity := string(kernel)
	if f, err := os.Open("/proc/cpuinfo"); err == nil {
		first, _ := io.ReadAll(io.LimitReader(f, 4096))
		_ = f.Close()
		identity += string(regexp.MustCompile(`(?m)^flags.*`).Find(first))
	}
	path, _ := find()
	if info, err := os.Stat(path); err == nil {
		identity += fmt.Sprint(path, info.Size(), info.ModTime().Unix())
	}
	return identity
}

func socketPair() (net.Conn, *os.File, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	ours, theirs := os.NewFile(uintptr(pair[0]), "link"), os.NewFile(uintptr(pair[1]), "link")
	defer func() { _ = ours.Close() }()
	conn, err := net.FileConn(ours)
	if err != nil {
		_ = theirs.Close()
		return nil, nil, err
	}
	return conn, theirs, nil
}

// childAttributes gives QEMU its own session, so that Ctrl-C reaches the
// workload by way of its owner and does not end the VM under it.
func childAttributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Setsid: true, Pdeathsig: syscall.SIGKILL}
}
