//go:build linux && amd64

// Package confine runs a hostile program inside the guest.
//
// Go cannot run code between fork and exec, so the agent's binary is started
// twice more, and neither copy ever holds the agent's keys:
//
//	agent     Start    cgroup, /dev, pipes or a terminal
//	  init    PID 1    new namespaces, /proc, change of root; reaps and signals
//	    drop           joins the cgroup, gives up privilege, becomes the workload
//
// init stays outside the cgroup, so that it can report on a workload that has
// run into a limit. When it exits, the kernel kills all that is left.
package confine

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cloister/cloister/guest/wire"
)

// Hostname is the workload's.
const Hostname = "sandbox"

// A Spec describes a workload.
type Spec struct {
	// Root becomes "/". Its dev and proc must be real folders.
	Root string
	Args []string
	// Env holds bytes, because values need not be UTF-8 and a Spec travels as JSON.
	Env      [][]byte
	Dir      string
	UID, GID int
	PIDs     int
	// Stdin is false if the workload reads /dev/null.
	Stdin    bool
	Terminal bool
	Size     wire.Resize
	// Network, if set, is called by the agent on a thread that is in the workload's
	// network namespace, with its loopback up, before the workload starts. Sockets
	// opened there stay in that namespace.
	Network func() error `json:"-"`
}

// A Process is a started workload.
type Process struct {
	// Stdin is nil unless the Spec asks for it, and Stderr is nil on a terminal.
	Stdin          io.WriteCloser
	Stdout, Stderr io.Reader

	terminal *os.File
	init     *os.Process
	control  *os.File // to init: the Spec, then signals; from init: a report
	stopped  atomic.Pointer[wire.Outcome]
	timer    *time.Timer
}

// A report is a stage's last word to its parent.
type report struct {
	Exit  wire.Exit
	Error string // the confinement itself failed
}

// Start starts the workload. A timeout of zero means none. There is one workload
// to a guest, so nothing is undone after an error.
func Start(spec Spec, timeout time.Duration) (*Process, error) {
	cgroup, err := makeCgroup(spec.PIDs)
	if err != nil {
		return nil, fmt.Errorf("set limits: %w", err)
	}
	if err := mountDev(spec.Root + "/dev"); err != nil {
		return nil, err
	}
	p := new(Process)
	stdio, err := p.openStdio(spec)
	if err != nil {
		return nil, err
	}
	err = inNewNetwork(func() (err error) {
		if spec.Network != nil {
			if err := spec.Network(); err != nil {
				return err
			}
		}
		p.init, p.control, err = startStage(stageInit, spec, append(stdio, cgroup), &syscall.SysProcAttr{
			Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
		})
		return err
	})
	if err != nil {
		return nil, err
	}
	if timeout > 0 {
		p.timer = time.AfterFunc(timeout, func() { p.Stop(wire.TimedOut) })
	}
	return p, nil
}

// Signal sends a signal to the workload, if it is still there.
func (p *Process) Signal(number uint8) { _ = json.NewEncoder(p.control).Encode(number) }

// Kill ends the workload and all that it started.
func (p *Process) Kill() { _ = p.init.Kill() }

// Stop is Kill for a workload that has met a limit, which Wait then reports.
func (p *Process) Stop(why wire.Outcome) {
	p.stopped.CompareAndSwap(nil, &why)
	p.Kill()
}

// Wait returns once no process of the workload is left.
func (p *Process) Wait() (wire.Exit, error) {
	var r report
	reportErr := json.NewDecoder(p.control).Decode(&r)
	// The kernel lets init be reaped only when its namespace is empty.
	if _, err := p.init.Wait(); err != nil {
		return wire.Exit{}, err
	}
	if p.timer != nil {
		p.timer.Stop()
	}
	switch {
	case cgroupCount("memory.events", "oom_kill") > 0:
		r.Exit = wire.Exit{Outcome: wire.OutOfMemory}
	case reportErr != nil && p.stopped.Load() != nil:
		r.Exit = wire.Exit{Outcome: *p.stopped.Load()}
	case reportErr != nil:
		return wire.Exit{}, errors.New("the workload was stopped before it ended")
	case r.Error != "":
		return wire.Exit{}, errors.New("confine the workload: " + r.Error)
	}
	r.Exit.CPUMicros = cgroupCount("cpu.stat", "usage_usec")
	r.Exit.PeakMemory = cgroupCount("memory.peak", "")
	return r.Exit, nil
}
