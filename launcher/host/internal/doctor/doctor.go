// Package doctor finds out what a machine can launch, and what it lacks for the
// rest. It asks the processor, the kernel and installed programs, never a network.
package doctor

import (
	"errors"
	"fmt"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// KVM is the capability of running guests on the processor itself.
const KVM = "kvm"

// Capabilities lists what can be examined, the platforms first.
var Capabilities = append(attest.Platforms().Names(), KVM, "vsock", "firecracker", "jailer", unprivileged, landlock, cgroup)

// A Lack is a missing piece, what is wrong with it, and what to do.
type Lack struct{ Piece, Problem, Cure string }

func one(piece, problem, cure string) []Lack { return []Lack{{piece, problem, cure}} }

// Examine returns what s lacks for a capability, and what to expect of it.
func (s System) Examine(capability string) (lacks []Lack, note string) {
	if s.OS != "linux" {
		return one("os", "VMs can be launched only on Linux", "use a Linux machine; this one can still verify evidence and write policies"), ""
	}
	switch platform := attest.Platform(capability); {
	case platform.Confidential():
		lacks, note = s.confidential(technologies[platform]), s.hides(platform)
	case platform.Simulated():
		lacks, note = s.qemu(vmm.Version{}, ""), "simulated; hides nothing from this host"
	case vmm.Platforms[platform].SoftwareTPM:
		lacks, note = append(s.qemu(vmm.Version{}, ""), s.swtpm()...), "measured boot; hides nothing from this host"
	case capability == KVM:
		if lacks, note = s.kvm(), "has booted a guest"; s.Seen == "" {
			note = "not yet tried; the next run finds out whether it boots a guest"
		}
	case capability == "vsock":
		lacks, note = s.vsock(), "QEMU's link once KVM has booted a guest; until then virtio-serial"
	case capability == "firecracker":
		lacks, note = append(s.firecracker(), s.needKVM()...), "for sim-snp and sim-tdx"
	case capability == "jailer":
		lacks, note = s.jailer(), "confines Firecracker"
	case capability == unprivileged, capability == landlock, capability == cgroup:
		lacks, note = s.layer(capability)
	default:
		panic("doctor: unknown capability " + capability)
	}
	if len(lacks) > 0 {
		note = ""
	}
	return lacks, note
}

// Require reports what this machine lacks for a platform that needs hardware.
func Require(platform attest.Platform) error {
	if !platform.Confidential() {
		return nil
	}
	return ThisMachine().Require(string(platform))
}

// Require gives what s lacks for a capability as an error.
func (s System) Require(capability string) error {
	lacks, _ := s.Examine(capability)
	if len(lacks) == 0 {
		return nil
	}
	lines := []string{fmt.Sprintf("this machine cannot use %s", capability)}
	for _, lack := range lacks {
		lines = append(lines, lack.Piece+": "+lack.Problem, "  cure: "+lack.Cure)
	}
	return errors.New(strings.Join(lines, "\n"))
}
