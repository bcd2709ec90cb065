//go:build !linux

package firecracker

import (
	"context"

	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// Start fails: Firecracker is Linux's.
func (VMM) Start(_ context.Context, c vmm.Config) (vmm.Machine, error) {
	return nil, vmm.CheckHost(c.Memory)
}
