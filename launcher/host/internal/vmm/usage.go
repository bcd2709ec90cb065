package vmm

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// Usage is what a machine has cost its host.
type Usage struct {
	CPU time.Duration
	// PeakMemory is the most that was resident, in bytes.
	PeakMemory int64
}

// Usage includes the process's children, as a jailed VMM is one. It never falls.
func (p *Process) Usage() Usage {
	var now Usage
	select {
	case <-p.done:
		// The peak in its rusage may be this process's own, from before the exec.
		now.CPU = p.cmd.ProcessState.UserTime() + p.cmd.ProcessState.SystemTime()
	default:
		now.add(strconv.Itoa(p.cmd.Process.Pid))
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.used = Usage{max(p.used.CPU, now.CPU), max(p.used.PeakMemory, now.PeakMemory)}
	return p.used
}

// tick is USER_HZ, which is the same on every Linux that has a VMM.
const tick = 10 * time.Millisecond

// add takes a process that has just ended for one that has used nothing.
func (u *Usage) add(pid string) {
	read := func(path string) string {
		data, _ := os.ReadFile(path)
		return string(data)
	}
	dir := "/proc/" + pid
	// The name, in brackets, is the process's own to choose.
	stat := read(dir + "/stat")
	if fields := strings.Fields(stat[strings.LastIndexByte(stat, ')')+1:]); len(fields) > 12 {
		user, _ := strconv.ParseInt(fields[11], 10, 64)
		system, _ := strconv.ParseInt(fields[12], 10, 64)
		u.CPU += time.Duration(user+system) * tick
	}
	var kib int64
	_, peak, _ := strings.Cut(read(dir+"/status"), "\nVmHWM:")
	_, _ = fmt.Sscan(peak, &kib)
	u.PeakMemory += kib << 10

	lists, _ := filepath.Glob(dir + "/task/*/children")
	for _, list := range lists {
		for child := range strings.FieldsSeq(read(list)) {
			u.add(child)
		}
	}
}
