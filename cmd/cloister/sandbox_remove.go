package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host"
)

type removeFlags struct {
	resultFlags
	host hostFlags
}

func sandboxRemoveCommand() *cobra.Command {
	var f removeFlags
	cmd := &cobra.Command{
		Use:   "rm ID...",
		Short: "Save the results of sandboxes, and end them",
		Long: `Save what each sandbox has in /out, and end it. With no --out, that goes to a new folder here.
A sandbox whose results cannot be saved is kept.`,
		Example: `  cloister sandbox rm "$id" --out result --receipt receipt.json
  cloister sandbox rm "$id" --discard`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, ids []string) error {
			if f.named() && len(ids) > 1 {
				return errors.New("--out, --receipt and --report take only one sandbox at a time")
			}
			ctx := interruptible(cmd.Context())
			var last error
			for _, id := range ids {
				if err := f.remove(ctx, cmd.Flags(), id); err != nil {
					if last != nil {
						explain(last)
					}
					last = err
				}
			}
			return last
		},
	}
	f.add(cmd.Flags())
	f.host.add(cmd.Flags())
	return cmd
}

// endedEmpty reports whether err is about a VM that had no output, and so ended at its ttl. Any other
// that is not found has lost its results, or still has them: a runner says the same to a wrong token.
func endedEmpty(k launcher.Kept, err error) bool {
	return k.HasExpired() && errors.Is(err, host.ErrNotFound) && !errors.Is(err, host.ErrLost)
}

// named reports whether a flag names a place for any result.
func (f *removeFlags) named() bool { return f.out != "" || f.receipt != "" || f.report != "" }

func (f *removeFlags) remove(ctx context.Context, flags *pflag.FlagSet, id string) error {
	client, to, err := f.collection(flags, &f.host, id)
	if err != nil {
		return err
	} else if f.discard && !f.named() {
		return client.Remove(ctx, id)
	}
	state, err := client.State(ctx, id)
	if kept, _ := client.Find(id); endedEmpty(kept, err) && !f.named() && time.Now().Before(kept.KeptUntil) {
		return client.Remove(ctx, id)
	} else if state == host.Paused {
		_ = client.Resume(ctx, id) // or else Open says that it is paused
	}
	if f.named() {
		to.Started = sayPlatform
	}
	sandbox, result, err := client.Open(ctx, id)
	if err == nil {
		result, err = sandbox.Finish(ctx, to)
		sandbox.Close()
	}
	blameSignal(result, err)
	delivered := err == nil || errors.Is(err, launcher.ErrIncomplete)
	if errors.Is(err, launcher.ErrOverLimit) {
		err = withHint(err, fmt.Sprintf(`trim /out with "cloister sandbox exec %s" and try again; --discard in place of --out drops it`, id))
	} else if errors.Is(err, host.ErrNotFound) {
		err = withHint(err, fmt.Sprintf(`no results were saved; "cloister sandbox rm %s --discard" forgets the id`, id))
	} else if !delivered {
		err = fmt.Errorf("%w\n"+`it is kept: "cloister sandbox rm %s --discard" ends it without its results`, err, id)
	}
	exit, saved := f.conclude(result, err)
	if delivered && saved {
		if err := client.Remove(ctx, id); err != nil {
			return err
		}
	}
	return exit
}
