package launcher

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/cloister/cloister/attest/manifest"
)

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

func (p *plan) describeWritable() error { return nil }
