package jail

import (
	"slices"

	"golang.org/x/sys/unix"
)

type program = []unix.SockFilter

// Offsets in the kernel's struct seccomp_data, of an argument's low half.
const numberAt, archAt, arg0At, arg1At, arg2At = 0, 4, 16, 24, 32

// denied is what Landlock does not cover, or covers only in later versions. The
// VMMs have filters of their own, which leave these open.
var denied = append([]uint32{
	// Other processes.
	unix.SYS_PTRACE, unix.SYS_PROCESS_VM_READV, unix.SYS_PROCESS_VM_WRITEV, unix.SYS_PIDFD_GETFD,
	unix.SYS_SHMGET, unix.SYS_SHMAT, unix.SYS_MSGSND, unix.SYS_MSGRCV, unix.SYS_MQ_OPEN,
	// Changes to files that it cannot open.
	unix.SYS_TRUNCATE, unix.SYS_FCHMOD, unix.SYS_FCHMODAT, unix.SYS_FCHMODAT2, unix.SYS_FCHOWN, unix.SYS_FCHOWNAT, unix.SYS_UTIMENSAT,
	unix.SYS_SETXATTR, unix.SYS_LSETXATTR, unix.SYS_FSETXATTR, unix.SYS_SETXATTRAT,
	unix.SYS_REMOVEXATTR, unix.SYS_LREMOVEXATTR, unix.SYS_FREMOVEXATTR, unix.SYS_REMOVEXATTRAT,
	// Ways round the above: io_uring makes sockets too.
	unix.SYS_IO_URING_SETUP, unix.SYS_OPEN_BY_HANDLE_AT, unix.SYS_UNSHARE, unix.SYS_SETNS,
	// The user's keyrings, and much of the kernel.
	unix.SYS_KEYCTL, unix.SYS_ADD_KEY, unix.SYS_REQUEST_KEY, unix.SYS_BPF, unix.SYS_PERF_EVENT_OPEN,
}, deniedHere...)

// filter returns nothing on an architecture that it does not know.
func (c *Cell) filter(confine bool) program {
	if auditArch == 0 {
		return nil
	}
	allow, deny := verdict(unix.SECCOMP_RET_ALLOW), verdict(unix.SECCOMP_RET_ERRNO|uint32(unix.EPERM))
	var rules program
	if c.MemoryOnStdin {
		// An error number of 0 is returned as it is, and that is the descriptor.
		rules = when(unix.SYS_OPENAT, load(arg2At), when(unix.O_RDWR, verdict(unix.SECCOMP_RET_ERRNO)), allow)
	}
	if confine {
		// A datagram socket, even of a pair, can send to any name.
		stream := slices.Concat(load(arg0At), when(unix.AF_UNIX, load(arg1At), mask(0xf), when(unix.SOCK_STREAM, allow), deny), deny)
		socket := deny
		if c.Folder != "" || c.Socket != "" {
			socket = stream
		}
		rules = slices.Concat(rules, when(unix.SYS_SOCKET, socket), when(unix.SYS_SOCKETPAIR, stream))
		for _, number := range denied {
			rules = append(rules, when(number, deny)...)
		}
	}
	const x32 = 1 << 30 // another numbering of the same calls
	return slices.Concat(load(archAt), when(auditArch, load(numberAt), branch(unix.BPF_JGE, x32, deny), rules, allow), deny)
}

func load(offset uint32) program {
	return program{{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset}}
}

func mask(bits uint32) program {
	return program{{Code: unix.BPF_ALU | unix.BPF_AND | unix.BPF_K, K: bits}}
}

func verdict(v uint32) program { return program{{Code: unix.BPF_RET | unix.BPF_K, K: v}} }

// when runs body if the loaded word equals k. Every body ends in a verdict.
func when(k uint32, body ...program) program { return branch(unix.BPF_JEQ, k, slices.Concat(body...)) }

func branch(test uint16, k uint32, body program) program {
	return append(program{{Code: unix.BPF_JMP | test | unix.BPF_K, K: k, Jf: uint8(len(body))}}, body...)
}
