//go:build linux && amd64

package confine

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/guest/internal/sys"
	"github.com/cloister/cloister/guest/wire"
)

// A Process is a started command.
type Process struct {
	// Stdin is nil unless the Spec asks for it, and Stderr is nil on a terminal.
	// Stdout and Stderr end after Wait, even if a child still holds them.
	Stdin          io.WriteCloser
	Stdout, Stderr io.Reader

	box      *Box
	group    cgroup // holds the command and all that it starts
	alone    bool   // the Box ends with it
	terminal *os.File
	// slave keeps the terminal from ending, and so hanging up, when the command closes its streams.
	slave    *os.File
	outputs  []*output
	oomKills int64 // before it started
	stopped  atomic.Pointer[wire.Outcome]
	killed   atomic.Bool

	mu  sync.Mutex
	pid int // 0 once it may be another's

	began chan bool
	done  chan struct{} // closed when exit and err are set
	exit  wire.Exit
	err   error
}

// Start starts a command. A timeout of zero means none.
func (b *Box) Start(spec Spec, timeout time.Duration) (*Process, error) {
	hasNUL := func(text string) bool { return strings.Contains(text, "\x00") }
	// execve would stop at a NUL, where a policy or a receipt has the whole text.
	if len(spec.Args) == 0 || slices.ContainsFunc(spec.Args, hasNUL) || hasNUL(spec.Dir) || hasNUL(string(slices.Concat(spec.Env...))) {
		return nil, errors.New("the command is empty, or it or its environment has a NUL byte")
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		return nil, errClosed
	} else if b.frozen {
		return nil, errors.New("the sandbox is paused")
	}
	b.leftovers = slices.DeleteFunc(b.leftovers, cgroup.remove)
	b.started++
	p := &Process{
		box: b, group: workload + cgroup("/"+strconv.Itoa(b.started)), oomKills: workload.oomKills(), done: make(chan struct{}),
		began: make(chan bool, 1),
	}
	stdio, err := p.openStdio(spec)
	if err != nil {
		return nil, err
	}
	s := b.command(spec)
	socket, err := p.fork(s, stdio, spec.Terminal)
	for _, f := range stdio {
		if f != p.slave || err != nil {
			_ = f.Close()
		}
	}
	if err != nil {
		p.group.remove()
		if errors.Is(err, unix.EAGAIN) {
			err = errors.New("the sandbox has all the processes that --pids allows")
		}
		return nil, fmt.Errorf("start the workload: %w", err)
	}
	// If the whole guest runs short of memory, the workload goes and the agent's helpers stay.
	_ = sys.Set(fmt.Sprintf("/proc/%d/oom_score_adj", p.pid), "1000")
	b.running[p] = true
	if b.outOfCPU() {
		p.Stop(wire.CPULimit)
	}
	go func() {
		defer close(p.done)
		if timeout > 0 {
			defer time.AfterFunc(timeout, func() { p.Stop(wire.TimedOut) }).Stop()
		}
		p.exit, p.err = p.follow(spec, s, socket)
	}()
	return p, nil
}

func (p *Process) fork(s *script, stdio [3]*os.File, terminal bool) (socket int, err error) {
	group, err := p.group.create()
	if err != nil {
		return 0, err
	}
	defer closeFD(group)
	done := make(chan struct{})
	p.box.forks <- func() {
		defer close(done)
		p.pid, socket, err = s.start(
			[3]uintptr{stdio[0].Fd(), stdio[1].Fd(), stdio[2].Fd()},
			p.box.joined,
			&syscall.SysProcAttr{UseCgroupFD: true, CgroupFD: group, Cloneflags: unix.CLONE_NEWCGROUP, Setsid: true, Setctty: terminal},
		)
	}
	<-done
	return socket, err
}

// follow waits for the command's first process, and works out why it ended.
func (p *Process) follow(spec Spec, s *script, socket int) (wire.Exit, error) {
	b := p.box
	failures, scriptErr := s.await(socket, func(listener int) {
		b.mu.Lock()
		defer b.mu.Unlock()
		if b.closed {
			closeFD(listener)
		} else {
			b.watchers.Go(func() { refuseCalls(listener, b.spec.Deny) })
		}
	})
	p.began <- !slices.ContainsFunc(failures, failure.fatal)
	status, err := p.reap()

	b.mu.Lock()
	b.enforceLimits() // it may have met one and ended before the watcher woke
	delete(b.running, p)
	used := p.group.cpuTime()
	b.leftovers = append(b.leftovers, p.group)
	b.mu.Unlock()

	exit := wire.Exit{Outcome: wire.Exited, Code: uint8(status.ExitStatus())}
	switch {
	case workload.oomKills() > p.oomKills:
		exit = wire.Exit{Outcome: wire.OutOfMemory}
	case p.stopped.Load() != nil:
		exit = wire.Exit{Outcome: *p.stopped.Load()}
	case slices.ContainsFunc(failures, failure.fatal) && err == nil:
		exit, err = explain(spec, failures)
	case status.Signaled():
		exit = wire.Exit{Outcome: wire.Signaled, Code: uint8(status.Signal())}
	}
	exit.CPUMicros, exit.PeakMemory = used.Microseconds(), workload.count("memory.peak", "")
	return exit, errors.Join(scriptErr, err)
}

// reap forgets the process's id before the kernel can give it to another.
func (p *Process) reap() (unix.WaitStatus, error) {
	pid := p.pid
	for errors.Is(unix.Waitid(unix.P_PID, pid, nil, unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
	}
	p.mu.Lock()
	p.pid = 0
	p.mu.Unlock()
	return reap(pid)
}

// Began reports whether the command's program was executed, once that is known. It may be called once.
func (p *Process) Began() bool { return <-p.began }

// Signal sends a signal to the command's first process, if it is still there.
func (p *Process) Signal(number uint8) {
	p.mu.Lock()
	defer p.mu.Unlock()
	target, signal := p.pid, unix.Signal(number)
	// A keyboard sends these two to a whole job, and shells rely on that.
	if signal == unix.SIGINT || signal == unix.SIGQUIT {
		target = -target
	}
	if target != 0 {
		_ = unix.Kill(target, signal)
	}
}

// Kill ends the command and all that it started.
func (p *Process) Kill() {
	p.killed.Store(true)
	p.group.kill()
}

// Stop is Kill for a command that has met a limit, which Wait then reports.
func (p *Process) Stop(why wire.Outcome) {
	p.stopped.CompareAndSwap(nil, &why)
	p.group.kill()
}

// Wait returns once the command's first process has ended. If the command has a
// Box of its own, no other process is left either.
func (p *Process) Wait() (wire.Exit, error) {
	<-p.done
	defer p.closeStdio()
	exit := p.exit
	if !p.alone {
		return exit, p.err
	}
	total, err := p.box.Close()
	exit.CPUMicros, exit.PeakMemory = total.CPUMicros, total.PeakMemory
	if exit.Outcome == wire.Signaled && p.killed.Load() {
		err = errors.New("the workload was stopped before it ended")
	}
	return exit, errors.Join(p.err, err)
}
