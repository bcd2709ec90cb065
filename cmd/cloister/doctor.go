package main

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/launcher/host"
)

func doctorCommand() *cobra.Command {
	var asJSON, ask bool
	var boot bootFlags
	cmd := &cobra.Command{
		Use:   "doctor [CAPABILITY...]",
		Short: "Say what this machine can run, and what it lacks for the rest",
		Long: `Say what this machine can run and, for each thing that it cannot, the missing piece and its cure.
Say too whether an update of the guest bundle is due. Without --boot or --check-updates, no VM is started
and no network is used.

Given capabilities, it reports only on those, and exits 1 if any is unavailable. They are the
platforms; kvm, vsock, firecracker and jailer; and the layers that confine the VMM: unprivileged,
landlock and cgroup.

With --boot it boots a guest that has a console, and shows that. Such a guest has a measurement of
its own and accepts no job. The default is this machine's hardware, or else sim-snp.`,
		Example: "  cloister doctor\n  cloister doctor --json snp\n  cloister doctor --boot tdx --cpus 4",
		RunE: func(cmd *cobra.Command, wanted []string) error {
			if err := boot.check(cmd.Flags()); err != nil {
				return err
			} else if boot.wanted {
				return boot.run(cmd, wanted)
			}
			d, err := newClient().Diagnose()
			if err != nil {
				return err
			}
			if d.Capabilities, err = only(d.Capabilities, wanted); err != nil {
				return err
			}
			report := doctorReport{Diagnosis: d}
			if len(wanted) == 0 || ask {
				report.Bundles, err = newClient().BundleStatus(cmd.Context(), ask)
			}
			if progress.Clear(); asJSON {
				err = errors.Join(printable.JSON(cmd.OutOrStdout(), report), err)
			} else {
				err = errors.Join(writeDiagnosis(cmd.OutOrStdout(), d), writeBundles(cmd.OutOrStdout(), report.Bundles), err)
			}
			if err == nil && len(wanted) > 0 && slices.ContainsFunc(d.Capabilities, func(c host.Capability) bool { return !c.Available }) {
				return &exitError{status: 1}
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "write JSON")
	cmd.Flags().BoolVar(&ask, "check-updates", false, "ask Debian's mirror for newer packages than the guest's, and do not go by their age")
	boot.add(cmd.Flags())
	return cmd
}

// only returns the wanted capabilities, or all if none is named.
func only(all []host.Capability, wanted []string) ([]host.Capability, error) {
	var names []string
	for _, c := range all {
		names = append(names, c.Name)
	}
	for _, name := range wanted {
		if !slices.Contains(names, name) {
			return nil, fmt.Errorf("unknown capability %q: use one of %s", name, strings.Join(names, ", "))
		}
	}
	return slices.DeleteFunc(all, func(c host.Capability) bool { return len(wanted) > 0 && !slices.Contains(wanted, c.Name) }), nil
}

func writeDiagnosis(w io.Writer, d host.Diagnosis) error {
	var b strings.Builder
	for _, c := range d.Capabilities {
		if c.Available {
			fmt.Fprintf(&b, "%-12s yes  %s\n", c.Name, c.Note)
		}
		label := fmt.Sprintf("%-12s no ", c.Name)
		for _, lack := range c.Missing {
			fmt.Fprintf(&b, "%-16s  %s: %s\n%18scure: %s\n", label, lack.Piece, lack.Problem, "", lack.Cure)
			label = ""
		}
	}
	_, err := io.WriteString(w, printable.Lines(b.String()))
	return err
}
