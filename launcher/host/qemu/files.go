package qemu

import (
	"fmt"
	"io"
	"os"
	"os/exec"

	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/launcher/host/internal/jail"
	"github.com/cloister/cloister/launcher/host/internal/vmm"
	"github.com/cloister/cloister/launcher/internal/cache"
)

// A command is QEMU before it starts.
type command struct {
	*exec.Cmd
	cell jail.Cell
}

// cellFor allows what QEMU opens by name. All else is passed to it.
func cellFor(c vmm.Config) jail.Cell {
	cell := jail.Cell{User: jail.NewUser(), Memory: c.MemoryLimit()}
	if c.Accel == vmm.KVM {
		cell.Devices = []string{vmm.KVMDevice}
	}
	p := vmm.Platforms[c.Platform]
	if cell.Devices = append(cell.Devices, p.Devices...); p.QuoteService {
		cell.Socket = vmm.QuoteSocket()
	}
	return cell
}

func (cmd *command) add(args ...string) { cmd.Args = append(cmd.Args, args...) }

// pass takes over f, and returns the descriptor that QEMU will know it by.
func (cmd *command) pass(f *os.File) int {
	cmd.ExtraFiles = append(cmd.ExtraFiles, f)
	return 2 + len(cmd.ExtraFiles)
}

// passDisk returns a name which QEMU takes to mean f itself.
func (cmd *command) passDisk(f *os.File, set int) string {
	cmd.add("-add-fd", fmt.Sprintf("fd=%d,set=%d", cmd.pass(f), set))
	return diskName(set)
}

func diskName(set int) string { return fmt.Sprintf("/dev/fdset/%d", set) }

const rootSet, scratchSet = 1, 2

func (cmd *command) closeFiles() {
	for _, f := range cmd.ExtraFiles {
		_ = f.Close()
	}
}

// passFiles opens c's files, and returns c with the names that QEMU knows them by.
func (cmd *command) passFiles(c vmm.Config) (vmm.Config, error) {
	boot := []*string{&c.Firmware}
	if c.From == nil {
		boot = append(boot, &c.Kernel, &c.Initrd)
	}
	for _, path := range boot {
		f, err := openForAll(*path)
		if err != nil {
			return c, err
		}
		*path = fmt.Sprint("/proc/self/fd/", cmd.pass(f))
		cmd.cell.Read = append(cmd.cell.Read, f)
	}
	if c.Template {
		return c, nil
	}
	root, err := cache.Hold(c.RootDisk) // for as long as QEMU runs
	if err != nil {
		return c, err
	}
	if c.RootDisk = cmd.passDisk(root, rootSet); c.Scratch > 0 {
		scratch, err := blankDisk(c.TempDir, c.Scratch)
		if err != nil {
			return c, fmt.Errorf("make the scratch disk: %w", err)
		}
		cmd.passDisk(scratch, scratchSet)
	}
	return c, nil
}

// openForAll returns a file that any user can open again, which may be a copy.
func openForAll(path string) (*os.File, error) {
	f, err := cache.Hold(path)
	if err != nil {
		return nil, err
	}
	if info, err := f.Stat(); err == nil && info.Mode()&0o004 != 0 {
		return f, nil
	}
	defer func() { _ = f.Close() }()
	public, err := vmm.MemoryFile("boot", 0)
	if err != nil {
		return nil, err
	}
	if _, err := io.Copy(public, f); err != nil {
		_ = public.Close()
		return nil, err
	}
	return public, nil
}

// blankDisk makes a sparse file that has no name, and so goes with its last user.
func blankDisk(dir string, size int64) (*os.File, error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	disk, err := atomicfile.Create(dir, 0o600)
	if err != nil {
		return nil, err
	}
	defer disk.Discard()
	if err := disk.Truncate(size); err != nil {
		return nil, err
	}
	return vmm.Dup(disk.File)
}
