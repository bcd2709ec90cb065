// Package snp reads AMD SEV-SNP attestation reports, the certificate table that
// may follow one, and the extensions of VCEK and VLEK certificates. The layouts
// are those of AMD's publications 56860, 56421 and 57230.
package snp

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/sha512"
	"crypto/x509"
	"encoding/binary"
	"fmt"
	"math/big"
	"slices"

	"github.com/cloister/cloister/attest/internal/cursor"
)

// Size is the length of a report.
const Size = 0x4a0

// latestVersion is that of revision 1.59 of the firmware's ABI. It moves no field of
// version 5, and fills reserved bytes with extended TCBs that only Venice has.
const latestVersion = 6

// A Field is a range of a report's bytes.
type Field struct{ offset, size int }

// The fields of a report.
var (
	Version           = Field{0x000, 4}
	GuestSVN          = Field{0x004, 4}
	Policy            = Field{0x008, 8}
	FamilyID          = Field{0x010, 16}
	ImageID           = Field{0x020, 16}
	VMPL              = Field{0x030, 4}
	Algorithm         = Field{0x034, 4}
	CurrentTCB        = Field{0x038, 8}
	PlatformInfo      = Field{0x040, 8}
	SignerInfo        = Field{0x048, 4}
	ReportData        = Field{0x050, 64}
	Measurement       = Field{0x090, 48}
	HostData          = Field{0x0c0, 32}
	IDKeyDigest       = Field{0x0e0, 48}
	AuthorKeyDigest   = Field{0x110, 48}
	ReportID          = Field{0x140, 32}
	ReportIDMA        = Field{0x160, 32}
	ReportedTCB       = Field{0x180, 8}
	CPUID             = Field{0x188, 3} // family, model, stepping; from version 3
	ChipID            = Field{0x1a0, 64}
	CommittedTCB      = Field{0x1e0, 8}
	Firmware          = Field{0x1e8, 3} // build, minor, major
	CommittedFirmware = Field{0x1ec, 3}
	LaunchTCB         = Field{0x1f0, 8}
	LaunchMitVector   = Field{0x1f8, 8} // from version 5
	CurrentMitVector  = Field{0x200, 8}

	Signed     = Field{0x000, 0x2a0}
	SignatureR = Field{0x2a0, 72} // little-endian, as is S
	SignatureS = Field{0x2e8, 72}
	Unsigned   = Field{0x330, Size - 0x330}
)

// ECDSAP384 is the only value of Algorithm that AMD defines.
const ECDSAP384 = 1

// PolicyDebug is the bit of Policy that lets the host read the guest's memory.
const PolicyDebug = 19

// SimulatedChip starts the ChipID of a simulated report. The mark is signed,
// and no host or guest can choose a chip id, so it cannot be added or removed.
const SimulatedChip = "CLOISTER-SIMULATED"

// The kinds of signing key.
const (
	VCEK = "vcek"
	VLEK = "vlek"
)

// The product lines, each of which has a root of its own.
const (
	Milan = "Milan"
	Genoa = "Genoa"
	Turin = "Turin"
)

// Family is the CPUID family of a product line.
func Family(product string) byte {
	if product == Turin {
		return 0x1a
	}
	return 0x19
}

// A Report is the bytes of a report.
type Report [Size]byte

// Parse copies the report at the start of b. If b
// does not look like a report at all, both the report and the error are nil.
func Parse(b []byte) (*Report, error) {
	if len(b) < Algorithm.offset+Algorithm.size {
		return nil, nil
	}
	version := binary.LittleEndian.Uint32(b)
	known := version >= 2 && version <= latestVersion
	signed := binary.LittleEndian.Uint32(b[Algorithm.offset:]) == ECDSAP384
	switch {
	case known && (len(b) == Size || signed && len(b) > Size):
		r := Report(b)
		return &r, nil
	case known && signed:
		return nil, fmt.Errorf("truncated SEV-SNP report: %d bytes of %d", len(b), Size)
	case signed && (len(b) == Size || len(b) > Size && version > latestVersion && version < 256):
		return nil, fmt.Errorf("SEV-SNP report version %d is not supported, only 2 to %d", version, latestVersion)
	}
	return nil, nil
}

