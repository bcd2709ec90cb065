package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/launcher/bundle"
)

type setupFlags struct {
	kernel, lock, packages, platform, firmware string
	release                                    releaseFlags
	json, update, pinned                       bool
}

func setupCommand() *cobra.Command {
	var f setupFlags
	cmd := &cobra.Command{
		Use:   "setup",
		Short: "Build, update or repair the guest bundle",
		Long: `Build the firmware, kernel, initrd and default image from Debian's signed packages.
"cloister run" does that on first use. Run setup again to check and repair the cache.

The packages are those that this release pins, so every machine gets the same measurement. --update, --lock
and --release choose others for this machine, until --pinned or a release with other pins.

With --release it installs the bundle that a publisher built and signed, on any system and with no network.`,
		Example: `  cloister setup
  cloister setup --update
  cloister setup --kernel slim
  cloister setup --lock bundle.lock --packages debs
  cloister setup --release downloads --release-key publisher.pub`,
		Args: cobra.NoArgs,
		RunE: f.run,
	}
	flags := cmd.Flags()
	flags.StringVar(&f.kernel, "kernel", "", "`KIND` of kernel: stock, or slim, which is hardened and takes minutes to compile (default: slim for snp and tdx, else stock)")
	flags.BoolVar(&f.update, "update", false, "move to Debian's current packages, which may change the measurement")
	flags.BoolVar(&f.pinned, "pinned", false, "go back to the packages that this release pins")
	flags.StringVar(&f.lock, "lock", "", "rebuild exactly the bundle that the lock `FILE` records")
	flags.StringVar(&f.packages, "packages", "", "take packages from `DIR`, and without --lock save them there")
	flags.StringVar(&f.platform, "platform", "", "also fetch the firmware of `PLATFORM`: snp, tdx or tpm")
	flags.StringVar(&f.firmware, "firmware", "", "take that firmware from `FILE`, which may also be its Debian package")
	flags.BoolVar(&f.json, "json", false, "print JSON")
	f.release.add(flags, "install the bundle of")
	return cmd
}

func (f *setupFlags) run(cmd *cobra.Command, _ []string) error {
	b, err := f.setup(cmd)
	if err != nil {
		return asRefusedRelease(err, statusRefused)
	}
	if progress.Clear(); f.json {
		return printable.JSON(cmd.OutOrStdout(), map[string]string{"kernel": b.KernelVersion, "root_hash": b.Image.RootHash.String(), "lock_file": b.LockFile, "source": string(b.Source)})
	}
	_, err = fmt.Fprintf(cmd.OutOrStdout(), "kernel     %s\nroot hash  %s\nlock file  %s\npackages   %s\n", b.KernelVersion, b.Image.RootHash, b.LockFile, sources[b.Source])
	return err
}

var sources = map[bundle.Source]string{
	bundle.Pinned:     "pinned by this release",
	bundle.Chosen:     "chosen on this machine, and not this release's",
	bundle.Substitute: "a substitute for simulated runs, since this release's could not be had",
}

func (f *setupFlags) setup(cmd *cobra.Command) (*bundle.Bundle, error) {
	platform, err := namedPlatform(f.platform, false)
	if err != nil {
		return nil, err
	}
	for _, name := range []string{"lock", "packages", "firmware", "update", "pinned"} {
		if cmd.Flags().Changed(name) && cmd.Flags().Changed("release") {
			return nil, fmt.Errorf("--%s is for building a bundle, and --release installs one that is built", name)
		}
	}
	if err := refuseEmptyFlags(cmd.Flags(), "lock"); err != nil {
		return nil, err
	}
	client := newClient()
	if client.Kernel = f.kernel; !progress.Live() {
		client.Progress = logStages()
	}
	if release, err := f.release.open(client.KernelFor(platform)); err != nil {
		return nil, err
	} else if release != nil {
		return client.InstallRelease(cmd.Context(), release)
	}
	options, err := client.BundleOptions(cmd.Context(), platform)
	if err != nil {
		return nil, err
	}
	options.Lock, options.Packages, options.Firmware = f.lock, f.packages, f.firmware
	options.Update, options.Pinned = f.update, f.pinned
	// A lock file names its own kernel.
	if f.lock != "" {
		options.Kernel = f.kernel
	}
	return bundle.Setup(cmd.Context(), options)
}

// logStages reports progress to a log: one line for each stage.
func logStages() func(string, int64, int64) {
	seen := make(map[string]bool)
	return func(what string, _, _ int64) {
		if !seen[what] {
			seen[what] = true
			say(what)
		}
	}
}
