package measure

import (
	"crypto/sha512"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// TDX predicts MRTD, RTMR1 and RTMR2 of a TDX guest. MRTD covers the firmware's
// code alone, RTMR1 the kernel, and RTMR2 the command line and the initrd.
// A register is nil if b names nothing that goes into it.
func TDX(b Boot) (Measurement, error) {
	fw, table, err := b.realFirmware()
	if err != nil {
		return Measurement{}, err
	}
	sections, err := fw.tdvfSections(table)
	if err != nil {
		return Measurement{}, b.firmwareError(err)
	}
	m := Measurement{Digest: mrtd(sections, b.TwoPass), RTMRs: make([][]byte, 3)}
	if b.Recorded != nil || b.Initrd != "" || b.Cmdline != "" {
		return b.withRTMRs(m.Digest, nil)
	}
	if b.Kernel != "" {
		m.RTMRs[1], err = b.rtmr1()
	}
	return m, err
}

type tdvfSection struct {
	gpa, size uint64
	added     bool   // its pages are added before launch, not accepted later
	measured  []byte // its contents, if they are measured
}

func (fw firmware) tdvfSections(table footer) ([]tdvfSection, error) {
	const mrExtend, pageAug = 1, 2
	records, err := fw.sections("TDVF", "TDVF", table.word(tdvfMetadataGUID), 32)
	if err != nil {
		return nil, err
	}
	var sections []tdvfSection
	var total, measured uint64
	for i, r := range records {
		offset, rawSize, attributes := uint64(le.Uint32(r)), uint64(le.Uint32(r[4:])), le.Uint32(r[28:])
		s := tdvfSection{gpa: le.Uint64(r[8:]), size: le.Uint64(r[16:]), added: attributes&pageAug == 0}
		if err := checkSection(s.gpa, s.size, &total); err != nil {
			return nil, fmt.Errorf("TDVF section %d %w", i, err)
		}
		if rawSize > s.size {
			return nil, fmt.Errorf("TDVF section %d has more data than memory", i)
		}
		if attributes&^(mrExtend|pageAug) != 0 || attributes == mrExtend|pageAug {
			return nil, fmt.Errorf("TDVF section %d has unknown attributes %#x", i, attributes)
		}
		if attributes&mrExtend != 0 {
			measured += s.size
			if rawSize != s.size || offset+s.size > uint64(len(fw)) || measured > uint64(len(fw)) {
				return nil, fmt.Errorf("TDVF section %d measures data that the file does not hold", i)
			}
			s.measured = fw[offset : offset+s.size]
		}
		sections = append(sections, s)
	}
	if measured == 0 {
		return nil, errors.New("TDVF metadata measures none of the firmware")
	}
	return sections, nil
}

// mrtd adds and extends one page at a time, which is upstream KVM's order,
// or else in two passes over each section.
func mrtd(sections []tdvfSection, twoPass bool) []byte {
	const chunk = 256
	h := sha512.New384()
	operation := func(name string, gpa uint64) {
		var block [128]byte
		copy(block[:], name)
		le.PutUint64(block[16:], gpa)
		h.Write(block[:])
	}
	for _, s := range sections {
		step := uint64(pageSize)
		if twoPass {
			step = s.size
		}
		for start := uint64(0); start < s.size; start += step {
			for at := start; s.added && at < start+step; at += pageSize {
				operation("MEM.PAGE.ADD", s.gpa+at)
			}
			for at := start; s.measured != nil && at < start+step; at += chunk {
				operation("MR.EXTEND", s.gpa+at)
				h.Write(s.measured[at : at+chunk])
			}
		}
	}
	return h.Sum(nil)
}

// Two events of OVMF's that never vary.
var (
	callingEvent   = sha384([]byte("Calling EFI Application from Boot Option"))
	separatorEvent = sha384(make([]byte, 4))
)

func (b Boot) rtmr1() ([]byte, error) {
	kernel, err := b.loadedKernel()
	if err != nil {
		return nil, err
	}
	return replay(kernel, callingEvent, separatorEvent,
		sha384([]byte("Exit Boot Services Invocation")),
		sha384([]byte("Exit Boot Services Returned with Success"))), nil
}

func (b Boot) withRTMRs(mrtd, rtmr0 []byte) (Measurement, error) {
	rtmr1, err := b.rtmr1()
	if err != nil {
		return Measurement{}, err
	}
	rtmr2, err := b.rtmr2()
	if err != nil {
		return Measurement{}, err
	}
	return Measurement{Digest: mrtd, RTMRs: [][]byte{rtmr0, rtmr1, rtmr2}}, nil
}

// rtmr2 replays the two events that the kernel's EFI stub logs.
func (b Boot) rtmr2() ([]byte, error) {
	initrd, err := b.require(initrdSHA384)
	if err != nil {
		return nil, err
	}
	if err := b.checkCmdline(); err != nil {
		return nil, err
	}
	// No vector says what firmware makes of these, so do not guess.
	if b.Cmdline == "" || strings.ContainsFunc(b.Cmdline, func(r rune) bool { return r > 0x7f }) {
		return nil, errors.New("the kernel command line must be ASCII, and not empty, to predict RTMR2 or PCR 9")
	}
	options := b.Cmdline + " initrd=initrd"
	if b.InitrdWordFirst {
		options = "initrd=initrd " + b.Cmdline
	}
	var utf16 []byte
	for _, c := range []byte(options + "\x00") {
		utf16 = append(utf16, c, 0)
	}
	return replay(sha384(utf16), initrd), nil
}

// replay returns a register's value after the events.
func replay(events ...[]byte) []byte {
	register := make([]byte, sha512.Size384)
	for _, e := range events {
		register = sha384(slices.Concat(register, e))
	}
	return register
}
