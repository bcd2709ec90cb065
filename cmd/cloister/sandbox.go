package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/launcher"
)

func sandboxCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "sandbox",
		Short: "Keep an attested VM for many commands",
		Example: `  id=$(cloister sandbox create --simulate --in data.csv)
  cloister sandbox exec "$id" -- wc -l data.csv
  cloister sandbox rm "$id" --out result`,
	}
	cmd.AddCommand(sandboxCreateCommand(), sandboxExecCommand(), sandboxCopyCommand(), sandboxForwardCommand(), sandboxListCommand(), sandboxRemoveCommand())
	cmd.AddCommand(sandboxCheckpointCommand(), sandboxForkCommand())
	cmd.AddCommand(
		switchCommand("pause", "Stop sandboxes where they stand, until they are resumed", (*launcher.Client).Pause),
		switchCommand("resume", "Let paused sandboxes go on", (*launcher.Client).Resume))
	return cmd
}

func sandboxCreateCommand() *cobra.Command {
	var f sandboxFlags
	cmd := &cobra.Command{
		Use:   "create [flags] [-- COMMAND...]",
		Short: "Start a sandbox and print its id",
		Long: `Start a sandbox and print its id. It takes the flags of "cloister run". A command starts in the
background, and --timeout bounds each command.`,
		Example: `  cloister sandbox create --simulate --in project --ttl 2h
  cloister sandbox create --simulate -- python3 -m http.server 8000
  cloister sandbox create --from "$checkpoint"`,
		RunE: func(cmd *cobra.Command, command []string) error {
			return f.launch(cmd.Context(), command, f.create)
		},
	}
	f.add(cmd)
	cmd.Flags().StringVar(&f.origin.Checkpoint, "from", "", "start with the files and settings of `CHECKPOINT`, or of the latest of the sandbox with that id")
	cmd.Flags().BoolVar(&f.origin.Older, "older", false, "go back to a checkpoint that is not its sandbox's latest")
	return cmd
}

// keepSandbox takes the outcome of a start, and prints the id.
func keepSandbox(ctx context.Context, client *launcher.Client, sandbox *launcher.Sandbox, result *launcher.Result, err error) (*launcher.Result, error) {
	if blameSignal(result, err); err != nil {
		return result, err
	}
	defer sandbox.Close()
	sayPlatform(*result)
	id, err := sandbox.Keep(ctx)
	if err == nil {
		err = announce(client, id)
	}
	return result, err
}

// withSandbox verifies the sandbox again, and calls use with it.
func (f *hostFlags) withSandbox(ctx context.Context, id string, use func(*launcher.Sandbox) error) error {
	client, err := f.clientFor(id)
	if err != nil {
		return err
	}
	sandbox, result, err := client.Open(ctx, id)
	if blameSignal(result, err); err != nil {
		return &exitError{result.ExitStatus, explanation(result, err)}
	}
	defer sandbox.Close()
	err = use(sandbox)
	if _, ok := errors.AsType[*exitError](err); ok || err == nil {
		return err
	}
	result.ExitStatus = statusFailed
	if _, refused := errors.AsType[*launcher.RefusedError](err); refused {
		result.ExitStatus = statusRefused
	}
	blameSignal(result, err)
	return &exitError{result.ExitStatus, explanation(result, err)}
}

func sandboxListCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use:     "ls",
		Short:   "List your sandboxes and detached runs",
		Example: "  cloister sandbox ls --json",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			all, err := listKept(cmd.Context())
			if err != nil {
				return err
			} else if asJSON {
				return printable.JSON(cmd.OutOrStdout(), all)
			}
			table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
			_, _ = fmt.Fprintln(table, "ID\tKIND\tSTATE\tPLATFORM\tENDS\tCOMMAND")
			for _, k := range all {
				kind, platform := "run", string(k.Platform)
				if k.Sandbox {
					kind = "sandbox"
				}
				if k.Simulated {
					platform += " (simulated)"
				}
				ends := "-"
				if !k.Expires.IsZero() {
					ends = k.Expires.Local().Format(time.DateTime)
				}
				command := strings.Join(strings.Fields(strings.Join(k.Command, " ")), " ")
				_, _ = fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\t%.50s\n", k.ID, kind, k.State, platform, ends, printable.Lines(command))
			}
			return table.Flush()
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}
