package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/cloister/cloister/cmd/cloister/internal/console"
	"github.com/cloister/cloister/launcher"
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
		_, err = fmt.Println(id)
	}
	return result, err
}

// collectFlags say where the results of a kept VM go.
type collectFlags struct {
	out, report string
	receipt     receiptFlags
}

func (f *collectFlags) add(flags *pflag.FlagSet) {
	flags.StringVar(&f.out, "out", "", "save /out in `DIR`")
	flags.StringVar(&f.report, "report", "", "write outcome, checks, times and usage to `FILE`, as JSON")
	f.receipt.add(flags)
}

// collection finds out first whether the results could be kept.
func (f *collectFlags) collection(flags *pflag.FlagSet) (launcher.Collection, error) {
	job := launcher.Job{OutDir: f.out}
	err := errors.Join(refuseEmptyFlags(flags, "out", "report"), checkReport(f.report), f.receipt.apply(&job))
	return launcher.Collection{Stdout: os.Stdout, Stderr: os.Stderr, OutDir: f.out, Receipt: job.Receipt, Started: sayPlatform}, err
}

func (f *collectFlags) save(result *launcher.Result) error {
	return errors.Join(f.receipt.save(result), writeReport(f.report, result))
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
	collectFlags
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
	for _, other := range []string{"keep", "out", "report"} {
		cmd.MarkFlagsMutuallyExclusive("cancel", other)
	}
	return cmd
}

func (f *waitFlags) run(cmd *cobra.Command, args []string) error {
	id, ctx := args[0], interruptible(cmd.Context())
	to, err := f.collection(cmd.Flags())
	if err != nil {
		return err
	}
	client, err := f.host.clientFor(id)
	if err != nil {
		return err
	}
	if f.cancel {
		return client.Remove(ctx, id)
	}
	result, err := client.Wait(ctx, id, to)
	blameSignal(result, err)
	sayActivity(result.Activity)
	exit := &exitError{result.ExitStatus, explanation(result, err)}
	if err := f.save(result); err != nil {
		return errors.Join(exit.err, err)
	}
	switch {
	case err != nil || f.keep:
	case f.out == "":
		say(fmt.Sprintf(`the VM is kept for the sake of /out: "cloister wait %s --out DIR" saves it, and --cancel discards it`, id))
	default:
		if err := client.Remove(ctx, id); err != nil {
			say("the VM could not be removed, and stays until its time is up: " + err.Error())
		}
	}
	return exit
}
