// Package bundle builds and caches what a guest boots: firmware, kernel, initrd
// and a default image, all but the agent from Debian's signed packages.
//
// Building needs neither privilege nor any tool on the host, and the same
// packages and agent give the same bytes. Any number of processes may share
// one cache.
package bundle

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/launcher/image"
)

// Options says where a bundle is kept and what it is built from.
type Options struct {
	// Dir is the cache. It is made on first use and must hold nothing else.
	Dir string
	// Agent is the path of cloister-guest, a static linux/amd64 program.
	Agent string
	// CheckAgent, if set, is given that program's SHA-256 and may refuse it.
	CheckAgent func(sha256 string) error
	// Kernel is [Stock] or [Slim]. If it is empty, the kernel is that of Lock, or
	// else Stock. Only Setup compiles a slim kernel, and needs a user namespace to.
	Kernel string

	// Platform, unless it is simulated, has its firmware fetched too.
	Platform string
	// Firmware is the path of that firmware, or of its Debian package, for when
	// the mirror has dropped it. Like any other copy it must have the known hash.
	Firmware string

	// Mirror is the URL of a Debian archive, optionally followed by a comma and
	// that of its security archive. It defaults to $CLOISTER_DEBIAN_MIRROR, then
	// to https://deb.debian.org/debian.
	Mirror string
	// Snapshot is the URL of the archive that has the packages which the mirror has dropped.
	// It defaults to $CLOISTER_DEBIAN_SNAPSHOT, then to https://snapshot.debian.org.
	// With "off" none is asked.
	Snapshot string

	// Update makes Setup move to Debian's current packages, and Pinned back to this
	// release's. Like a Lock given to Setup, either holds for every later Open, and
	// takes no substitute.
	Update, Pinned bool
	// Lock is the path of a bundle's lock file. If it is set, the result is that
	// very bundle or an error.
	Lock string
	// Packages is a folder of saved packages. They are used in place of the
	// mirror's. Without Lock, Setup also saves the bundle's packages there.
	Packages string

	// Progress and Warn may be nil. They are called by one goroutine at a time.
	// A total of 0 is unknown.
	Progress func(what string, done, total int64)
	Warn     func(message string)
}

// Bundle is a set of files in the cache. They never change, but once the bundle
// is superseded they may be pruned. A long-lived program should therefore call Open
// for each VM.
type Bundle struct {
	// Firmware is that of the simulated platforms. Boot names the others'.
	Firmware, Kernel, Initrd string
	// Image is the default root disk.
	Image *image.Disk
	// LockFile records the packages used and the digests of what was built.
	LockFile string
	// KernelVersion is as "uname -r" prints it.
	KernelVersion string
	// KernelKind is [Stock] or [Slim].
	KernelKind string
	// Source says whether its packages are this release's.
	Source Source

	record lock
	// ovmf is the firmware of Options.Platform, if that has its own.
	ovmf *installed
}

// Open returns the cached bundle, and builds it on first use. With one in the
// cache it uses no network and no lock, and checks the files' sizes only.
//
// Its packages are this release's pinned ones, unless Setup has chosen others. If those
// cannot be had and the platform is not confidential, it takes others, and warns each time.
func Open(ctx context.Context, o Options) (*Bundle, error) {
	s, err := newStore(o)
	if err != nil {
		return nil, err
	}
	return s.open(ctx)
}

// Cached is Open for one who only wants a measurement. It builds and fetches nothing.
func Cached(o Options) (*Bundle, error) {
	s, err := newStore(o)
	if err != nil {
		return nil, err
	}
	b := s.ready()
	if b == nil {
		return nil, errors.New(`there is no local bundle: "cloister setup" builds one`)
	}
	if firmware, ok := s.recipe.PlatformFirmware[s.Platform]; ok {
		b.ovmf = &installed{firmware, s.Platform, s.outer().firmwarePath(firmware)}
	}
	return b, s.CheckAgent(b.record.Agent.SHA256)
}

// Setup is Open, but it also hashes every file, repairs damage, tries again for pinned
// packages that could not be had, and records a choice of others.
func Setup(ctx context.Context, o Options) (*Bundle, error) {
	s, err := newStore(o)
	if err != nil {
		return nil, err
	}
	return s.setup(ctx)
}

func newBundle(dir string, l lock) *Bundle {
	base := filepath.Dir(dir)
	return &Bundle{
		Firmware:      filepath.Join(base, firmwareName),
		Kernel:        filepath.Join(base, kernelName),
		Initrd:        filepath.Join(dir, initrdName),
		Image:         &image.Disk{Path: filepath.Join(base, imageName), RootHash: l.ImageRootHash, Blocks: l.ImageBlocks},
		LockFile:      filepath.Join(dir, lockName),
		KernelVersion: l.KernelVersion,
		KernelKind:    l.Packages.kernelKind(),
		record:        l,
	}
}

// Boot returns how to start a VM on the platform, which is simulated or the one
// in Options. Measuring the result reads the files as they are now.
func (b *Bundle) Boot(platform string, cpus int) measure.Boot {
	boot := measure.Boot{Kernel: b.Kernel, Initrd: b.Initrd, Cmdline: cmdline(platform), CPUs: cpus}
	if attest.Platform(platform).Simulated() {
		boot.Firmware = b.Firmware
	} else if b.ovmf != nil && b.ovmf.platform == platform {
		boot.Firmware = b.ovmf.path
		b.ovmf.describe(&boot)
	}
	return boot
}

// Measurement predicts what such a VM reports. It uses the digests recorded at
// build time, so attestation catches a file changed since.
func (b *Bundle) Measurement(platform string, cpus int) (measure.Measurement, error) {
	return b.Predict(platform, b.Boot(platform, cpus))
}

// Predict is Measurement for a result of Boot whose other settings, such as the
// type of CPU, have been changed.
func (b *Bundle) Predict(platform string, boot measure.Boot) (measure.Measurement, error) {
	recorded := b.record.Digests
	if boot.Recorded = &recorded; boot.Firmware == "" {
		return measure.Measurement{}, fmt.Errorf("the guest bundle was opened without firmware for platform %q", platform)
	}
	if b.ovmf != nil && boot.Firmware == b.ovmf.path {
		recorded.FirmwarePages = b.ovmf.Pages
	}
	return measure.For(platform, boot)
}

// Check hashes firmware, kernel and initrd, and names each that no longer
// matches its record. It explains a refused measurement.
func (b *Bundle) Check() error {
	err := errors.Join(b.record.Firmware.Check(b.Firmware), b.record.Kernel.Check(b.Kernel), b.record.Initrd.Check(b.Initrd))
	if b.ovmf != nil {
		err = errors.Join(err, b.ovmf.File.Check(b.ovmf.path))
	}
	if err != nil {
		return fmt.Errorf("%w: %q repairs it", err, b.record.Packages.setupCommand())
	}
	return nil
}
