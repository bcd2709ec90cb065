package main

import (
	"context"
	"errors"
	"slices"
	"strings"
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

// listKept leaves out what its runner no longer has. The state of one whose runner
// cannot be asked is unknown.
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
			gone := errors.Is(err, host.ErrNotFound)
			if err == nil || gone {
				k.State = state
			}
			if err == nil && k.HasExpired() {
				k.State = "expired"
			}
			// Any other runner says the same to another tenant's token, and a list must not cost an owner's key.
			if gone && strings.HasPrefix(k.Runner, privatePrefix) {
				_ = client.Remove(ctx, k.ID) // or the next list will
			}
			return nil
		})
	}
	err = asking.Wait()
	return slices.DeleteFunc(all, func(k launcher.Kept) bool { return k.State == "" }), err
}
