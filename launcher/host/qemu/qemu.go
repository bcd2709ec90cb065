// Package qemu starts one confined QEMU process for one VM.
package qemu

import (
	"context"
	"net"
	"os"
	"os/exec"

	"github.com/cloister/cloister/launcher/host/internal/vmm"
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
	process, err := spawn(ctx, cmd, c)
	if err != nil {
		link.close()
		return nil, err
	}
	return &machine{child: process, link: link}, nil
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
