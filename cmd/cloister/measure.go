package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/cmd/cloister/internal/flagtext"
	"github.com/cloister/cloister/launcher/bundle"
	"github.com/cloister/cloister/launcher/host"
)

type measureFlags struct {
	boot                  measure.Boot
	platform, initrdOrder string
	simulate, json        bool
	changed               func(flag string) bool
}

// A prediction is what --json prints. Its registers have the names that they
// have in a verdict's claims.
type prediction struct {
	Platform    attest.Platform `json:"platform"`
	Simulated   bool            `json:"simulated"`
	Measurement attest.Hex      `json:"measurement"`
	// RTMRs has null for a register that is not predicted.
	RTMRs []*attest.Hex      `json:"rtmrs,omitempty"`
	PCRs  map[int]attest.Hex `json:"pcrs,omitempty"`
	// Kernel is the kind that the local bundle has, if that was measured.
	Kernel  string `json:"kernel,omitempty"`
	Cmdline string `json:"cmdline"`
}

func measureCommand() *cobra.Command {
	var f measureFlags
	cmd := &cobra.Command{
		Use:   "measure [flags]",
		Short: "Predict the measurement that a guest will report",
		Long: `Predict the SEV-SNP launch digest, TDX's MRTD, RTMR1 and RTMR2, or a TPM's PCRs. No VM is started.

Given --firmware, --kernel FILE or --initrd, it measures those files alone, by default for snp.
Otherwise it measures the local bundle: by default for this machine's hardware, or else for sim-snp.`,
		Example: `  cloister measure --platform snp --cpus 4
  cloister measure --platform tdx --firmware OVMF.fd --kernel vmlinuz --initrd initrd --cmdline quiet --json`,
		Args: cobra.NoArgs,
		RunE: f.run,
	}
	flags := cmd.Flags()
	f.changed = flags.Changed
	flags.StringVar(&f.platform, "platform", "", "`PLATFORM`: "+attest.Platforms().String())
	flags.BoolVar(&f.simulate, "simulate", false, "the same as --platform sim-snp")
	flags.StringVar(&f.boot.Firmware, "firmware", "", "measure the firmware in `FILE`")
	flags.StringVar(&f.boot.Kernel, "kernel", "", "measure the kernel in `FILE`; or stock or slim, for the local bundle's")
	flags.StringVar(&f.boot.Initrd, "initrd", "", "measure the initrd in `FILE`")
	flags.StringVar(&f.boot.Cmdline, "cmdline", "", "the kernel's command line, as `TEXT` for QEMU's -append")
	flags.IntVar(&f.boot.CPUs, "cpus", 1, "`N` virtual CPUs, which only SEV-SNP measures")
	flags.StringVar(&f.boot.CPUType, "cpu-type", "EPYC-v4", "SEV-SNP: the `MODEL` of CPU: EPYC-v4, EPYC-Rome, EPYC-Milan, EPYC-Genoa or EPYC-Turin")
	flags.Uint64Var(&f.boot.GuestFeatures, "guest-features", 1, "SEV-SNP: the `BITS` of SEV_FEATURES, such as 0x21")
	flags.StringVar(&f.initrdOrder, "initrd-order", "", "TDX, TPM: `WHERE` the firmware adds initrd=initrd: first or last (default: by its hash, or last)")
	flags.Var((*flagtext.Size)(&f.boot.PatchedForMemory), "patched-header", "TDX, TPM: patch the kernel's header as older QEMU does for this much memory")
	flags.BoolVar(&f.boot.TwoPass, "two-pass", false, "TDX: compute MRTD as Intel's patches to QEMU 8 do")
	flags.BoolVar(&f.json, "json", false, "print JSON")
	return cmd
}

func (f *measureFlags) run(cmd *cobra.Command, _ []string) error {
	var p prediction
	if f.boot.Kernel == bundle.Stock || f.boot.Kernel == bundle.Slim {
		p.Kernel, f.boot.Kernel = f.boot.Kernel, ""
	}
	ofFiles := f.changed("firmware") || f.changed("initrd") || f.changed("kernel") && p.Kernel == ""
	if ofFiles && p.Kernel != "" {
		return withHint(fmt.Errorf("--kernel %s names the local bundle's, which is not measured with other files", p.Kernel), "for a file of that name, write ./"+p.Kernel)
	}
	var err error
	if p.Platform, err = f.choosePlatform(ofFiles); err != nil {
		return err
	}
	var m measure.Measurement
	if ofFiles {
		m, err = f.ofFiles(p.Platform)
	} else {
		m, err = f.ofBundle(cmd.Context(), &p)
	}
	if err != nil {
		return err
	}
	progress.Clear()
	p.record(m)
	if p.Cmdline = f.boot.Cmdline; f.json {
		return printable.JSON(cmd.OutOrStdout(), p)
	}
	return p.print(cmd.OutOrStdout())
}

