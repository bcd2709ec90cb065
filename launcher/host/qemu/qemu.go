// Package qemu starts one confined QEMU process for one VM.
package qemu

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"sync/atomic"

	"github.com/cloister/cloister/launcher/host/internal/swtpm"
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
func (VMM) Start(ctx context.Context, c vmm.Config) (_ vmm.Machine, err error) {
	path, err := vmm.FindQEMU()
	if err != nil {
		return nil, err
	}
	// To ask is to start QEMU once more, which most runs can do without.
	var version vmm.Version
	if emulatesSeveralCPUs(c) {
		if version, err = askVersion(ctx, path); err != nil {
			return nil, err
		}
	}
	m := &machine{watched: make(chan struct{}), encrypted: c.Platform.Confidential()}
	if m.link, err = newLink(c); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			m.Kill()
		}
	}()
	cmd := &command{Cmd: exec.Command(path), cell: cellFor(c)}
	defer cmd.closeFiles()
	cmd.pass(m.link.file)
	if c, err = cmd.passFiles(c); err != nil {
		return nil, err
	}
	if m.monitor, err = addMonitor(cmd); err != nil {
		return nil, err
	}
	if c.Template || c.From != nil {
		if err := m.addSnapshots(cmd, c); err != nil {
			return nil, err
		}
	}
	if c.Console != nil {
		cmd.Stdout = c.Console
		cmd.add("-serial", "stdio")
	}
	cmd.add(args(c, version)...)
	cmd.add(m.link.args(virtioOptions(c))...)
	if m.tpm, err = addTPM(ctx, cmd, c); err != nil {
		return nil, err
	}
	if m.Process, err = vmm.Spawn("QEMU", cmd.Cmd, cmd.cell); err != nil {
		return nil, err
	}
	// While we hold QEMU's ends of the sockets, its exit would go unnoticed.
	if cmd.closeFiles(); c.From != nil {
		if err := m.load(ctx, c.From.State); err != nil {
			return nil, cmp.Or(context.Cause(ctx), m.Process.Failure(), err)
		}
	}
	go m.watch()
	return m, nil
}

func askVersion(ctx context.Context, qemu string) (vmm.Version, error) {
	out, err := exec.CommandContext(ctx, qemu, "-version").Output()
	if err != nil {
		return vmm.Version{}, fmt.Errorf("ask %s for its version: %w", qemu, err)
	}
	return vmm.ParseVersion(string(out)), nil
}

// addSnapshots gives QEMU the guest's memory as its standard input.
func (m *machine) addSnapshots(cmd *command, c vmm.Config) (err error) {
	if c.From != nil {
		cmd.Stdin = c.From.Memory
		cmd.add("-incoming", "defer")
	} else if m.memory, err = vmm.MemoryFile("guest", c.Memory); err == nil {
		cmd.Stdin = m.memory
	} else {
		return err
	}
	cmd.cell.MemoryOnStdin = true
	return nil
}

// A machine is QEMU, with its TPM if the platform has one.
type machine struct {
	*vmm.Process
	tpm     *swtpm.TPM
	link    *link
	monitor *monitor
	// encrypted says that the guest's registers and memory cannot be read.
	encrypted bool
	// Only a template has a memory. While it is saving, its guest is meant to stop.
	memory *os.File
	saving atomic.Bool
	// stop is set, if at all, before watched is closed.
	watched chan struct{}
	stop    error
}

func (m *machine) Link() (net.Conn, error) { return m.link.connect(m.Done()) }

func (m *machine) Kill() {
	if m.Process != nil {
		m.Process.Kill()
	}
	if m.tpm != nil {
		m.tpm.Kill()
	}
	if m.monitor != nil {
		_, _ = m.monitor.conn.Close(), m.memory.Close()
	}
	m.link.close()
}
