// Package host is the untrusted side of a run: it starts a VM and relays
// ciphertext to it. Nothing that an owner relies on is decided here.
package host

import (
	"context"
	"io"
	"net"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
)

// A Spec is all that a host learns about a run.
type Spec struct {
	Platform attest.Platform
	// Manifest is the digest to bind to the VM.
	Manifest manifest.Bytes32
	// Firmware, Kernel, Initrd and RootDisk are paths.
	Firmware, Kernel, Initrd, RootDisk string
	Cmdline                            string
	CPUs                               int
	Memory                             int64
	// Scratch is the size of a blank second disk, if the guest needs one.
	Scratch int64
	// Egress lists where the guest may connect.
	Egress []manifest.Egress
	// MaxUpload and MaxDownload cap the bytes of all its connections. Zero means no cap.
	MaxUpload, MaxDownload int64
	// EgressSwitch, if set, can stop its traffic with the network.
	EgressSwitch *EgressSwitch `json:"-"`
	// Cold asks for a boot, where a simulated VM would be restored from a snapshot.
	Cold bool
	// Fault, if set, spoils the simulated evidence.
	Fault Fault
	// Pool is heeded by a runner that outlives its clients.
	Pool Pool
	// Spare says that nobody waits for this VM yet, so it may use the time to warm up.
	Spare bool
	// Console, if set, gets what the guest writes to a serial port, possibly from several
	// goroutines. Only a Local heeds it, and then boots cold.
	Console io.Writer `json:"-"`
}

// A Runner starts VMs.
type Runner interface {
	// Launch returns once the guest's agent is listening. ctx bounds only the boot.
	Launch(ctx context.Context, spec Spec) (VM, error)
}

// A VM is a running guest.
type VM interface {
	// Dial connects to the agent. The connection is neither private nor authentic.
	Dial() (net.Conn, error)
	// VMM is "qemu" or "firecracker".
	VMM() string
	// Accel is "kvm" or "tcg".
	Accel() string
	// Destroy returns when the VM runs no more. The host may still be taking back its
	// memory. It may be called more than once, and while other calls are in progress.
	Destroy()
}
