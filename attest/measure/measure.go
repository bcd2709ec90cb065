// Package measure predicts the launch measurement of a VM from its boot files:
// the SEV-SNP launch digest, TDX's MRTD, RTMR1 and RTMR2, and a TPM's PCRs.
//
// Predictions are for QEMU's direct kernel boot with the kernel passed
// unmodified, as it is from QEMU 10.2, or from QEMU 10.0 with OVMF 2025.02.
// They agree with other predictors; none has been compared with hardware.
//
// Firmware that has a kernel-hashes section does not necessarily enforce it.
// A prediction says what the hardware will report, not that the firmware
// deserves trust: callers must accept firmware by its hash.
package measure

import (
	"errors"
	"strings"
)

// Measurement is what a VM's evidence reports about how it was started.
type Measurement struct {
	// Digest is the SNP launch digest, or MRTD: 48 bytes. For a TPM it is the
	// SHA-384 of PCRs in order, as in a quote of just those.
	Digest []byte
	// RTMRs holds RTMR0 to RTMR2, for TDX only. [TDX] leaves RTMR0 nil: it
	// covers the host's memory map and ACPI tables, which no file predicts.
	RTMRs [][]byte
	// PCRs holds registers of the SHA-384 bank by number, for a TPM only.
	PCRs map[int][]byte
}

// Boot describes how a VM is started.
type Boot struct {
	// Firmware, Kernel and Initrd are paths. For SNP, Initrd may be empty, and
	// so may Kernel, which predicts a launch without kernel hashes.
	Firmware, Kernel, Initrd string
	Cmdline                  string

	// CPUs is the number of vCPUs. SNP requires it; TDX does not measure it.
	CPUs int
	// CPUType is QEMU's name for the vCPU model, for SNP: EPYC-v4 (the
	// default), EPYC-Rome, EPYC-Milan, EPYC-Genoa or EPYC-Turin.
	CPUType string
	// GuestFeatures is SEV_FEATURES, for SNP. Zero means 0x1, as QEMU sets it.
	GuestFeatures uint64

	// InitrdWordFirst is for TDX and a TPM. It says that the firmware puts
	// "initrd=initrd" before the command line, as OVMF does after 2025.02,
	// and not after it. The firmware's metadata does not tell.
	InitrdWordFirst bool
	// PatchedForMemory is for TDX and a TPM. If it is not zero, the kernel is
	// measured with its header as older QEMU fills it in for a guest with that
	// many bytes of memory. It cannot be used with Recorded.
	PatchedForMemory int64
	// TwoPass is for TDX. It says that the host adds all of a section's pages
	// before it measures any, as Intel's patches to QEMU 8 do.
	TwoPass bool
	// PCR0 is for a TPM. The firmware measures itself there once unpacked, so
	// the value must come from a boot of it. If nil, PCR 0 is not predicted.
	PCR0 []byte

	// Recorded, if set, is used in place of reading the files. Only the
	// firmware of a real platform is still read, for its metadata, and it
	// must match the record.
	Recorded *Digests
}

const pageSize = 4096

func (b Boot) checkCmdline() error {
	if strings.ContainsRune(b.Cmdline, 0) {
		return errors.New("the kernel command line contains a NUL byte")
	}
	return nil
}
