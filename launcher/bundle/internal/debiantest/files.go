package debiantest

import (
	"archive/tar"
	"bytes"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
)

// Package describes a .deb file.
type Package struct {
	Name, Version string
	// Fields holds further lines of its index entry.
	Fields string
	// Files maps paths to contents. A path that ends in a slash is a folder,
	// "-> target" is a symbolic link, and "=> target" a hard link.
	Files map[string]string
}

// Deb returns the package's file.
func (p Package) Deb(t testing.TB) []byte {
	var data bytes.Buffer
	w := tar.NewWriter(&data)
	for _, name := range slices.Sorted(maps.Keys(p.Files)) {
		text := p.Files[name]
		h := &tar.Header{Name: "./" + name, Mode: 0o4755}
		if target, ok := strings.CutPrefix(text, "-> "); ok {
			h.Typeflag, h.Linkname, text = tar.TypeSymlink, target, ""
		} else if target, ok := strings.CutPrefix(text, "=> "); ok {
			h.Typeflag, h.Linkname, text = tar.TypeLink, "./"+target, ""
		}
		h.Size = int64(len(text))
		Must(t, w.WriteHeader(h))
		_, err := w.Write([]byte(text))
		Must(t, err)
	}
	Must(t, w.Close())
	deb := []byte("!<arch>\n")
	for _, m := range [][2]string{{"debian-binary", "2.0\n"}, {"_id", p.Name + p.Version}, {"data.tar.xz", string(XZ(t, data.Bytes()))}} {
		deb = fmt.Appendf(deb, "%-16s%-12d%-6d%-6d%-8d%-10d`\n%s%s", m[0], 0, 0, 0, 644, len(m[1]), m[1], "\n"[:len(m[1])%2])
	}
	return deb
}

var compressed sync.Map

// XZ compresses data.
func XZ(t testing.TB, data []byte) []byte {
	if out, ok := compressed.Load(string(data)); ok {
		return out.([]byte)
	}
	cmd := exec.Command("xz", "-0", "-T1")
	cmd.Stdin = bytes.NewReader(data)
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("xz, from the package xz-utils: %v", err)
	}
	compressed.Store(string(data), out)
	return out
}

// Object returns an x86-64 ELF file with one section, .modinfo. It passes for a
// kernel module, and for a static program.
func Object(t testing.TB, modinfo string) []byte {
	const names, tables = "\x00.modinfo\x00", 64 * 4
	var b bytes.Buffer
	Must(t, binary.Write(&b, binary.LittleEndian, struct {
		elf.Header64
		Sections [3]elf.Section64
	}{
		elf.Header64{
			Ident: [16]byte{0x7f, 'E', 'L', 'F', 2, 1, 1}, Type: uint16(elf.ET_EXEC), Machine: uint16(elf.EM_X86_64),
			Version: 1, Entry: 0x400000, Shoff: 64, Ehsize: 64, Shentsize: 64, Shnum: 3, Shstrndx: 1,
		},
		[3]elf.Section64{
			1: {Type: uint32(elf.SHT_STRTAB), Off: tables, Size: uint64(len(names))},
			2: {Name: 1, Type: uint32(elf.SHT_PROGBITS), Off: uint64(tables + len(names)), Size: uint64(len(modinfo))},
		},
	}))
	return append(b.Bytes(), names+modinfo...)
}
