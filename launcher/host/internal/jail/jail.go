// Package jail confines a VMM on the host, so that a guest which breaks into it
// gains little.
package jail

// A Cell is what one process is allowed.
type Cell struct {
	// MemoryOnStdin makes opening a file with O_RDWR and no other flag yield the
	// standard input. That is how QEMU opens a guest's memory, even to map it
	// privately, and it must not be able to write to a snapshot that others use.
	MemoryOnStdin bool
}
