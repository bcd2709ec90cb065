package main

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/cmd/cloister/internal/flagtext"
	"github.com/cloister/cloister/launcher"
)

// bootFlags shape the diagnostic boot of "doctor".
type bootFlags struct {
	wanted             bool
	limits             launcher.Limits
	kernel, accel, vmm string
}

func (f *bootFlags) add(flags *pflag.FlagSet) {
	flags.BoolVar(&f.wanted, "boot", false, "boot a guest that runs no job, on the platform named, and show its console")
	flags.IntVar(&f.limits.CPUs, "cpus", 1, "with --boot: `N` virtual CPUs")
	flags.Var((*flagtext.Size)(&f.limits.Memory), "memory", "with --boot: the guest's memory (default 1G)")
	flags.StringVar(&f.kernel, "kernel", "", "with --boot: the `KIND` of guest kernel, stock or slim")
	flags.StringVar(&f.accel, "accel", "", "with --boot: run the VM under `ACCEL`, kvm or tcg")
	flags.StringVar(&f.vmm, "vmm", "", "with --boot: run the VM in `VMM`, qemu or firecracker")
}

// check refuses the flags that would have no effect.
func (f *bootFlags) check(flags *pflag.FlagSet) error {
	if f.wanted && flags.Changed("json") {
		return errors.New("--boot shows a console, and has no --json")
	}
	for _, name := range []string{"cpus", "memory", "kernel", "accel", "vmm"} {
		if flags.Changed(name) && !f.wanted {
			return fmt.Errorf("--%s needs --boot", name)
		}
	}
	return nil
}

func (f *bootFlags) run(cmd *cobra.Command, platforms []string) error {
	if len(platforms) > 1 {
		return errors.New("--boot takes one platform")
	}
	platform, err := namedPlatform(strings.Join(platforms, ""), false)
	if err != nil {
		return err
	}
	client, screen := newClient(), &consoleLines{to: cmd.OutOrStdout()}
	client.Kernel, client.Accel, client.VMM = f.kernel, f.accel, f.vmm
	platform, err = client.DiagnoseBoot(cmd.Context(), platform, f.limits, screen)
	if screen.flush(); err != nil {
		return err
	}
	if platform.Confidential() {
		say(fmt.Sprintf("a guest booted on %s, and gave evidence, which was not verified", platform))
	} else {
		say(fmt.Sprintf("a guest booted on %s, which hides nothing from this host, and gave evidence", platform))
	}
	return nil
}

// consoleLines writes a guest's console by the line, with escapes spelled out.
type consoleLines struct {
	to   io.Writer
	mu   sync.Mutex
	line []byte
}

func (c *consoleLines) Write(p []byte) (int, error) {
	const longest = 4096
	c.mu.Lock()
	defer c.mu.Unlock()
	for part := range bytes.Lines(p) {
		if c.line = append(c.line, part...); bytes.HasSuffix(part, []byte("\n")) || len(c.line) > longest {
			c.emit()
		}
	}
	return len(p), nil
}

// flush writes a last line that has no end, as that of a guest which hangs may not.
func (c *consoleLines) flush() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.line) > 0 {
		c.emit()
	}
}

func (c *consoleLines) emit() {
	progress.Clear()
	_, _ = fmt.Fprintln(c.to, printable.Lines(strings.TrimRight(string(c.line), "\r\n")))
	c.line = c.line[:0]
}
