package manifest

import "path"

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
}

// Scratch returns the size of the blank disk that the host must supply, if any.
func (l Limits) Scratch() int64 { return 0 }

func (m *Manifest) validateLimits(f *faults) {
	l := m.Limits
	f.require(l.CPUs > 0 && l.Memory > 0 && l.Disk > 0 && l.PIDs > 0 && l.TimeoutMS >= 0, "limits", "must be positive")
	for i, dir := range m.Writable {
		f.text("writable", dir)
		f.require(path.IsAbs(dir) && path.Clean(dir) == dir && (i == 0 || m.Writable[i-1] < dir), "writable", "must list clean absolute paths, in order")
	}
}
