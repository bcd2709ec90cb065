package main

import (
	"cmp"
	"fmt"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/image"
)

func imageCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "image",
		Short:   "Build, hash, list and remove images",
		Example: "  cloister image hash python:3.13-slim",
	}
	cmd.AddCommand(imageBuildCommand(), &cobra.Command{
		Use:   "hash [IMAGE]",
		Short: "Print the root hash that a policy pins an image by",
		Long: `Print the dm-verity root hash of a registry reference, an OCI folder or a "docker save" archive,
or else of the default image. It is the same on every machine, and needs neither root nor a VM.`,
		Example: "  cloister image hash python:3.13-slim\n  cloister image hash ./app.tar",
		Args:    cobra.MaximumNArgs(1),
		RunE:    withStore(hashImage),
	}, imageListCommand(), &cobra.Command{
		Use:     "rm IMAGE...",
		Short:   "Remove converted images, by name, digest or root hash",
		Example: "  cloister image rm python:3.13-slim",
		Args:    cobra.MinimumNArgs(1),
		RunE:    withStore(removeImages),
	})
	return cmd
}

func withStore(run func(*cobra.Command, *image.Store, []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		dirs, err := launcher.DefaultDirs()
		if err != nil {
			return err
		}
		return run(cmd, &image.Store{Dir: dirs.Images(), Progress: showProgress, Warn: say}, args)
	}
}

func hashImage(cmd *cobra.Command, store *image.Store, args []string) error {
	var disk *image.Disk
	if len(args) == 0 {
		b, err := newClient().Bundle(cmd.Context(), "")
		if err != nil {
			return err
		}
		disk = b.Image
	} else {
		// A reviewer must not be told what a tag once named.
		store.Warn = nil
		var err error
		if disk, err = store.Get(cmd.Context(), args[0]); err != nil {
			return err
		}
	}
	progress.Clear()
	_, err := fmt.Fprintln(cmd.OutOrStdout(), disk.RootHash)
	return err
}

func imageListCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "ls",
		Short:   "List the converted images",
		Example: "  cloister image ls",
		Args:    cobra.NoArgs,
	}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	cmd.RunE = withStore(func(cmd *cobra.Command, store *image.Store, _ []string) error { return listImages(cmd, store, *asJSON) })
	return cmd
}

type listedImage struct {
	Name       string    `json:"name"`
	FormerName string    `json:"former_name,omitempty"`
	RootHash   string    `json:"root_hash"`
	Size       int64     `json:"size_bytes"`
	Added      time.Time `json:"added"`
}

func listImages(cmd *cobra.Command, store *image.Store, asJSON bool) error {
	entries, err := store.List()
	if err != nil {
		return err
	}
	if asJSON {
		listed := make([]listedImage, len(entries))
		for i, e := range entries {
			listed[i] = listedImage{e.Name, e.FormerName, e.RootHash.String(), e.Size, e.Added}
		}
		return printable.JSON(cmd.OutOrStdout(), listed)
	}
	table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "NAME\tROOT HASH\tSIZE\tADDED")
	for _, e := range entries {
		name := cmp.Or(e.Name, "(built)")
		if e.FormerName != "" {
			name = "(none)"
		}
		_, _ = fmt.Fprintf(table, "%s\t%s\t%dM\t%s\n", printable.Lines(name), e.RootHash, e.Size>>20+1, e.Added.Format("2006-01-02"))
	}
	return table.Flush()
}

func removeImages(cmd *cobra.Command, store *image.Store, args []string) error {
	for _, which := range args {
		if _, err := store.Remove(cmd.Context(), which); err != nil {
			return err
		}
	}
	return nil
}
