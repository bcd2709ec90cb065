package qemu

import (
	"encoding/base64"
	"encoding/json"
	"fmt"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher/host/internal/cpuid"
	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

const (
	// snpPolicy allows SMT, and neither debugging nor a migration agent. Bit 17
	// must be set.
	snpPolicy = 1<<16 | 1<<17
	// snpCPU is measured. With "host" the measurement would vary by machine.
	snpCPU = "EPYC-v4"
	// tdxAttributes has SEPT_VE_DISABLE, which Linux requires, and not DEBUG.
	tdxAttributes = 1 << 28
)

// A platform is how a kind of VM differs from a plain one.
type platform struct {
	cpu string
	// machine is further options of -machine.
	machine string
	// memory is the type and options of the memory's backend, if it needs one.
	memory string
	// guest is the object that makes the VM confidential, if it is.
	guest string
}

func platformOf(c vmm.Config) platform {
	switch c.Platform {
	case attest.SNP:
		return platform{cpu: snpCPU, memory: "memory-backend-memfd,share=on,prealloc=off", guest: snpGuest(c, cBit(cpuid.Leaf))}
	case attest.TDX:
		return platform{cpu: "host", machine: ",kernel-irqchip=split,hpet=off", memory: "memory-backend-ram", guest: tdxGuest(c)}
	}
	switch {
	case c.Template:
		return platform{cpu: "host", memory: "memory-backend-file,mem-path=/proc/self/fd/0,share=on"}
	case c.From != nil:
		return platform{cpu: "host", memory: "memory-backend-file,mem-path=/proc/self/fd/0,share=off"}
	}
	return platform{cpu: "host"}
}

// encryptedSize is the memory with which an encrypted guest has as much to use as any
// other. Linux sets 6% aside, from 64 MiB to 1 GiB, to share with devices.
//
// It is a whole number of 2 MiB pages. Under TDX with several CPUs, OVMF before 202511
// accepts only such pages, and fails when it uses the rest (edk2 commit b15f98e68f).
func encryptedSize(memory int64) int64 {
	mebibytes := (memory + min(max(memory/15, 64<<20), 1<<30)) >> 20
	return (mebibytes + mebibytes%2) << 20
}

// cBit returns the bit of a physical address that marks it as encrypted, or 0 on
// a processor that has none. QEMU refuses any value but the host's own.
func cBit(leaf func(uint32) (eax, ebx, ecx, edx uint32)) uint32 {
	const extended, memoryEncryption = 0x8000_0000, 0x8000_001f
	if highest, _, _, _ := leaf(extended); highest < memoryEncryption {
		return 0
	}
	_, ebx, _, _ := leaf(memoryEncryption)
	return ebx & 0x3f
}

func snpGuest(c vmm.Config, cBit uint32) string {
	return fmt.Sprintf("sev-snp-guest,id=guest,cbitpos=%d,reduced-phys-bits=1,kernel-hashes=on,policy=%#x,host-data=%s",
		cBit, snpPolicy, base64.StdEncoding.EncodeToString(c.Manifest[:]))
}

// tdxGuest is JSON, the only form in which QEMU takes the socket's address.
func tdxGuest(c vmm.Config) string {
	var configID [48]byte
	copy(configID[:], c.Manifest[:])
	socket, _ := json.Marshal(vmm.QuoteSocket()) // a string always encodes
	return fmt.Sprintf(`{"qom-type":"tdx-guest","id":"guest","attributes":%d,"mrconfigid":"%s","quote-generation-socket":{"type":"unix","path":%s}}`,
		tdxAttributes, base64.StdEncoding.EncodeToString(configID[:]), socket)
}
