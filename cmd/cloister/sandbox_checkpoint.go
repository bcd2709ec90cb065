package main

import (
	"context"
	"errors"
	"fmt"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/launcher"
)

func sandboxCheckpointCommand() *cobra.Command {
	var host hostFlags
	var broker brokerFlags
	cmd := &cobra.Command{
		Use:   "checkpoint ID",
		Short: "Save a sandbox's files, encrypted, and print the checkpoint's id",
		Long: `Save a sandbox's writable folders on its host, encrypted in the guest, and print the checkpoint's id.
Processes are not saved. A sandbox that had a broker's secrets needs --broker.`,
		Example: `  saved=$(cloister sandbox checkpoint "$id")
  cloister sandbox create --from "$saved"`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			ctx := interruptible(cmd.Context())
			brokers, err := broker.named()
			if err != nil {
				return err
			}
			return host.withSandbox(ctx, args[0], func(s *launcher.Sandbox) error {
				made, err := s.Checkpoint(ctx, brokers...)
				if progress.Clear(); err == nil {
					_, err = fmt.Fprintln(cmd.OutOrStdout(), made.ID)
				}
				return err
			})
		},
	}
	host.addAddress(cmd.Flags())
	broker.add(cmd.Flags(), "broker-token-file")
	cmd.AddCommand(checkpointListCommand(), checkpointRemoveCommand())
	return cmd
}

// named returns the broker that the flags or the environment name, if they do.
func (f *brokerFlags) named() ([]keys.Releaser, error) {
	if err := f.check(); err != nil || f.address() == "" {
		return nil, err
	}
	client, err := f.connect()
	if err != nil {
		return nil, err
	}
	return []keys.Releaser{client}, nil
}

func checkpointListCommand() *cobra.Command {
	var asJSON bool
	cmd := &cobra.Command{
		Use: "ls", Short: "List your checkpoints", Example: "  cloister sandbox checkpoint ls --json", Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			all, err := newClient().Checkpoints()
			if err != nil {
				return err
			} else if asJSON {
				return printable.JSON(cmd.OutOrStdout(), all)
			}
			table := tabwriter.NewWriter(cmd.OutOrStdout(), 0, 0, 2, ' ', 0)
			_, _ = fmt.Fprintln(table, "ID\tSANDBOX\tVERSION\tPLATFORM\tMADE\tSIZE\tSECRETS")
			for _, k := range all {
				platform := string(k.Platform)
				if k.Simulated {
					platform += " (simulated)"
				}
				_, _ = fmt.Fprintf(table, "%s\t%s\t%d\t%s\t%s\t%dK\t%d\n",
					k.ID, k.Sandbox, k.Version, platform, k.Created.Local().Format(time.DateTime), (k.Size+1023)>>10, len(k.Lineage))
			}
			return table.Flush()
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func checkpointRemoveCommand() *cobra.Command {
	var host hostFlags
	var forget bool
	remove := func(ctx context.Context, id string) error {
		client := newClient()
		if forget {
			return client.ForgetCheckpoint(id)
		}
		k, err := client.FindCheckpoint(id)
		if err == nil && k.Runner != "" {
			err = host.reconnect(client, k.Runner)
		}
		if err == nil {
			err = client.RemoveCheckpoint(ctx, id)
		}
		if err != nil && k.Runner != "" {
			err = withHint(err, "if its runner is gone for good, --forget removes it from the list")
		}
		return explainCheckpoint(err)
	}
	cmd := &cobra.Command{
		Use: "rm CHECKPOINT...", Short: "Delete checkpoints", Example: `  cloister sandbox checkpoint rm "$saved"`, Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, ids []string) error {
			var errs []error
			for _, id := range ids {
				errs = append(errs, remove(cmd.Context(), id))
			}
			return errors.Join(errs...)
		},
	}
	host.addAddress(cmd.Flags())
	cmd.Flags().BoolVar(&forget, "forget", false, "ask no runner, and only destroy your share of the key")
	return cmd
}

func explainCheckpoint(err error) error {
	if errors.Is(err, launcher.ErrUnknownCheckpoint) {
		return withHint(err, `"cloister sandbox checkpoint ls" lists them`)
	}
	return err
}
