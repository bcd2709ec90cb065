package measure

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
)

var le = binary.LittleEndian

// firmware is a whole firmware file: one or more whole pages that end at 4 GiB.
type firmware []byte

func (fw firmware) base() uint64 { return 1<<32 - uint64(len(fw)) }

func ofFirmware(use func(firmware) []byte) func(*io.SectionReader) ([]byte, error) {
	return func(r *io.SectionReader) ([]byte, error) {
		if r.Size() == 0 || r.Size()%pageSize != 0 {
			return nil, fmt.Errorf("size %d is not a whole number of pages", r.Size())
		}
		fw := make(firmware, r.Size())
		if _, err := io.ReadFull(r, fw); err != nil {
			return nil, err
		}
		return use(fw), nil
	}
}

// realFirmware reads the firmware of a real platform, and its footer table.
func (b Boot) realFirmware() (firmware, footer, error) {
	if b.Firmware == "" {
		return nil, nil, errors.New("no firmware given")
	}
	data, err := firmwareFile.read(b.Firmware, ofFirmware(func(fw firmware) []byte { return fw }))
	if err != nil {
		return nil, nil, err
	}
	fw := firmware(data)
	if b.Recorded != nil {
		want, err := b.require(firmwarePages)
		if err != nil {
			return nil, nil, err
		}
		if !bytes.Equal(want, fw.pagesDigest()) {
			return nil, nil, b.firmwareError(errors.New("does not match its recorded digest"))
		}
	}
	table, err := fw.footer()
	if err != nil {
		return nil, nil, b.firmwareError(err)
	}
	return fw, table, nil
}

func (b Boot) firmwareError(err error) error { return fmt.Errorf("firmware %s: %w", b.Firmware, err) }

// A guid is in EFI order: the first three groups are little-endian.
type guid [16]byte

func mustGUID(text string) guid {
	b, err := hex.DecodeString(strings.ReplaceAll(text, "-", ""))
	if err != nil {
		panic(err)
	}
	slices.Reverse(b[0:4])
	slices.Reverse(b[4:6])
	slices.Reverse(b[6:8])
	return guid(b)
}

var (
	footerGUID       = mustGUID("96b582de-1fb2-45f7-baea-a366c55a082d")
	apStartGUID      = mustGUID("00f771de-1a7e-4fcb-890e-68c77e2fb44e")
	hashesAreaGUID   = mustGUID("7255371f-3a3b-4b04-927b-1da6efa8d454")
	sevMetadataGUID  = mustGUID("dc886566-984a-4798-a75e-5585a7bf67cc")
	tdvfMetadataGUID = mustGUID("e47a6535-984a-4798-865e-4685a7bf8ec2")
)

// footer is OVMF's table of entries just below the reset vector.
type footer map[guid][]byte

func (fw firmware) footer() (footer, error) {
	rest := []byte(fw[:len(fw)-32])
	if !bytes.HasSuffix(rest, footerGUID[:]) {
		return nil, errors.New("no OVMF footer table")
	}
	_, rest, _, err := lastEntry(rest) // the table is itself laid out as an entry
	if err != nil {
		return nil, err
	}
	table := footer{}
	for len(rest) > 0 {
		id, data, before, err := lastEntry(rest)
		if err != nil {
			return nil, err
		}
		if _, twice := table[id]; twice {
			return nil, errors.New("footer table repeats an entry")
		}
		table[id], rest = data, before
	}
	return table, nil
}

// lastEntry splits "data, 16-bit length, GUID" off the end of b.
func lastEntry(b []byte) (id guid, data, before []byte, err error) {
	const trailer = 18
	if len(b) >= trailer {
		if n := int(le.Uint16(b[len(b)-trailer:])); n >= trailer && n <= len(b) {
			return guid(b[len(b)-16:]), b[len(b)-n : len(b)-trailer], b[:len(b)-n], nil
		}
	}
	return id, nil, nil, errors.New("footer table has an entry of impossible length")
}

// word returns the first 32 bits of an entry, or zero if there is none.
func (t footer) word(id guid) uint32 {
	if len(t[id]) < 4 {
		return 0
	}
	return le.Uint32(t[id])
}

// sections returns the records of the SEV or TDVF metadata, which share a
// header: magic, length, version, count. It starts distance bytes from the end.
func (fw firmware) sections(name, magic string, distance uint32, recordSize int) ([][]byte, error) {
	const header, maxSections = 16, 256
	if distance == 0 {
		return nil, fmt.Errorf("no %s metadata", name)
	}
	if distance < header || int64(distance) > int64(len(fw)) {
		return nil, fmt.Errorf("%s metadata lies outside the file", name)
	}
	m := fw[len(fw)-int(distance):]
	if string(m[:4]) != magic {
		return nil, fmt.Errorf("%s metadata does not start with %q", name, magic)
	}
	if v := le.Uint32(m[8:]); v != 1 {
		return nil, fmt.Errorf("%s metadata has unknown version %d", name, v)
	}
	length, count := int64(le.Uint32(m[4:])), int64(le.Uint32(m[12:]))
	end := header + count*int64(recordSize)
	if count == 0 || count > maxSections || end > length || length > int64(len(m)) {
		return nil, fmt.Errorf("%s metadata cannot hold %d sections", name, count)
	}
	return slices.Collect(slices.Chunk([]byte(m[header:end]), recordSize)), nil
}

// maxSectionMemory bounds the memory that all sections together describe, and
// so the time that hostile firmware can take. OVMF describes under 20 MiB.
const maxSectionMemory = 1 << 30

// checkSection validates a range of guest memory and adds its size to total.
func checkSection(gpa, size uint64, total *uint64) error {
	if gpa%pageSize != 0 || size%pageSize != 0 {
		return errors.New("is not page-aligned")
	}
	if size > maxSectionMemory-*total || gpa+size < gpa {
		return errors.New("describes too much memory")
	}
	*total += size
	return nil
}
