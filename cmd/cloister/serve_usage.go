package main

import (
	"fmt"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/launcher/host/remote"
)

func serveUsageCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "usage", Short: "Show the CPU time, wall time, peak memory and traffic of each tenant's VMs", Example: "  cloister serve usage --json", Args: cobra.NoArgs,
	}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	return withRunnerHome(cmd, func(cmd *cobra.Command, home remote.Home, _ []string) error {
		all, err := home.Usage()
		if err != nil {
			return err
		} else if *asJSON {
			return printable.JSON(cmd.OutOrStdout(), all)
		}
		const mib = 1 << 20
		table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
		_, _ = fmt.Fprintln(table, "TENANT\tSINCE\tVMS\tCPU\tWALL\tPEAK MEMORY\tIN\tOUT") // Flush reports any failure
		for _, u := range all {
			_, _ = fmt.Fprintf(table, "%s\t%s\t%d\t%.1fs\t%.1fs\t%dM\t%.1fM\t%.1fM\n", printable.Lines(u.Tenant), u.Since.Local().Format(time.DateOnly), u.VMs,
				float64(u.CPUMillis)/1000, float64(u.WallMillis)/1000, u.PeakMemory/mib, float64(u.BytesIn)/mib, float64(u.BytesOut)/mib)
		}
		return table.Flush()
	})
}
