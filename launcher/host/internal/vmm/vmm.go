// Package vmm is what a runner asks of a virtual machine monitor, and the
// supervision of a child process, which all monitors share.
package vmm

import (
	"cmp"
	"context"
	"io"
	"net"
	"os"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
)

// The accelerators.
const (
	KVM = "kvm"
	TCG = "tcg"
)

// The VMMs.
const (
	QEMU        = "qemu"
	Firecracker = "firecracker"
)

// The host's devices.
const (
	KVMDevice   = "/dev/kvm"
	SEVDevice   = "/dev/sev"
	VsockDevice = "/dev/vhost-vsock"
)

// A Config describes a VM.
type Config struct {
	Platform attest.Platform
	// Manifest is the digest that a platform with a root of trust binds at launch.
	Manifest manifest.Bytes32
	Accel    string
	// Vsock allows the host kernel's vsock as the link, where that is permitted.
	Vsock  bool
	CPUs   int
	Memory int64
	// Firmware, Kernel, Initrd and RootDisk are paths.
	Firmware, Kernel, Initrd, RootDisk string
	Cmdline                            string
	// TPMMakerDir holds the root that certifies a TPM's key.
	TPMMakerDir string
	// Scratch is the size of a blank, writable second disk, or 0 for none.
	Scratch int64
	// TempDir is a folder in which a VMM that needs files may make its own.
	TempDir string
	// Template boots the VM only to be saved. It has no RootDisk, but a blank one of
	// TemplateDisk bytes.
	Template bool
	// Rehearse is passed on to the agent, in wire.Start.
	Rehearse bool
	// Console, if set, gets what the guest writes to a serial port.
	Console io.Writer
	// From, if set, is restored in place of a boot. The caller may close its file
	// once Start has returned.
	From *Saved
}

// MemoryLimit is the most that the VMM may use: the guest's memory, with its bounce
// buffers and page tables, the VMM's own, and an emulator's translated code.
func (c Config) MemoryLimit() int64 {
	limit := c.Memory + c.Memory/8 + 512<<20
	if c.Accel == TCG {
		limit += 1 << 30
	}
	return limit
}

// TemplateDisk is larger than the disks that a template's copies will have. Linux
// remembers the size, and the guest reads only as far as its manifest says.
const TemplateDisk = 1 << 40

// MaxState bounds a Saved's State.
const MaxState = 16 << 20

// Saved is a guest that has been stopped.
type Saved struct {
	// Memory starts with the guest's memory. No copy writes to it.
	Memory *os.File
	// State is that of the processors and devices, in the VMM's own format.
	State []byte
}

// A VMM starts machines.
type VMM interface {
	// Check quickly reports why c cannot be started. It looks at none of c's files.
	Check(c Config) error
	// Start starts a machine, which cannot outlive this process however that
	// ends. ctx bounds only the call, and after an error nothing is left.
	Start(ctx context.Context, c Config) (Machine, error)
}

// A Machine is a VM that has been started.
type Machine interface {
	// Link returns the byte stream to the agent, and is called once. It may wait
	// for the guest. Kill ends the wait, and the stream.
	Link() (net.Conn, error)
	// Save stops a Template for good. The caller closes the result's file.
	Save(ctx context.Context) (*Saved, error)
	// Suspend stops the machine where it stands, or lets it go on.
	Suspend(stopped bool) error
	Usage() Usage
	// Failure explains a broken link, or returns nil if the VMM knows of no cause.
	Failure() error
	// Output and WithOutput are those of its Process.
	Output() string
	WithOutput(err error) error
	// Kill returns when the machine runs no more and its files are gone. It may be
	// called more than once, and while other calls are in progress.
	Kill()
	// Done is closed when the host has its memory back, which may be long after Kill.
	Done() <-chan struct{}
}

// A GuestStop is an end that came from the guest, under a VMM that worked.
type GuestStop string

func (s GuestStop) Error() string { return string(s) }

// SerialOnly reports whether guests are kept off the host kernel's vsock. They are
// unless the operator asks for it, since other services may listen there.
func SerialOnly() bool { return os.Getenv("CLOISTER_VSOCK") != "on" }

// QuoteSocket is where Intel's Quote Generation Service listens.
func QuoteSocket() string { return cmp.Or(os.Getenv("CLOISTER_QGS"), "/var/run/tdx-qgs/qgs.socket") }
