package qemu

import (
	"context"
	"fmt"

	"github.com/cloister/cloister/attest/sim"
	"github.com/cloister/cloister/launcher/host/internal/swtpm"
	"github.com/cloister/cloister/launcher/host/internal/vmm"
)

// addTPM starts a TPM and attaches it to cmd, if the platform has one.
func addTPM(ctx context.Context, cmd *command, c vmm.Config) (*swtpm.TPM, error) {
	if !vmm.Platforms[c.Platform].SoftwareTPM {
		return nil, nil
	}
	maker, err := sim.OpenTPMMaker(c.TPMMakerDir)
	if err != nil {
		return nil, err
	}
	kernel, err := unpatchedKernel(ctx, cmd.Path, c.Kernel)
	if err != nil {
		return nil, err
	}
	tpm, err := swtpm.Start(ctx, c.Manifest, maker.Certify)
	if err != nil {
		return nil, err
	}
	cmd.add(kernel...)
	cmd.add("-chardev", fmt.Sprintf("socket,id=swtpm,fd=%d", cmd.pass(tpm.Socket)),
		"-tpmdev", "emulator,id=tpm,chardev=swtpm", "-device", "tpm-crb,tpmdev=tpm")
	return tpm, nil
}

// unpatchedKernel returns the arguments by which the firmware gets the kernel as
// it is. QEMU writes the initrd's address into the header of the one that -kernel
// names, so its measurement would vary with the size of memory. OVMF prefers a
// second, untouched copy, which QEMU offers by itself from version 10.
func unpatchedKernel(ctx context.Context, qemu, kernel string) ([]string, error) {
	if version, err := askVersion(ctx, qemu); err != nil || version.Major >= 10 {
		return nil, err
	}
	return []string{"-fw_cfg", "name=etc/boot/kernel,file=" + escape(kernel)}, nil
}
