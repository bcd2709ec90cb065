// Package firecracker starts one Firecracker process for one VM, in its jailer
// where that can be used.
package firecracker

import (
	"errors"
	"fmt"

	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

const maxCPUs = 32

// A VMM is Firecracker, as a host.Local drives it.
type VMM struct{}

// Check reports why c cannot be started.
func (VMM) Check(c vmm.Config) error {
	switch {
	case !c.Platform.Simulated():
		return fmt.Errorf("platform %s needs QEMU: --vmm firecracker runs only sim-snp and sim-tdx", c.Platform)
	case c.Accel == vmm.TCG:
		return errors.New("--vmm firecracker needs KVM: leave out --accel tcg")
	case c.CPUs > maxCPUs:
		return fmt.Errorf("--vmm firecracker gives a guest at most %d vCPUs: lower --cpus", maxCPUs)
	}
	if err := vmm.CheckHost(c.Memory); err != nil {
		return err
	}
	_, _, err := vmm.FindFirecracker()
	return err
}
