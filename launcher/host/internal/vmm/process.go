package vmm

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"time"

	"github.com/cloister/cloister/launcher/host/internal/jail"
)

// A Process is a child that cannot outlive this process, however that ends.
type Process struct {
	name   string
	cmd    *exec.Cmd
	output head
	done   chan struct{} // closed once cmd is reaped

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
		release, err := cell.Start(cmd)
		started <- err
		if err == nil {
			_ = cmd.Wait()
			release()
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

// Kill returns when the process is gone.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill()
	<-p.done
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
	return fmt.Errorf("%s failed (%w): %s", p.name, &exec.ExitError{ProcessState: p.cmd.ProcessState}, cmp.Or(strings.TrimSpace(string(p.output)), "it gave no reason"))
}

// head keeps the start of what is written to it. A guest can make its VMM log without end.
type head []byte

func (h *head) Write(p []byte) (int, error) {
	*h = append(*h, p[:min(len(p), 2048-len(*h))]...)
	return len(p), nil
}
