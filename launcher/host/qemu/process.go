package qemu

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"time"
)

// A Process is a running QEMU.
type Process struct {
	// Link is the other end of the guest's serial port.
	Link net.Conn

	cmd    *exec.Cmd
	stderr head
	done   chan struct{} // closed once cmd is reaped
}

// Check reports why QEMU could not start a VM with that much memory.
func Check(memory int64) error {
	if err := checkHost(memory); err != nil {
		return err
	}
	_, err := find()
	return err
}

func find() (string, error) {
	name := cmp.Or(os.Getenv("CLOISTER_QEMU"), "qemu-system-x86_64")
	path, err := exec.LookPath(name)
	if err != nil {
		return "", fmt.Errorf("QEMU (%s) was not found: install it with \"sudo apt-get install qemu-system-x86\", or set CLOISTER_QEMU to its path", name)
	}
	return path, nil
}

// Start starts QEMU, which cannot outlive this process however that ends.
func Start(c Config) (*Process, error) {
	path, err := find()
	if err != nil {
		return nil, err
	}
	link, guestEnd, err := socketPair()
	if err != nil {
		return nil, err
	}
	defer func() { _ = guestEnd.Close() }()
	p := &Process{Link: link, cmd: exec.Command(path, c.args()...), done: make(chan struct{})}
	// The owner's environment may hold secrets, and a guest may break into QEMU.
	p.cmd.Env = []string{"PATH=" + os.Getenv("PATH")}
	p.cmd.ExtraFiles = []*os.File{guestEnd}
	p.cmd.Stderr = &p.stderr
	p.cmd.SysProcAttr = childAttributes()
	p.cmd.WaitDelay = time.Second

	started := make(chan error)
	go func() {
		// The parent-death signal is sent when the thread that forked ends.
		runtime.LockOSThread()
		err := p.cmd.Start()
		started <- err
		if err == nil {
			_ = p.cmd.Wait()
			close(p.done)
		}
	}()
	if err := <-started; err != nil {
		_ = link.Close()
		return nil, fmt.Errorf("start QEMU: %w", err)
	}
	return p, nil
}

// Kill returns when the process is gone.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill()
	<-p.done
	_ = p.Link.Close()
}

// Failure explains a broken Link. It returns nil if QEMU itself did not fail.
func (p *Process) Failure() error {
	select {
	case <-p.done:
	case <-time.After(2 * time.Second):
		return nil
	}
	if p.cmd.ProcessState.Success() {
		return nil
	}
	return fmt.Errorf("QEMU failed (%v): %s", p.cmd.ProcessState, cmp.Or(strings.TrimSpace(string(p.stderr)), "it gave no reason"))
}

// head keeps the start of what is written to it. A guest can make QEMU log without end.
type head []byte

func (h *head) Write(p []byte) (int, error) {
	*h = append(*h, p[:min(len(p), 2048-len(*h))]...)
	return len(p), nil
}
