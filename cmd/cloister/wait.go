package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/cloister/cloister/cmd/cloister/internal/console"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host"
)

// interruptible returns a context that a signal cancels.
func interruptible(ctx context.Context) context.Context {
	ctx, _ = console.CatchSignals(ctx, func(i console.Interrupt) { os.Exit(i.ExitStatus()) })
	return ctx
}

// blameSignal gives a result the status of the signal that cut it short, if one did.
func blameSignal(result *launcher.Result, err error) {
	if interrupt, ok := errors.AsType[console.Interrupt](err); ok {
		result.ExitStatus = interrupt.ExitStatus()
	}
}

func detach(ctx context.Context, client *launcher.Client, job launcher.Job) (*launcher.Result, error) {
	job.Started = sayPlatform
	id, result, err := client.Detach(interruptible(ctx), job)
	if blameSignal(result, err); err == nil {
		err = announce(client, id)
	}
	return result, err
}

// announce prints the id of a VM that is kept, and tells of its deadlines.
func announce(client *launcher.Client, id string) error {
	if k, err := client.Find(id); err == nil && !k.Expires.IsZero() {
		say(fmt.Sprintf("%s is ended at %s (--ttl), and its output can be collected until %s",
			id, k.Expires.Local().Format(time.DateTime), k.KeptUntil.Local().Format(time.DateTime)))
	}
	if _, err := fmt.Println(id); err != nil {
		return fmt.Errorf("%s has started, and its id could not be printed: %w", id, err)
	}
	return nil
}

// collection finds the runner that holds id, and whether the results could be kept.
func (f *resultFlags) collection(flags *pflag.FlagSet, runner *hostFlags, id string) (*launcher.Client, launcher.Collection, error) {
	outliveClosedPipes()
	to := launcher.Collection{OutDir: f.out, Overwrite: f.overwrite, Discard: f.discard, Receipt: f.receipt != ""}
	client, err := runner.clientFor(id)
	if err != nil {
		return nil, to, err
	}
	client.Unclaimed = "."
	kept, err := client.Find(id)
	return client, to, cmp.Or(err, f.checkReport(kept.Protected), f.check(flags, kept.Protected))
}

// clientFor returns a client of the runner that holds id.
func (f *hostFlags) clientFor(id string) (*launcher.Client, error) {
	client := newClient()
	kept, err := client.Find(id)
	if errors.Is(err, launcher.ErrUnknownID) {
		return nil, withHint(err, knownIDs(client))
	} else if err != nil {
		return nil, err
	}
	return client, f.reconnect(client, kept.Runner)
}

func knownIDs(client *launcher.Client) string {
	all, _ := client.Kept()
	if len(all) == 0 {
		return `"cloister sandbox create" and "cloister run --detach" print an id, which holds only for the user and the CLOISTER_HOME that it ran with`
	}
	hint := "the latest are:"
	for _, k := range all[max(0, len(all)-10):] {
		hint += fmt.Sprintf("\n  %s  %s  %.60q", k.ID, k.Created.Local().Format(time.DateTime), strings.Join(k.Command, " "))
	}
	return hint
}

type waitFlags struct {
	resultFlags
	host         hostFlags
	keep, cancel bool
}

func waitCommand() *cobra.Command {
	var f waitFlags
	cmd := &cobra.Command{
		Use:   "wait ID",
		Short: "Wait for a detached run, and collect its results",
		Long: `Verify a detached run's guest again, write all its output, and exit as "cloister run" would have.

The VM is removed once its results are saved. Ctrl-C leaves it running.`,
		Example: `  id=$(cloister run --simulate --detach --in train.py -- python3 train.py)
  cloister wait "$id" --out result --receipt receipt.json`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 {
				return withHint(errors.New("wait takes the id of one detached run"), knownIDs(newClient()))
			}
			return nil
		},
		RunE: f.run,
	}
	f.add(cmd.Flags())
	f.host.add(cmd.Flags())
	cmd.Flags().BoolVar(&f.keep, "keep", false, "leave the VM, so that its results can be collected again")
	cmd.Flags().BoolVar(&f.cancel, "cancel", false, "end the run and discard its results")
	for _, other := range []string{"keep", "out", "report", "receipt"} {
		cmd.MarkFlagsMutuallyExclusive("cancel", other)
	}
	return cmd
}

func (f *waitFlags) run(cmd *cobra.Command, args []string) error {
	id := args[0]
	ctx, stop := context.WithCancelCause(interruptible(cmd.Context()))
	defer stop(nil)
	client, to, err := f.collection(cmd.Flags(), &f.host, id)
	if err != nil {
		return err
	} else if f.cancel {
		return client.Remove(ctx, id)
	}
	lostStream := false
	onError := func() {
		// With nothing else to deliver, there is no more to wait for.
		if lostStream = true; f.out == "" && f.receipt == "" {
			stop(console.Interrupt{Signal: syscall.SIGPIPE})
		}
	}
	to.Stdout, to.Stderr, to.Started = watchedStream{workload.Stdout, onError}, watchedStream{workload.Stderr, onError}, sayPlatform
	result, err := client.Wait(ctx, id, to)
	blameSignal(result, err)
	sayActivity(result.Activity)
	if errors.Is(err, host.ErrNotFound) {
		err = withHint(err, fmt.Sprintf(`no results were saved; "cloister wait %s --cancel" forgets the id`, id))
	}
	exit, saved := f.conclude(result, err)
	switch {
	case !saved || f.keep || lostStream || err != nil && !errors.Is(err, launcher.ErrIncomplete):
	case result.Uncollected && !f.discard:
		say(fmt.Sprintf(`the VM is kept for the sake of /out: "cloister wait %s --out DIR" saves it, and --cancel discards it`, id))
	default:
		if err := client.Remove(ctx, id); err != nil {
			say(fmt.Sprintf(`the VM could not be removed: %v; "cloister wait --cancel %s" tries again`, err, id))
		}
	}
	return exit
}

// A watchedStream tells of a write that fails.
type watchedStream struct {
	console.Stream
	onError func()
}

func (w watchedStream) Write(p []byte) (int, error) {
	n, err := w.Stream.Write(p)
	if err != nil {
		w.onError()
	}
	return n, err
}
