package measure

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
)

// loadedKernel returns the Authenticode hash of the kernel as the firmware gets it.
func (b Boot) loadedKernel() ([]byte, error) {
	if b.PatchedForMemory == 0 {
		return b.require(kernelAuthenticode)
	}
	if b.Recorded != nil || b.Kernel == "" || b.Initrd == "" {
		return nil, errors.New("a patched header is predicted only from a kernel's and an initrd's files")
	}
	initrd, err := os.Stat(b.Initrd)
	if err != nil {
		return nil, fmt.Errorf("initrd: %w", err)
	}
	return kernelFile.read(b.Kernel, func(r *io.SectionReader) ([]byte, error) {
		header, err := b.patchedHeader(r, initrd.Size())
		if err != nil {
			return nil, err
		}
		return authenticode(io.NewSectionReader(overlay{header, r}, 0, r.Size()))
	})
}

// patchedHeader fills in the Linux setup header as QEMU's x86_load_linux does.
func (b Boot) patchedHeader(kernel io.ReaderAt, initrdSize int64) ([]byte, error) {
	const acpiData, canLoadAbove4G = 0x28000, 2
	h := make([]byte, 0x238)
	if _, err := kernel.ReadAt(h, 0); err != nil || string(h[0x202:0x206]) != "HdrS" || le.Uint16(h[0x206:]) < 0x20c || h[0x236]&canLoadAbove4G == 0 {
		return nil, errors.New("not a 64-bit kernel with boot protocol 2.12 or later")
	}
	if strings.Contains(b.Cmdline, "vga=") {
		return nil, errors.New("its patched header is not predicted for a command line with vga=")
	}
	low := b.PatchedForMemory
	if low >= 0xb000_0000 {
		low = 0x8000_0000 // q35 moves the rest above 4 GiB
	}
	initrdAt := (low - acpiData - 1 - initrdSize) &^ (pageSize - 1)
	if initrdAt <= 0 {
		return nil, fmt.Errorf("the initrd does not fit in %d bytes of memory", b.PatchedForMemory)
	}
	h[0x210] = 0xb0                             // type_of_loader
	h[0x211] |= 0x80                            // CAN_USE_HEAP
	le.PutUint32(h[0x218:], uint32(initrdAt))   // ramdisk_image
	le.PutUint32(h[0x21c:], uint32(initrdSize)) // ramdisk_size
	le.PutUint16(h[0x224:], 0xfe00)             // heap_end_ptr
	le.PutUint32(h[0x228:], 0x20000)            // cmd_line_ptr
	return h, nil
}

// An overlay is a file whose start has been replaced.
type overlay struct {
	start []byte
	file  io.ReaderAt
}

func (o overlay) ReadAt(p []byte, at int64) (int, error) {
	n, err := o.file.ReadAt(p, at)
	if at < int64(len(o.start)) {
		copy(p[:n], o.start[at:])
	}
	return n, err
}
