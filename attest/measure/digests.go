package measure

import (
	"crypto/sha256"
	"crypto/sha512"
	"encoding/hex"
	"fmt"
	"hash"
	"io"
	"os"
)

// Digests is all that a prediction needs from the boot files, in hex. A field
// is empty when there is no such file. See [Boot.Recorded].
type Digests struct {
	// FirmwarePages is the SNP launch digest after the firmware's own pages.
	FirmwarePages      string `json:"firmware_pages,omitempty"`
	SimulatedMRTD      string `json:"simulated_mrtd,omitempty"`
	KernelSHA256       string `json:"kernel_sha256,omitempty"`
	KernelAuthenticode string `json:"kernel_authenticode,omitempty"`
	InitrdSHA256       string `json:"initrd_sha256,omitempty"`
	InitrdSHA384       string `json:"initrd_sha384,omitempty"`
}

// Hash reads the files that b names and returns their digests for every
// platform. It skips empty paths, and ignores b's other fields.
func Hash(b Boot) (Digests, error) {
	var d Digests
	b.Recorded = nil
	for _, p := range parts {
		sum, err := b.digest(p)
		if err != nil {
			return Digests{}, err
		}
		*p.field(&d) = hex.EncodeToString(sum)
	}
	return d, nil
}

// A part is one field of Digests, and the way to compute it from a file.
type part struct {
	file  bootFile
	size  int
	field func(*Digests) *string
	sum   func(*io.SectionReader) ([]byte, error)
}

type bootFile struct {
	name  string
	limit int64
	path  func(Boot) string
}

var (
	// x86 maps firmware into the last 16 MiB below 4 GiB, and QEMU hands over
	// kernel and initrd with 32-bit sizes.
	firmwareFile = bootFile{"firmware", 16 << 20, func(b Boot) string { return b.Firmware }}
	kernelFile   = bootFile{"kernel", 1<<32 - 1, func(b Boot) string { return b.Kernel }}
	initrdFile   = bootFile{"initrd", 1<<32 - 1, func(b Boot) string { return b.Initrd }}

	firmwarePages      = part{firmwareFile, 48, func(d *Digests) *string { return &d.FirmwarePages }, ofFirmware(firmware.pagesDigest)}
	simulatedMRTD      = part{firmwareFile, 48, func(d *Digests) *string { return &d.SimulatedMRTD }, ofFirmware(firmware.simulatedMRTD)}
	kernelSHA256       = part{kernelFile, 32, func(d *Digests) *string { return &d.KernelSHA256 }, whole(sha256.New)}
	kernelAuthenticode = part{kernelFile, 48, func(d *Digests) *string { return &d.KernelAuthenticode }, authenticode}
	initrdSHA256       = part{initrdFile, 32, func(d *Digests) *string { return &d.InitrdSHA256 }, whole(sha256.New)}
	initrdSHA384       = part{initrdFile, 48, func(d *Digests) *string { return &d.InitrdSHA384 }, whole(sha512.New384)}

	parts = []part{firmwarePages, simulatedMRTD, kernelSHA256, kernelAuthenticode, initrdSHA256, initrdSHA384}
)

// digest returns p from the record or from the file, or nil if b has no such file.
func (b Boot) digest(p part) ([]byte, error) {
	path := p.file.path(b)
	if b.Recorded == nil {
		if path == "" {
			return nil, nil
		}
		return p.file.read(path, p.sum)
	}
	text := *p.field(b.Recorded)
	if text == "" && path == "" {
		return nil, nil
	}
	sum, err := hex.DecodeString(text)
	if err != nil || len(sum) != p.size {
		return nil, fmt.Errorf("the recorded %s digest is not %d bytes of hex", p.file.name, p.size)
	}
	return sum, nil
}

// require is digest for a file that the platform cannot do without.
func (b Boot) require(p part) ([]byte, error) {
	sum, err := b.digest(p)
	if err == nil && sum == nil {
		err = fmt.Errorf("no %s given", p.file.name)
	}
	return sum, err
}

func (k bootFile) read(path string, use func(*io.SectionReader) ([]byte, error)) ([]byte, error) {
	// Look first: opening a FIFO would block.
	info, err := os.Stat(path)
	switch {
	case err != nil:
		return nil, fmt.Errorf("%s: %w", k.name, err)
	case !info.Mode().IsRegular():
		return nil, fmt.Errorf("%s %s: not a regular file", k.name, path)
	case info.Size() > k.limit:
		return nil, fmt.Errorf("%s %s: larger than %d bytes", k.name, path, k.limit)
	}
	f, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", k.name, err)
	}
	defer func() { _ = f.Close() }()
	out, err := use(io.NewSectionReader(f, 0, info.Size()))
	if err != nil {
		return nil, fmt.Errorf("%s %s: %w", k.name, path, err)
	}
	return out, nil
}

func whole(newHash func() hash.Hash) func(*io.SectionReader) ([]byte, error) {
	return func(r *io.SectionReader) ([]byte, error) {
		h := newHash()
		if _, err := io.CopyN(h, r, r.Size()); err != nil {
			return nil, err
		}
		return h.Sum(nil), nil
	}
}

func sha384(data []byte) []byte {
	sum := sha512.Sum384(data)
	return sum[:]
}
