package manifest

import (
	"math"
	"path"
	"strings"
)

// Limits bounds a run.
type Limits struct {
	CPUs int `json:"cpus"`
	// Memory is the guest's, in bytes.
	Memory int64 `json:"memory"`
	// Disk bounds all writable files together, inputs included, in bytes.
	Disk int64 `json:"disk"`
	// PIDs bounds processes and threads.
	PIDs int `json:"pids"`
	// TimeoutMS bounds the workload's time. Zero means no bound.
	TimeoutMS int64 `json:"timeout_ms,omitempty"`
	// CPUTimeMS bounds the processor time of all its processes together. Zero means no bound.
	CPUTimeMS int64 `json:"cpu_time_ms,omitempty"`
	// Output bounds stdout, stderr and /out together, in bytes. Zero means no bound.
	Output int64 `json:"output,omitempty"`
}

// MaxDisk is the largest Limits.Disk.
const MaxDisk = 1 << 40

// MemoryDisk returns the largest Disk that is held in the guest's memory.
func (l Limits) MemoryDisk() int64 {
	// Kernel, agent and a small workload need 128 MiB, and a tenth of all memory
	// goes to the kernel's tables and reserves.
	return min(l.Memory/2, (l.Memory>>20*9/10-128)<<20)
}

// Scratch returns the size of the blank disk that the host must supply, if any.
func (l Limits) Scratch() int64 {
	if l.Disk <= l.MemoryDisk() {
		return 0
	}
	// The file system's tables take a fifteenth more, and the blocks' tags an eighth.
	return (l.Disk>>20*5/4 + 64) << 20
}

func (m *Manifest) validateLimits(f *faults) {
	l := m.Limits
	f.require(l.CPUs > 0 && l.Memory > 0 && l.Disk > 0 && l.PIDs > 0 && min(l.TimeoutMS, l.CPUTimeMS, l.Output) >= 0, "limits", "must be positive")
	f.require(l.Disk <= MaxDisk && max(l.TimeoutMS, l.CPUTimeMS) <= math.MaxInt64/1_000_000, "limits", "are too large")
	for i, dir := range m.Writable {
		f.text("writable", dir)
		f.require(path.IsAbs(dir) && path.Clean(dir) == dir && (i == 0 || m.Writable[i-1] < dir), "writable", "must list clean absolute paths, in order")
		for _, kept := range []string{"/dev", "/proc", "/sys", "/run/secrets"} {
			f.require(!strings.HasPrefix(dir+"/", kept+"/"), "writable", "cannot include "+kept)
		}
	}
}
