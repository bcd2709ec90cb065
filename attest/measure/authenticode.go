package measure

import (
	"cmp"
	"crypto/sha512"
	"errors"
	"fmt"
	"io"
	"slices"
)

type span struct{ start, end int64 }

// authenticode returns the SHA-384 by which UEFI firmware measures a PE32+ file.
func authenticode(r *io.SectionReader) ([]byte, error) {
	spans, err := authenticodeSpans(r)
	if err != nil {
		return nil, fmt.Errorf("not a kernel with an EFI stub: %w", err)
	}
	// Implementations disagree on how to pad other sizes.
	if r.Size()%8 != 0 {
		return nil, fmt.Errorf("size %d is not a multiple of 8, so its Authenticode hash is ambiguous", r.Size())
	}
	h := sha512.New384()
	for _, s := range spans {
		if _, err := io.CopyN(h, io.NewSectionReader(r, s.start, s.end-s.start), s.end-s.start); err != nil {
			return nil, err
		}
	}
	return h.Sum(nil), nil
}

// authenticodeSpans lists what is hashed: all but the checksum, the
// certificates and the directory entry that points at them.
func authenticodeSpans(r *io.SectionReader) ([]span, error) {
	const (
		optional    = 24 // offsets from the PE signature
		checksum    = optional + 64
		directories = optional + 108
		certEntry   = optional + 144
		fixedSize   = certEntry + 8
		sectionSize = 40
	)
	var dos [0x40]byte
	if _, err := r.ReadAt(dos[:], 0); err != nil || string(dos[:2]) != "MZ" {
		return nil, errors.New("no MZ header")
	}
	pe := int64(le.Uint32(dos[0x3c:]))
	var h [fixedSize]byte
	if _, err := r.ReadAt(h[:], pe); err != nil || string(h[:4]) != "PE\x00\x00" || le.Uint16(h[optional:]) != 0x20b {
		return nil, errors.New("no PE32+ header")
	}
	tableAt := pe + optional + int64(le.Uint16(h[20:]))
	if tableAt < pe+fixedSize || le.Uint32(h[directories:]) < 5 {
		return nil, errors.New("no certificate directory")
	}
	table := make([]byte, sectionSize*int(le.Uint16(h[6:])))
	headers := int64(le.Uint32(h[optional+60:]))
	if headers > r.Size() || tableAt+int64(len(table)) > headers {
		return nil, errors.New("headers do not fit")
	}
	if _, err := r.ReadAt(table, tableAt); err != nil {
		return nil, fmt.Errorf("section table: %w", err)
	}

	var sections []span
	hashed, end := headers, r.Size()-int64(le.Uint32(h[certEntry+4:]))
	for s := range slices.Chunk(table, sectionSize) {
		size, start := int64(le.Uint32(s[16:])), int64(le.Uint32(s[20:]))
		if size == 0 {
			continue
		}
		if start+size > r.Size() {
			return nil, errors.New("a section lies outside the file")
		}
		sections = append(sections, span{start, start + size})
		hashed += size
	}
	if hashed > end {
		return nil, errors.New("sections and certificates are larger than the file")
	}
	slices.SortStableFunc(sections, func(a, b span) int { return cmp.Compare(a.start, b.start) })
	before := []span{{0, pe + checksum}, {pe + checksum + 4, pe + certEntry}, {pe + fixedSize, headers}}
	return slices.Concat(before, sections, []span{{hashed, end}}), nil
}
