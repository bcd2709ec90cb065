package host

import (
	"context"
	"fmt"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher/host/internal/capacity"
	"github.com/cloister/cloister/launcher/host/internal/doctor"
	"github.com/cloister/cloister/launcher/host/internal/swtpm"
	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// Hardware returns the confidential platform that this machine can launch, or "".
func Hardware() attest.Platform {
	for _, platform := range attest.Platforms().Confidential() {
		if doctor.Require(platform) == nil {
			return platform
		}
	}
	return ""
}

func (l *Local) checkPlatform(spec Spec) error {
	switch {
	case spec.Platform.Simulated():
		return nil
	case spec.Fault != "":
		return fmt.Errorf("a fault can be injected only on a simulated platform, which %s is not", spec.Platform)
	case vmm.Platforms[spec.Platform].SoftwareTPM:
		_, err := swtpm.Find()
		return err
	case !spec.Platform.Confidential():
		return spec.Platform.Check()
	case l.Accel == vmm.TCG:
		return fmt.Errorf("%s cannot be emulated: it needs kvm", spec.Platform)
	}
	return nil
}

// launchMeasured starts a VM that gets its evidence without this process.
func (l *Local) launchMeasured(ctx context.Context, spec Spec) (VM, error) {
	exact := *l
	if spec.Platform.Confidential() {
		exact.Accel = vmm.KVM
	}
	vm, err := exact.bootFastest(ctx, spec)
	if err != nil {
		// KVM itself says only that a resource is busy.
		if total, free := capacity.ThisKernel().Keys(spec.Platform); free <= 0 {
			err = fmt.Errorf("%w\nall %d of this machine's keys for %s guests are in use: end a guest, or set more aside in the BIOS", err, total, spec.Platform)
		}
		return nil, err
	}
	go l.serveGuest(vm.mux, spec, nil, vm.link)
	return vm, nil
}
