package firecracker

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os/exec"

	"github.com/cloister/cloister/launcher/host/internal/jail"
	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// The names in a VM's folder. Firecracker is told them as they stand here, so
// they hold inside a jail and outside, and a long path cannot overflow a socket's.
const (
	apiName     = "api.sock"
	vsockName   = "vsock"
	kernelName  = "vmlinux"
	initrdName  = "initrd"
	diskName    = "root.disk"
	scratchName = "scratch.disk"
	stateName   = "state"
	memoryName  = "memory"
)

// guestCID can be the same for all: a VM's vsock is a socket in its own folder,
// and none of the host kernel's. It is also the port that the agent calls.
const guestCID = 3

// Start starts Firecracker.
func (VMM) Start(ctx context.Context, c vmm.Config) (_ vmm.Machine, err error) {
	program, jailer, err := vmm.FindFirecracker()
	if err != nil {
		return nil, err
	}
	dir, err := newFolder(c.TempDir)
	if err != nil {
		return nil, fmt.Errorf("make a folder for Firecracker: %w", err)
	}
	defer func() {
		if err != nil {
			dir.remove()
		}
	}()
	args := []string{"--api-sock", apiName, "--level", "Error"}
	cmd, root := exec.Command(program, args...), "root"
	cell := jail.Cell{User: jail.NewUser(), Devices: []string{vmm.KVMDevice}, Memory: c.MemoryLimit(), Jailer: jailer != ""}
	user := cmp.Or(cell.User, -1)
	if cell.Jailer {
		j := newChroot(jailer, program, dir.path)
		cmd, user, root = j.command(args), j.user, j.root()
	}
	cmd.Stdout = c.Console
	if cell.Folder, err = dir.enter(root); err != nil {
		return nil, err
	}
	// Another user could not get there by its path.
	cmd.Dir = dir.short(".")
	if err := dir.furnish(c, user); err != nil {
		return nil, err
	}
	listener, err := dir.listen(fmt.Sprintf("%s_%d", vsockName, guestCID), user)
	if err != nil {
		return nil, err
	}
	if err := dir.root.Chown(user, user); err != nil {
		return nil, err
	}
	// Only we and Firecracker can enter the folder, so whoever calls is the guest.
	// By then Firecracker has every file open, and the folder can go, unless the
	// guest is to be saved there.
	release := dir.remove
	if c.Template {
		release = func() {}
	}
	m := &machine{dir: dir, call: vmm.Expect(listener, func(net.Conn) bool { return true }, release)}
	if m.Process, err = vmm.Spawn("Firecracker", cmd, cell); err != nil {
		if m.call.Close(); jailer != "" {
			err = fmt.Errorf("%w: the jailer needs namespaces, and CLOISTER_JAILER=off does without it", err)
		}
		return nil, err
	}
	if err := m.configure(ctx, dir.short(apiName), c); err != nil {
		m.Kill()
		return nil, err
	}
	return m, nil
}

type machine struct {
	*vmm.Process
	dir  *folder
	call *vmm.Call
}

func (m *machine) Link() (net.Conn, error) { return m.call.Wait(m.Done()) }

func (m *machine) Kill() {
	m.Process.Kill()
	m.call.Close()
	m.dir.remove()
}
