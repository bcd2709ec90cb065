package host

import (
	"context"
	"time"
)

// Usage is what a VM has cost its host, boot and VMM included. It is the host's
// word, and no receipt covers it.
type Usage struct {
	// CPUMillis is the time for which processors worked, and WallMillis that for
	// which the VM existed.
	CPUMillis  int64 `json:"cpu_ms"`
	WallMillis int64 `json:"wall_ms"`
	// PeakMemory counts an encrypted guest's memory in full, and otherwise what was resident.
	PeakMemory int64 `json:"peak_memory_bytes"`
	// BytesIn went to the guest and BytesOut came from it, for its owner or the network.
	BytesIn  int64 `json:"in_bytes"`
	BytesOut int64 `json:"out_bytes"`
}

// A Meter is a VM that knows its Usage.
type Meter interface {
	Usage(ctx context.Context) (Usage, error)
}

func (v *localVM) Usage(context.Context) (Usage, error) {
	used := v.machine.Usage()
	v.link.mu.Lock()
	defer v.link.mu.Unlock()
	return Usage{
		CPUMillis: used.CPU.Milliseconds(), WallMillis: time.Since(v.began).Milliseconds(), PeakMemory: used.PeakMemory + v.hidden,
		BytesIn: v.link.sent, BytesOut: v.link.received,
	}, nil
}