// Bytes returns a field, without copying.
func (r *Report) Bytes(f Field) []byte { return r[f.offset : f.offset+f.size : f.offset+f.size] }

// Uint returns a field of up to eight bytes as an integer.
func (r *Report) Uint(f Field) uint64 {
	var b [8]byte
	copy(b[:], r.Bytes(f))
	return binary.LittleEndian.Uint64(b[:])
}

// SetUint is the inverse of Uint.
func (r *Report) SetUint(f Field, n uint64) {
	copy(r.Bytes(f), binary.LittleEndian.AppendUint64(nil, n))
}

// Signer is VCEK, VLEK, "none" or "reserved".
func (r *Report) Signer() string {
	switch r.Uint(SignerInfo) >> 2 & 7 {
	case 0:
		return VCEK
	case 1:
		return VLEK
	case 7:
		return "none"
	}
	return "reserved"
}

// Product is the product line by the report's CPUID. It is empty for version 2,
// which has none, and for a model that is not known.
func (r *Report) Product() string {
	if r.Uint(Version) < 3 {
		return ""
	}
	switch family, model := r.Bytes(CPUID)[0], r.Bytes(CPUID)[1]; {
	case family == 0x19 && model <= 0x0f:
		return Milan
	case family == 0x19 && (model <= 0x1f || model>>4 == 0xa):
		return Genoa
	case family == 0x1a && model <= 0x1f:
		return Turin
	}
	return ""
}

// Layout is Product, or failing that Turin if the report has Turin's family or
// its short chip id. It is empty when the product is Milan or Genoa.
func (r *Report) Layout() string {
	if p := r.Product(); p != "" {
		return p
	}
	id := r.Bytes(ChipID)
	if r.Bytes(CPUID)[0] >= 0x1a || cursor.All(id[8:], 0) && !r.Masked() {
		return Turin
	}
	return ""
}

// Masked reports whether the host has hidden the chip id.
func (r *Report) Masked() bool { return cursor.All(r.Bytes(ChipID), 0) }

// SignedBy reports whether cert's key signed the report.
func (r *Report) SignedBy(cert *x509.Certificate) bool {
	key, ok := cert.PublicKey.(*ecdsa.PublicKey)
	if !ok || key.Curve != elliptic.P384() {
		return false
	}
	scalar := func(f Field) *big.Int {
		b := slices.Clone(r.Bytes(f))
		slices.Reverse(b)
		return new(big.Int).SetBytes(b)
	}
	digest := sha512.Sum384(r.Bytes(Signed))
	return ecdsa.Verify(key, digest[:], scalar(SignatureR), scalar(SignatureS))
}

// TCB is the security version of each part of the firmware.
type TCB struct{ FMC, Bootloader, TEE, SNP, Microcode uint8 }

// TCB splits one of the four TCB fields, whose layout depends on the product.
func (r *Report) TCB(f Field, product string) TCB {
	b := r.Bytes(f)
	if product == Turin {
		return TCB{FMC: b[0], Bootloader: b[1], TEE: b[2], SNP: b[3], Microcode: b[7]}
	}
	return TCB{Bootloader: b[0], TEE: b[1], SNP: b[6], Microcode: b[7]}
}

// SetTCB is the inverse of TCB.
func (r *Report) SetTCB(f Field, product string, t TCB) {
	b := []byte{t.Bootloader, t.TEE, 0, 0, 0, 0, t.SNP, t.Microcode}
	if product == Turin {
		b = []byte{t.FMC, t.Bootloader, t.TEE, t.SNP, 0, 0, 0, t.Microcode}
	}
	copy(r.Bytes(f), b)
}