// choosePlatform also refuses the flags that would have no effect there.
func (f *measureFlags) choosePlatform(ofFiles bool) (attest.Platform, error) {
	platform, err := namedPlatform(f.platform, f.simulate)
	if err != nil {
		return "", err
	}
	if platform == "" && ofFiles {
		platform = attest.SNP
	} else if platform == "" {
		platform = cmp.Or(host.Hardware(), attest.DefaultSimulation)
	}
	covers := measure.Covers(platform)
	for flag, applies := range map[string]bool{
		"cpu-type": covers.CPUs, "guest-features": covers.CPUs, "initrd-order": covers.EFI, "patched-header": covers.EFI, "two-pass": covers.PageOrder,
	} {
		if f.changed(flag) && !applies {
			return "", withHint(fmt.Errorf("--%s does not apply to %s", flag, platform), "name another platform with --platform")
		}
	}
	if f.changed("initrd-order") && f.initrdOrder != "first" && f.initrdOrder != "last" {
		return "", fmt.Errorf("--initrd-order is first or last, not %q", f.initrdOrder)
	}
	if f.boot.GuestFeatures == 0 {
		return "", errors.New("--guest-features lacks bit 0, SNP itself")
	}
	return platform, nil
}

func (f *measureFlags) ofFiles(platform attest.Platform) (m measure.Measurement, err error) {
	known := false
	if f.boot.Firmware != "" && !platform.Simulated() {
		known, err = bundle.Recognize(string(platform), &f.boot)
	}
	// A digest that claims to cover a kernel, and does not, must not reach a policy.
	if _, unfit := errors.AsType[*bundle.UnfitError](err); unfit && (measure.Covers(platform).EFI || f.boot.Kernel == "") {
		say("warning: " + err.Error())
	} else if err != nil {
		return m, err
	}
	if f.initrdOrder != "" {
		f.boot.InitrdWordFirst = f.initrdOrder == "first"
	}
	if m, err = measure.For(string(platform), f.boot); err != nil || known || f.boot.Kernel == "" || platform.Simulated() {
		return m, err
	}
	if !measure.Covers(platform).EFI {
		say("warning: this firmware is not one that Cloister knows: unless it enforces the kernel's hashes, the digest proves nothing of the kernel")
	} else if f.initrdOrder == "" && f.boot.Initrd != "" {
		say("warning: this firmware is not one that Cloister knows: if it is an OVMF later than 2025.02, give --initrd-order first")
	}
	return m, nil
}

func (f *measureFlags) ofBundle(ctx context.Context, p *prediction) (measure.Measurement, error) {
	if f.changed("patched-header") {
		return measure.Measurement{}, errors.New("--patched-header is for given files: Cloister never boots a patched kernel")
	}
	client := newClient()
	client.Kernel = p.Kernel
	b, err := client.Bundle(ctx, p.Platform)
	if err != nil {
		return measure.Measurement{}, err
	}
	boot := b.Boot(string(p.Platform), f.boot.CPUs)
	boot.CPUType, boot.GuestFeatures, boot.TwoPass = f.boot.CPUType, f.boot.GuestFeatures, f.boot.TwoPass
	if f.changed("cmdline") {
		boot.Cmdline = f.boot.Cmdline
	}
	if f.initrdOrder != "" {
		boot.InitrdWordFirst = f.initrdOrder == "first"
	}
	f.boot, p.Kernel = boot, b.KernelKind
	return b.Predict(string(p.Platform), boot)
}

func (p *prediction) record(m measure.Measurement) {
	p.Simulated, p.Measurement, p.PCRs = p.Platform.Simulated(), m.Digest, make(map[int]attest.Hex)
	p.RTMRs = make([]*attest.Hex, len(m.RTMRs))
	for i, value := range m.RTMRs {
		if value != nil {
			p.RTMRs[i] = new(attest.Hex(value))
		}
	}
	for n, value := range m.PCRs {
		p.PCRs[n] = value
	}
}

// print gives each register the name that a policy uses.
func (p *prediction) print(w io.Writer) error {
	var text strings.Builder
	line := func(name, value string) { fmt.Fprintf(&text, "%-13s%s\n", name, value) }
	if p.Platform.Confidential() {
		line("platform", string(p.Platform))
	} else {
		line("platform", string(p.Platform)+" (hides nothing from the host)")
	}
	if p.Kernel != "" {
		line("kernel", p.Kernel)
	}
	if len(p.RTMRs) > 0 {
		line("mrtd", p.Measurement.String())
	} else if len(p.PCRs) == 0 {
		line("measurement", p.Measurement.String())
	}
	for i, value := range p.RTMRs {
		if name := fmt.Sprint("rtmr", i); value != nil {
			line(name, value.String())
		} else {
			line(name, "not predicted")
		}
	}
	for _, n := range slices.Sorted(maps.Keys(p.PCRs)) {
		line(fmt.Sprint("pcr", n), p.PCRs[n].String())
	}
	_, err := io.WriteString(w, text.String())
	return err
}
