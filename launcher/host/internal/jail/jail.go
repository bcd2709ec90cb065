// Package jail confines a VMM on the host, so that a guest which breaks into it
// gains little. Each layer applies where the machine has it, and none needs a user
// namespace or a helper program:
//
//	user      root's VMM runs as a user of its own (user_linux.go)
//	Landlock  it opens only its own files and the system's programs (landlock_linux.go)
//	seccomp   it makes no socket and touches no other process (filter_linux.go)
//	cgroup    its memory and threads are bounded (cgroup_linux.go)
package jail

import (
	"math/rand/v2"
	"os"
)

// A Cell is what one process is allowed, besides its program and what it inherits.
type Cell struct {
	// User is whom it runs as, from NewUser. Zero leaves the user as it is.
	User int
	// Read lists files that it may open again through /proc/self/fd.
	Read []*os.File
	// Devices lists those that it may open.
	Devices []string
	// Folder, if set, is where it may make files and Unix sockets. It must be User's.
	Folder string
	// Socket, if set, is a Unix socket that it may connect to.
	Socket string
	// MemoryOnStdin makes opening a file with O_RDWR and no other flag yield the
	// standard input. That is how QEMU opens a guest's memory, even to map it
	// privately, and it must not be able to write to a snapshot that others use.
	MemoryOnStdin bool
	// Memory bounds it, in bytes. Zero means no cgroup.
	Memory int64
	// Jailer marks a program that confines itself, and needs privilege to. It gets
	// only the cgroup.
	Jailer bool
}

// A Cgroup is the folder of one process's, or empty if it has none.
type Cgroup string

// Layers says what this machine gives.
type Layers struct {
	// Off is set if the operator has turned confinement off.
	Off bool
	// Root is set if a VMM would run as root, though without capabilities.
	Root bool
	// Landlock is the version of its ABI, or 0.
	Landlock int
	// Cgroup is the folder that is delegated to this process, if any is.
	Cgroup string
}

func off() bool { return os.Getenv("CLOISTER_CONFINE") == "off" }

// Linux systems leave this range of users unassigned.
const firstUser, userCount = 0x70000000, 0x0f000000

// SpareUser draws a user that nobody has.
func SpareUser() int { return firstUser + rand.IntN(userCount) }
