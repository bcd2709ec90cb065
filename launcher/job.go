package launcher

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"syscall"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/policies"
)

// A Job is one command, and all that it is given.
type Job struct {
	// Platform, if empty, is this machine's SEV-SNP or TDX. One that hides nothing
	// from the host is never chosen for the caller.
	Platform attest.Platform
	// Policy judges the guest. SEV-SNP and TDX need one. Elsewhere, nil pins the
	// local bundle.
	Policy *policies.Policy
	// Fault spoils simulated evidence, to rehearse a refusal.
	Fault host.Fault

	// Image is a registry reference, an OCI folder or a "docker save" archive.
	// Empty means the default image, which has Python and a shell.
	Image string
	// Command follows the image's Entrypoint. Empty means the image's Cmd.
	Command []string
	// SkipEntrypoint runs Command alone.
	SkipEntrypoint bool
	// Env is added to the image's environment.
	Env map[string]string
	// WorkDir is relative to /sandbox. Empty means the image's, or else /sandbox.
	WorkDir string
	Inputs  []Input
	Secrets []Secret
	// OutDir receives /out, and is created if need be. If empty, /out is discarded.
	OutDir string
	// Labels go into the manifest. The workload does not see them.
	Labels map[string]string
	Limits Limits

	// Stdin, if set, makes the job interactive. Run does not wait for a Read of
	// it that is still blocked when the workload ends.
	Stdin io.Reader
	// Stdout and Stderr get the workload's streams, from one goroutine. Nil discards.
	Stdout, Stderr io.Writer
	// Terminal, if set, makes the job interactive and gives it a pseudo-terminal,
	// all of whose output goes to Stdout.
	Terminal *Terminal
	// Signals are sent to the workload once it runs. They have Linux's numbers.
	Signals <-chan syscall.Signal
	// Started, if set, is given the Result so far when the workload starts, before
	// any output is written. Ended, if set, is then called after the last of it.
	Started func(Result)
	Ended   func()
}

// An Input is a file or folder to copy into /sandbox.
type Input struct {
	Path string
	// Name is its path below /sandbox. Empty means the last element of Path.
	Name string
}

// A Secret appears as the file /run/secrets/Name.
type Secret struct {
	Name string
	// Value is that of a local secret. It must be empty if Broker is set.
	Value []byte
	// Broker, if set, holds the secret. The owner never sees it.
	Broker keys.Releaser
}

// A Terminal is the size of the workload's terminal, at first and later.
type Terminal struct {
	Size    TerminalSize
	Resized <-chan TerminalSize
}

// TerminalSize counts characters.
type TerminalSize struct{ Rows, Columns uint16 }

// Limits bounds a job. A zero field has its default.
type Limits struct {
	// CPUs defaults to 1. On SNP it is part of the measurement.
	CPUs int
	// Memory is the whole guest's, in bytes, and also holds the files that Disk
	// bounds. It defaults to 1 GiB, or to what a larger Disk needs.
	Memory int64
	// Disk bounds inputs and written files together. It defaults to half of
	// Memory, or less in a small guest.
	Disk int64
	// PIDs bounds processes and threads, and defaults to 1024.
	PIDs int
	// Timeout starts with the workload. By default there is none.
	Timeout time.Duration
}

const (
	mib = 1 << 20

	// MaxSecretBytes bounds the values of all the secrets of one job together.
	MaxSecretBytes = 4 * mib

	minMemory = 192 * mib
	// Beside the files, kernel, agent and a small workload need this much, and a
	// tenth of all memory for the kernel's tables and reserves.
	guestOverhead = 128 * mib
	maxCPUs       = 255
	// The last stage of the confinement is a Go program, with a few threads.
	minPIDs = 8
	maxPIDs = 1 << 22
	// Linux refuses to execute a longer argument or variable.
	maxArgument = 128<<10 - 1
)

// memoryFor returns the least memory that has room for a disk.
func memoryFor(disk int64) int64 { return ((disk+guestOverhead+mib-1)/mib*10 + 8) / 9 * mib }

func (l Limits) resolve() (manifest.Limits, error) {
	m := manifest.Limits{CPUs: cmp.Or(l.CPUs, 1), PIDs: cmp.Or(l.PIDs, 1024)}
	m.Memory = cmp.Or(l.Memory, max(1024*mib, memoryFor(l.Disk+256*mib))) / mib * mib
	room := (m.Memory/mib*9/10)*mib - guestOverhead
	m.Disk = cmp.Or(l.Disk, min(m.Memory/2, room))
	m.TimeoutMS = l.Timeout.Milliseconds()
	if l.Timeout%time.Millisecond > 0 {
		m.TimeoutMS++ // or the shortest timeouts would mean none
	}
	switch {
	case m.Memory < minMemory:
		return m, fmt.Errorf("too little memory: a guest needs at least --memory %dM", minMemory/mib)
	case m.Disk < mib:
		return m, errors.New("too small a disk: use at least --disk 1M")
	case m.Disk > room:
		return m, fmt.Errorf("too little memory: files are held in it, so a disk of %dM needs at least --memory %dM",
			m.Disk/mib, memoryFor(m.Disk)/mib)
	case m.CPUs < 1 || m.CPUs > maxCPUs:
		return m, fmt.Errorf("--cpus must be from 1 to %d", maxCPUs)
	case m.PIDs < minPIDs || m.PIDs > maxPIDs:
		return m, fmt.Errorf("--pids must be from %d to %d", minPIDs, maxPIDs)
	case l.Timeout < 0:
		return m, errors.New("--timeout must not be negative")
	}
	return m, nil
}
