package firecracker

import (
	"bufio"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/klauspost/compress/zstd"
)

const maxKernel = 512 << 20

// extractELF writes the kernel that a bzImage holds, since Firecracker boots only
// that. It is done for each VM, from the very file that is measured: a cached copy
// could come to differ from it, and no evidence would show that.
func extractELF(w io.Writer, bzImage *os.File) error {
	var header [0x250]byte
	if _, err := bzImage.ReadAt(header[:], 0); err != nil || string(header[0x202:0x206]) != "HdrS" {
		return errors.New("it is not a bzImage")
	}
	le := binary.LittleEndian
	start := (int64(header[0x1f1])+1)*512 + int64(le.Uint32(header[0x248:]))
	// The payload ends with its unpacked size.
	length := int64(le.Uint32(header[0x24c:])) - 4
	var trailer [4]byte
	if _, err := bzImage.ReadAt(trailer[:], start+length); err != nil || length <= 0 {
		return errors.New("it is cut short")
	}
	size := int64(le.Uint32(trailer[:]))
	if size > maxKernel {
		return fmt.Errorf("it unpacks to %d bytes, and the limit is %d", size, maxKernel)
	}
	z, err := zstd.NewReader(io.NewSectionReader(bzImage, start, length))
	if err != nil {
		return err
	}
	defer z.Close()
	r := bufio.NewReader(z)
	magic, err := r.Peek(len(elf.ELFMAG))
	if err != nil {
		return fmt.Errorf("unpack it with zstd: %w", err)
	}
	if string(magic) != elf.ELFMAG {
		return errors.New("it holds no ELF kernel")
	}
	n, err := io.Copy(w, io.LimitReader(r, size+1))
	if err != nil {
		return fmt.Errorf("unpack it with zstd: %w", err)
	}
	if n != size {
		return fmt.Errorf("it does not unpack to the %d bytes that it declares", size)
	}
	return nil
}
