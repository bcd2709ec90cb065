package vmm

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"time"

	"github.com/cloister/cloister/launcher/host/internal/jail"
)

// A Process is a child that cannot outlive this process, however that ends.
type Process struct {
	name   string
	cmd    *exec.Cmd
	output tail
	cgroup jail.Cgroup
	kill   sync.Once
	done   chan struct{} // closed once cmd is reaped
	// outOfMemory is set before done is closed.
	outOfMemory bool

	mu   sync.Mutex // guards used
	used Usage
}

// Spawn starts cmd in cell. Messages call it name. It sets cmd's environment and
// standard error, and its standard output unless it has one.
func Spawn(name string, cmd *exec.Cmd, cell jail.Cell) (*Process, error) {
	p := &Process{name: name, cmd: cmd, done: make(chan struct{})}
	// The owner's environment may hold secrets, and a guest may break into its VMM.
	cmd.Env = []string{"PATH=" + os.Getenv("PATH")}
	if cmd.Stderr = &p.output; cmd.Stdout == nil {
		cmd.Stdout = cmd.Stderr
	}
	bindToParent(cmd)
	cmd.WaitDelay = time.Second

	started := make(chan error)
	// The parent-death signal is sent when the thread that forked ends.
	go onSpareThread(func() {
		var err error
		p.cgroup, err = cell.Start(cmd)
		started <- err
		if err == nil {
			_ = cmd.Wait()
			p.outOfMemory = p.cgroup.OutOfMemory()
			p.cgroup.Remove()
			close(p.done)
		}
	})
	if err := <-started; err != nil {
		return nil, fmt.Errorf("start %s: %w", name, err)
	}
	return p, nil
}

// onSpareThread runs f on a thread that ends with it, and is not the main one.
func onSpareThread(f func()) {
	runtime.LockOSThread()
	if !onMainThread() {
		f()
		return
	}
	// While this goroutine holds the main thread, no other can get it.
	moved := make(chan struct{})
	go onSpareThread(func() {
		close(moved)
		f()
	})
	<-moved
	runtime.UnlockOSThread()
}

// Done is closed when the process is gone.
func (p *Process) Done() <-chan struct{} { return p.done }

// reclaimLimit is many times what an ordinary guest takes to go. The kernel can need
// minutes to take back the memory of a large one that is encrypted.
const reclaimLimit = 2 * time.Second

// Kill returns when the process is gone, or after reclaimLimit. It runs no more by then.
func (p *Process) Kill() {
	p.kill.Do(func() {
		_ = p.cmd.Process.Kill()
		select {
		case <-p.done:
		case <-time.After(reclaimLimit):
			p.cgroup.RemoveLater() // this process may end first
		}
	})
}

// Output returns the last that the process has printed. It may have a terminal's escapes.
func (p *Process) Output() string { return p.output.String() }

// WithOutput adds Output to err, if there is any.
func (p *Process) WithOutput(err error) error {
	if said := p.Output(); said != "" {
		return fmt.Errorf("%w; %s said: %s", err, p.name, said)
	}
	return err
}

// Failure waits a moment for the process to end, and reports why if it failed.
// The error wraps an *exec.ExitError.
func (p *Process) Failure() error {
	select {
	case <-p.done:
	case <-time.After(2 * time.Second):
		return nil
	}
	if p.cmd.ProcessState.Success() {
		return nil
	}
	exit := &exec.ExitError{ProcessState: p.cmd.ProcessState}
	if p.outOfMemory {
		return p.WithOutput(fmt.Errorf("%s failed (%w): the host's kernel ended it for lack of memory", p.name, exit))
	}
	return fmt.Errorf("%s failed (%w): %s", p.name, exit, cmp.Or(p.Output(), "it gave no reason"))
}
