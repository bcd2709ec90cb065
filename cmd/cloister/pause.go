package main

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host"
)

func switchCommand(name, short string, change func(*launcher.Client, context.Context, string) error) *cobra.Command {
	var runner hostFlags
	cmd := &cobra.Command{
		Use: name + " ID...", Short: short, Example: "  cloister sandbox " + name + ` "$id"`, Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, ids []string) error {
			var errs []error
			for _, id := range ids {
				client, err := runner.clientFor(id)
				if err == nil {
					err = change(client, cmd.Context(), id)
				}
				errs = append(errs, err)
			}
			return errors.Join(errs...)
		},
	}
	runner.addAddress(cmd.Flags())
	return cmd
}

// askLimit is how long a list waits for runners.
const askLimit = 5 * time.Second

// listKept leaves out what has ended with its ttl. It forgets nothing: a runner has no
// such VM for a wrong token either, and whoever comes back with the id is to hear why.
func listKept(ctx context.Context) ([]launcher.Kept, error) {
	all, err := newClient().Kept()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, askLimit)
	defer cancel()
	var asking errgroup.Group
	asking.SetLimit(64)
	for i := range all {
		k, client := &all[i], newClient()
		if k.State = "unknown"; new(hostFlags).connectNamed(client, k.Runner) != nil {
			continue
		}
		asking.Go(func() error {
			state, err := client.State(ctx, k.ID)
			switch gone := errors.Is(err, host.ErrNotFound); {
			case endedEmpty(*k, err):
				k.State = ""
			case gone:
				k.State = "lost"
			case err != nil:
			case k.HasExpired() && state != host.Finished:
				k.State = "expired"
			default:
				k.State = state
			}
			return nil //nolint:nilerr // a runner that does not answer leaves the state unknown
		})
	}
	err = asking.Wait()
	return slices.DeleteFunc(all, func(k launcher.Kept) bool { return k.State == "" }), err
}
