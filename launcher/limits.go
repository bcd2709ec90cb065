package launcher

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/cloister/cloister/attest/manifest"
)

// Limits bounds a job. A zero field has its default.
type Limits struct {
	// CPUs defaults to 1. On SNP it is part of the measurement.
	CPUs int
	// Memory is the whole guest's, in bytes. It defaults to 1 GiB, or to a
	// hundredth of a larger Disk.
	Memory int64
	// Disk bounds inputs and written files together. Up to its default, which is
	// half of Memory or less in a small guest, they are held in memory. A larger
	// disk is kept on the host, encrypted.
	Disk int64
	// PIDs bounds processes and threads, and defaults to 1024.
	PIDs int
	// Timeout starts with the workload. By default there is none.
	Timeout time.Duration
	// CPUTime bounds the processor time of all processes together. By default there is no bound.
	CPUTime time.Duration
	// Output bounds stdout, stderr and /out together, in bytes. By default only
	// /out is bounded, by Disk.
	Output int64
}

const (
	mib = 1 << 20

	// MaxSecretBytes bounds the values of all the secrets of one job together.
	MaxSecretBytes = 4 * mib

	minMemory = 192 * mib
	// Memory holds a count of writes for each block of an encrypted disk.
	diskPerMemory = 100
	maxCPUs       = 255
	maxPIDs       = 1 << 22
	// Linux refuses to execute a longer argument or variable.
	maxArgument = 128<<10 - 1
)

// memoryFor returns the least memory that can keep track of a disk.
func memoryFor(disk int64) int64 { return (disk/diskPerMemory + mib - 1) / mib * mib }

// millis rounds up, or the shortest times would mean none.
func millis(d time.Duration) int64 {
	if d%time.Millisecond > 0 {
		return d.Milliseconds() + 1
	}
	return d.Milliseconds()
}

func (l Limits) resolve() (manifest.Limits, error) {
	m := manifest.Limits{
		CPUs: cmp.Or(l.CPUs, 1), Memory: cmp.Or(l.Memory, max(1024*mib, memoryFor(l.Disk))) / mib * mib,
		PIDs: cmp.Or(l.PIDs, 1024), TimeoutMS: millis(l.Timeout), CPUTimeMS: millis(l.CPUTime), Output: l.Output,
	}
	m.Disk = cmp.Or(l.Disk, min(m.MemoryDisk(), manifest.MaxDisk))
	switch {
	case m.Memory < minMemory:
		return m, fmt.Errorf("too little memory: a guest needs at least --memory %dM", minMemory/mib)
	case m.Disk < mib:
		return m, errors.New("too small a disk: use at least --disk 1M")
	case m.Disk > manifest.MaxDisk:
		return m, fmt.Errorf("too large a disk: use at most --disk %dG", manifest.MaxDisk>>30)
	case m.Memory < memoryFor(m.Disk):
		return m, fmt.Errorf("too little memory: a disk of %dM needs at least --memory %dM", m.Disk/mib, memoryFor(m.Disk)/mib)
	case m.CPUs < 1 || m.CPUs > maxCPUs:
		return m, fmt.Errorf("--cpus must be from 1 to %d", maxCPUs)
	case m.PIDs < 1 || m.PIDs > maxPIDs:
		return m, fmt.Errorf("--pids must be from 1 to %d", maxPIDs)
	case l.Timeout < 0 || l.CPUTime < 0 || l.Output < 0:
		return m, errors.New("--timeout, --cpu-time and --max-output must not be negative")
	}
	return m, nil
}

// describeWritable leaves out what is writable anyway, so that it needs no policy's leave.
func (p *plan) describeWritable() error {
	var dirs []string
	for _, dir := range p.job.Writable {
		if !path.IsAbs(dir) {
			return fmt.Errorf("--writable %q is not an absolute path in the guest, such as /var/cache", dir)
		}
		dir = path.Clean(dir)
		if !slices.ContainsFunc([]string{"/sandbox/", "/out/", "/tmp/"}, func(own string) bool { return strings.HasPrefix(dir+"/", own) }) {
			dirs = append(dirs, dir)
		}
	}
	slices.Sort(dirs)
	p.manifest.Writable = slices.Compact(dirs)
	return nil
}
