package launcher

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/host"
)

// withConsole returns a command line on which the kernel logs to the serial port from
// its first line. That changes the measurement, and the agent then refuses every manifest.
func withConsole(cmdline string) string {
	return strings.Replace(cmdline, "console=null quiet", "console=ttyS0 earlycon=uart8250,io,0x3f8", 1)
}

// DiagnoseBoot boots a guest on this machine, whatever c's Runner, with its console going to
// console. It returns nil once the agent has given evidence, which it does not judge. The
// guest can run no job. An empty platform means this machine's hardware, or else sim-snp.
func (c *Client) DiagnoseBoot(ctx context.Context, platform attest.Platform, limits Limits, console io.Writer) (booted attest.Platform, err error) {
	platform = cmp.Or(platform, host.Hardware(), attest.DefaultSimulation)
	if c, err = c.withDefaults(); err != nil {
		return platform, err
	}
	sizes, err := limits.resolve()
	if err != nil {
		return platform, err
	}
	local, spec := c.local(), host.Spec{Platform: platform, CPUs: sizes.CPUs, Memory: sizes.Memory, Console: console}
	if err := local.Check(spec); err != nil {
		return platform, err
	}
	b, err := c.Bundle(ctx, platform)
	if err != nil {
		return platform, err
	}
	boot := b.Boot(string(platform), sizes.CPUs)
	spec.Firmware, spec.Kernel, spec.Initrd, spec.RootDisk, spec.Cmdline = boot.Firmware, boot.Kernel, boot.Initrd, b.Image.Path, withConsole(boot.Cmdline)
	vm, err := local.Launch(ctx, spec)
	if err != nil {
		return platform, fmt.Errorf("launch: %w", errors.Join(err, b.Check()))
	}
	defer vm.Destroy()
	defer context.AfterFunc(ctx, vm.Destroy)()
	if err := askForEvidence(vm); err != nil {
		return platform, fmt.Errorf("attest: %w", cmp.Or(context.Cause(ctx), withOutput(ctx, vm, err)))
	}
	return platform, nil
}

func askForEvidence(vm host.VM) error {
	_, key, err := ed25519.GenerateKey(nil)
	if err != nil {
		return err
	}
	config, err := wire.TLSConfig(key)
	if err != nil {
		return err
	}
	raw, err := vm.Dial()
	if err != nil {
		return err
	}
	return wire.NewConn(tls.Client(&patientConn{Conn: raw}, config)).Receive(new(wire.Hello))
}
