//go:build linux && amd64

package confine

import (
	"slices"

	"golang.org/x/sys/unix"
)

// Offsets in the kernel's struct seccomp_data. An argument's offset is that of
// its low half, which is all that the kernel reads of the ones tested here.
const (
	numberAt = 0
	archAt   = 4
	arg0At   = 16
	arg2At   = 32
)

const namespaceFlags = unix.CLONE_NEWNS | unix.CLONE_NEWCGROUP | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC |
	unix.CLONE_NEWUSER | unix.CLONE_NEWPID | unix.CLONE_NEWNET

type program = []unix.SockFilter

// filter returns the seccomp allow-list. Any other call fails with ENOSYS, which
// makes a C library fall back: from clone3, whose flags a filter cannot read, to
// clone. The kernel skips the filter for calls allowed whatever their arguments.
func filter() program {
	allow := verdict(unix.SECCOMP_RET_ALLOW)
	p := slices.Concat(
		// The 32-bit ABI numbers its calls differently. x32 matches no number below.
		load(archAt), unless(unix.AUDIT_ARCH_X86_64, verdict(unix.SECCOMP_RET_KILL_PROCESS)),
		load(numberAt),
		when(unix.SYS_CLONE, load(arg0At), whenAny(namespaceFlags, fail(unix.EPERM)), allow),
		when(unix.SYS_SOCKETPAIR, load(arg0At), when(unix.AF_UNIX, allow), fail(unix.EAFNOSUPPORT)),
		when(unix.SYS_SOCKET, load(arg0At),
			when(unix.AF_UNIX, allow), when(unix.AF_INET, allow), when(unix.AF_INET6, allow),
			// getaddrinfo and getifaddrs list interfaces this way.
			when(unix.AF_NETLINK, load(arg2At), when(unix.NETLINK_ROUTE, allow), fail(unix.EPROTONOSUPPORT)),
			fail(unix.EAFNOSUPPORT)),
	)
	for _, number := range allowed {
		p = append(p, when(number, allow)...)
	}
	return append(p, fail(unix.ENOSYS)...)
}

func load(offset uint32) program {
	return program{{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset}}
}

func verdict(v uint32) program { return program{{Code: unix.BPF_RET | unix.BPF_K, K: v}} }

func fail(errno unix.Errno) program { return verdict(unix.SECCOMP_RET_ERRNO | uint32(errno)) }

// when runs body if the loaded word equals k. Every body ends in a verdict.
func when(k uint32, body ...program) program {
	b := slices.Concat(body...)
	return append(program{{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: k, Jf: uint8(len(b))}}, b...)
}

func unless(k uint32, body program) program {
	return append(program{{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: k, Jt: uint8(len(body))}}, body...)
}

func whenAny(bits uint32, body program) program {
	return append(program{{Code: unix.BPF_JMP | unix.BPF_JSET | unix.BPF_K, K: bits, Jf: uint8(len(body))}}, body...)
}
