package measure

import (
	"cmp"
	"crypto/sha256"
	"crypto/sha512"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// SNP predicts the launch digest of an SEV-SNP guest. The digest does not cover
// the guest policy: a guest with debugging allowed has the same one.
func SNP(b Boot) (Measurement, error) {
	fw, table, err := b.realFirmware()
	if err != nil {
		return Measurement{}, err
	}
	layout, err := fw.sevLayout(table)
	if err != nil {
		return Measurement{}, b.firmwareError(err)
	}
	return layout.measure(b, fw.pagesDigest())
}

// KernelHashes returns what QEMU writes, and at which address, so that the
// firmware can check kernel, initrd and command line. Loading it there tests the
// firmware without hardware.
func KernelHashes(b Boot) (address uint64, table []byte, err error) {
	fw, footer, err := b.realFirmware()
	if err != nil {
		return 0, nil, err
	}
	layout, err := fw.sevLayout(footer)
	if err != nil {
		return 0, nil, b.firmwareError(err)
	}
	page, err := layout.hashesPage(b)
	if page == nil {
		return 0, nil, cmp.Or(err, errors.New("no kernel given"))
	}
	return layout.hashesGPA, page[layout.hashesGPA%pageSize:], nil
}

// launchDigest is the running digest of SNP_LAUNCH_UPDATE (AMD document 56860).
type launchDigest [48]byte

type pageType byte

const (
	pageNormal  pageType = 1
	pageVMSA    pageType = 2
	pageZero    pageType = 3
	pageSecrets pageType = 5
	pageCPUID   pageType = 6
)

// add folds in one PAGE_INFO. Only normal and VMSA pages have contents.
func (ld *launchDigest) add(t pageType, gpa uint64, contents []byte) {
	var info [0x70]byte
	copy(info[:], ld[:])
	if contents != nil {
		copy(info[0x30:], sha384(contents))
	}
	le.PutUint16(info[0x60:], uint16(len(info)))
	info[0x62] = byte(t)
	le.PutUint64(info[0x68:], gpa)
	*ld = sha512.Sum384(info[:])
}

func (fw firmware) pagesDigest() []byte {
	var ld launchDigest
	for at := 0; at < len(fw); at += pageSize {
		ld.add(pageNormal, fw.base()+uint64(at), fw[at:at+pageSize])
	}
	return ld[:]
}

// sevLayout is what the firmware asks the VMM to set up before launch.
type sevLayout struct {
	sections  []sevSection
	apStart   uint32 // where every vCPU but the first starts
	hashesGPA uint64
}

type sevSection struct {
	gpa, size uint64
	kind      uint32
}

const (
	sectionMemory  = 1
	sectionSecrets = 2
	sectionCPUID   = 3
	sectionSVSM    = 4
	sectionHashes  = 0x10
)

func (fw firmware) sevLayout(table footer) (sevLayout, error) {
	records, err := fw.sections("SEV", "ASEV", table.word(sevMetadataGUID), 12)
	if err != nil {
		return sevLayout{}, err
	}
	l := sevLayout{apStart: table.word(apStartGUID), hashesGPA: uint64(table.word(hashesAreaGUID))}
	if l.apStart == 0 {
		return sevLayout{}, errors.New("no start address for further vCPUs")
	}
	var total uint64
	for i, r := range records {
		s := sevSection{uint64(le.Uint32(r)), uint64(le.Uint32(r[4:])), le.Uint32(r[8:])}
		if err := checkSection(s.gpa, s.size, &total); err != nil {
			return sevLayout{}, fmt.Errorf("SEV section %d %w", i, err)
		}
		switch s.kind {
		case sectionMemory, sectionSVSM, sectionHashes:
		case sectionSecrets, sectionCPUID:
			if s.size != pageSize {
				return sevLayout{}, fmt.Errorf("SEV section %d is not one page", i)
			}
		default:
			return sevLayout{}, fmt.Errorf("SEV section %d has unknown kind %#x", i, s.kind)
		}
		l.sections = append(l.sections, s)
	}
	return l, nil
}

// measure continues a launch digest that already covers the firmware's pages.
func (l sevLayout) measure(b Boot, afterFirmware []byte) (Measurement, error) {
	const maxCPUs, vmsaGPA = 4096, 0xffff_ffff_f000
	if b.CPUs < 1 || b.CPUs > maxCPUs {
		return Measurement{}, fmt.Errorf("%d vCPUs: want 1 to %d", b.CPUs, maxCPUs)
	}
	signature, ok := cpuSignatures[cmp.Or(b.CPUType, "EPYC-v4")]
	if !ok {
		known := strings.Join(slices.Sorted(maps.Keys(cpuSignatures)), ", ")
		return Measurement{}, fmt.Errorf("unknown CPU type %q: want one of %s", b.CPUType, known)
	}
	features := cmp.Or(b.GuestFeatures, 1)
	if features&1 == 0 {
		return Measurement{}, fmt.Errorf("guest features %#x lack bit 0, SNP itself", features)
	}
	hashes, err := l.hashesPage(b)
	if err != nil {
		return Measurement{}, err
	}

	ld := launchDigest(afterFirmware)
	for _, s := range l.sections {
		switch {
		case s.kind == sectionSecrets:
			ld.add(pageSecrets, s.gpa, nil)
		case s.kind == sectionCPUID:
			ld.add(pageCPUID, s.gpa, nil)
		case s.kind == sectionHashes && hashes != nil:
			ld.add(pageNormal, s.gpa, hashes)
		default:
			for at := uint64(0); at < s.size; at += pageSize {
				ld.add(pageZero, s.gpa+at, nil)
			}
		}
	}
	ld.add(pageVMSA, vmsaGPA, vmsa(0xffff_fff0, signature, features))
	other := vmsa(l.apStart, signature, features)
	for range b.CPUs - 1 {
		ld.add(pageVMSA, vmsaGPA, other)
	}
	return Measurement{Digest: ld[:]}, nil
}

var (
	hashesTableGUID = mustGUID("9438d606-4f22-4cc9-b479-a793d411fd21")
	cmdlineGUID     = mustGUID("97d02dd8-bd20-4c94-aa78-e7714d36ab2a")
	initrdGUID      = mustGUID("44baf731-3a2f-4bd7-9af1-41e29169781d")
	kernelGUID      = mustGUID("4de79437-abd2-427f-b835-d5b172d2045b")
)

// hashesPage returns the page through which the firmware learns the hashes of
// kernel, initrd and command line, or nil if b has no kernel.
func (l sevLayout) hashesPage(b Boot) ([]byte, error) {
	if err := b.checkCmdline(); err != nil {
		return nil, err
	}
	kernel, err := b.digest(kernelSHA256)
	if err != nil {
		return nil, err
	}
	initrd, err := b.digest(initrdSHA256)
	if err != nil {
		return nil, err
	}
	if kernel == nil {
		if initrd != nil || b.Cmdline != "" {
			return nil, errors.New("no kernel given: an initrd or command line is measured only with one")
		}
		return nil, nil
	}
	if initrd == nil {
		initrd = sha256.New().Sum(nil)
	}
	cmdline := sha256.Sum256([]byte(b.Cmdline + "\x00"))

	const entrySize, tableSize, paddedSize = 50, 168, 176
	table := le.AppendUint16(slices.Clone(hashesTableGUID[:]), tableSize)
	table = append(le.AppendUint16(append(table, cmdlineGUID[:]...), entrySize), cmdline[:]...)
	table = append(le.AppendUint16(append(table, initrdGUID[:]...), entrySize), initrd...)
	table = append(le.AppendUint16(append(table, kernelGUID[:]...), entrySize), kernel...)

	var page []byte
	offset := l.hashesGPA % pageSize
	for _, s := range l.sections {
		if s.kind != sectionHashes {
			continue
		}
		if s.size != pageSize || s.gpa != l.hashesGPA-offset || offset+paddedSize > pageSize {
			return nil, b.firmwareError(errors.New("the kernel-hashes section is not the one page that holds the hashes area"))
		}
		page = make([]byte, pageSize)
		copy(page[offset:], table)
	}
	if page == nil {
		return nil, b.firmwareError(errors.New("no kernel-hashes section, so it cannot measure a kernel: use an AmdSev build of OVMF"))
	}
	return page, nil
}

// cpuSignatures holds CPUID leaf 1 EAX for each of QEMU's models.
var cpuSignatures = map[string]uint64{
	"EPYC-v4":    0x800f12,
	"EPYC-Rome":  0x830f10,
	"EPYC-Milan": 0xa00f11,
	"EPYC-Genoa": 0xa10f10,
	"EPYC-Turin": 0xb00f00,
}

// vmsa returns a vCPU's state at reset, as KVM and QEMU set it.
func vmsa(start uint32, signature, features uint64) []byte {
	page := make([]byte, pageSize)
	// ES, CS, SS, DS, FS, GS, GDTR, LDTR, IDTR, TR
	for i, attributes := range []uint16{0x93, 0x9b, 0x93, 0x93, 0x93, 0x93, 0, 0x82, 0, 0x8b} {
		le.PutUint16(page[16*i+2:], attributes)
		le.PutUint32(page[16*i+4:], 0xffff)
	}
	le.PutUint16(page[0x10:], 0xf000)                   // CS selector
	le.PutUint64(page[0x18:], uint64(start&0xffff0000)) // CS base
	le.PutUint64(page[0xd0:], 0x1000)                   // EFER
	le.PutUint64(page[0x148:], 0x40)                    // CR4
	le.PutUint64(page[0x158:], 0x10)                    // CR0
	le.PutUint64(page[0x160:], 0x400)                   // DR7
	le.PutUint64(page[0x168:], 0xffff0ff0)              // DR6
	le.PutUint64(page[0x170:], 2)                       // RFLAGS
	le.PutUint64(page[0x178:], uint64(start&0xffff))    // RIP
	le.PutUint64(page[0x268:], 0x0007040600070406)      // G_PAT
	le.PutUint64(page[0x310:], signature)               // RDX
	le.PutUint64(page[0x3b0:], features)                // SEV_FEATURES
	le.PutUint64(page[0x3e8:], 1)                       // XCR0
	le.PutUint32(page[0x408:], 0x1f80)                  // MXCSR
	le.PutUint16(page[0x410:], 0x37f)                   // x87 FCW
	return page
}
