// Package qemu starts one confined QEMU process for one VM.
package qemu

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"

	"github.com/cloister/cloister/launcher/host/internal/vmm"
	"github.com/cloister/cloister/launcher/internal/cache"
)

// A VMM is QEMU, as a host.Local drives it.
type VMM struct{}

// Check reports why c cannot be started.
func (VMM) Check(c vmm.Config) error {
	if err := vmm.CheckHost(c.Memory); err != nil {
		return err
	}
	_, err := vmm.FindQEMU()
	return err
}

// Start starts QEMU.
func (VMM) Start(ctx context.Context, c vmm.Config) (vmm.Machine, error) {
	path, err := vmm.FindQEMU()
	if err != nil {
		return nil, err
	}
	link, err := newLink(c)
	if err != nil {
		return nil, err
	}
	defer func() { _ = link.file.Close() }()
	cmd := exec.Command(path, append(args(c), link.args(virtioOptions(c))...)...)
	cmd.ExtraFiles = []*os.File{link.file}
	if c.Scratch > 0 {
		disk, err := blankDisk(c.TempDir, c.Scratch)
		if err != nil {
			link.close()
			return nil, fmt.Errorf("make the scratch disk: %w", err)
		}
		defer disk.Discard()
		cmd.Args = append(cmd.Args, "-add-fd", "fd=4,set=4",
			"-blockdev", "driver=file,node-name=scratch,locking=off,cache.no-flush=on,discard=unmap,filename=/dev/fdset/4",
			// By default a full disk would pause the guest for ever.
			"-device", "virtio-blk-pci,drive=scratch,werror=report"+virtioOptions(c))
		cmd.ExtraFiles = append(cmd.ExtraFiles, disk.File)
	}
	process, err := spawn(ctx, cmd, c)
	if err != nil {
		link.close()
		return nil, err
	}
	return &machine{child: process, link: link}, nil
}

// blankDisk makes a sparse file that has no name, and so goes with its last user.
func blankDisk(dir string, size int64) (*cache.File, error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	disk, err := cache.Create(dir, 0o600)
	if err != nil {
		return nil, err
	}
	if err := disk.Truncate(size); err != nil {
		disk.Discard()
		return nil, err
	}
	return disk, nil
}

type machine struct {
	*child
	link *link
}

func (m *machine) Link() (net.Conn, error) { return m.link.connect(m.Done()) }

func (m *machine) Kill() {
	m.child.Kill()
	m.link.close()
}
