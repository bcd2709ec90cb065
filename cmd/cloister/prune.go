package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/prune"
)

func pruneCommand() *cobra.Command {
	var o launcher.PruneOptions
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "prune",
		Short: "Show what takes room, and remove what can be made again",
		Long: `Show what takes room, and remove converted images, snapshots, a runner's uploads, and superseded
bundles. What a run, a sandbox or a checkpoint needs stays.

Checkpoints and built images go only by name: "cloister sandbox checkpoint rm" and "cloister image rm".`,
		Example: "  cloister prune --dry-run\n  cloister prune --all",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if o.Runners, err = runnerFolders(o.Runners); err != nil {
				return err
			}
			items, err := newClient().Prune(cmd.Context(), o)
			report := pruneReport{DryRun: o.DryRun, Items: append([]prune.Item{}, items...)}
			for _, item := range items {
				if item.Removed {
					report.Removed += item.Size
				} else {
					report.Kept += item.Size
				}
			}
			if progress.Clear(); asJSON {
				return errors.Join(printable.JSON(cmd.OutOrStdout(), report), err)
			}
			return errors.Join(report.write(cmd.OutOrStdout()), err)
		},
	}
	flags := cmd.Flags()
	flags.BoolVarP(&o.All, "all", "a", false, "also remove what might not be had again: Debian's downloaded packages, and the guests of other releases")
	flags.BoolVar(&o.DryRun, "dry-run", false, "remove nothing")
	flags.StringArrayVar(&o.Runners, "runner-dir", nil, "also take the uploads of the runner that serves with --dir `DIR`")
	flags.BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

// runnerFolders adds those in the state folder to the ones named, which must be runners'.
func runnerFolders(named []string) ([]string, error) {
	dirs, err := launcher.DefaultDirs()
	if err != nil {
		return nil, err
	}
	home, err := runnerHome("")
	folders := []string{home.Dir, privateRunner(dirs, "").Home.Dir}
	for _, dir := range named {
		info, err := os.Stat(dir)
		if err != nil {
			return nil, fmt.Errorf("--runner-dir: %w", err)
		}
		if _, err := os.Stat(filepath.Join(dir, "serve.lock")); err != nil {
			return nil, fmt.Errorf("--runner-dir: no runner has served from %q", dir)
		}
		if !slices.ContainsFunc(folders, func(other string) bool { o, err := os.Stat(other); return err == nil && os.SameFile(info, o) }) {
			folders = append(folders, dir)
		}
	}
	return folders, err
}

type pruneReport struct {
	DryRun  bool         `json:"dry_run"`
	Items   []prune.Item `json:"items"`
	Removed int64        `json:"removed_bytes"`
	Kept    int64        `json:"kept_bytes"`
}

func (r pruneReport) write(w io.Writer) error {
	removed := "removed"
	if r.DryRun {
		removed = "would be removed"
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "KIND\tNAME\tSIZE\tSTATUS")
	for _, item := range r.Items {
		status := removed
		if !item.Removed {
			status = "kept: " + item.Reason
		}
		_, _ = fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", item.Kind, printable.Line(item.Name), megabytes(item.Size), printable.Line(status))
	}
	_, _ = fmt.Fprintf(table, "\n%s %s, %s kept\n", megabytes(r.Removed), removed, megabytes(r.Kept))
	return table.Flush()
}

func megabytes(size int64) string { return fmt.Sprintf("%dM", (size+1<<20-1)>>20) }
