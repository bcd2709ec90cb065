package main

import (
	"context"
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/launcher"
)

// sandboxFlags are those of a new sandbox, which may start from another's files.
type sandboxFlags struct {
	runFlags
	origin launcher.Origin
}

func (f *sandboxFlags) add(cmd *cobra.Command) {
	f.lasting, f.idle = true, true
	f.runFlags.add(cmd)
	cmd.Flags().BoolVar(&f.origin.FilesOnly, "files-only", false, "take the files, and none of the settings of the sandbox that they come from")
	for _, name := range []string{"out", "overwrite", "discard", "receipt", "disclosure", "interactive", "tty"} {
		_ = cmd.Flags().MarkHidden(name) // they are refused, with the command that takes them
	}
}

// descend gives job its origin, and leaves unset what no flag has set.
func (f *sandboxFlags) descend(job *launcher.Job) (err error) {
	if !f.cmd.Flags().Changed("cpus") {
		job.Limits.CPUs = 0
	}
	if !f.cmd.Flags().Changed("pids") {
		job.Limits.PIDs = 0
	}
	job.From = &f.origin
	f.origin.Brokers, err = f.broker.named()
	return err
}

// stayOn chooses the runner that the files are on, unless a flag names another. A private
// one is not returned to, since it may have exited.
func (f *sandboxFlags) stayOn(client *launcher.Client, runnerName string) error {
	if runnerName == "" || strings.HasPrefix(runnerName, privatePrefix) || f.host.host != "" {
		return nil
	}
	return f.host.reconnect(client, runnerName)
}

// elsewhere reaches the runner that the files are on, to which the flags' token may not belong.
func (f *sandboxFlags) elsewhere() *hostFlags {
	return &hostFlags{flags: f.host.flags}
}

func (f *sandboxFlags) create(ctx context.Context, client *launcher.Client, job launcher.Job) (*launcher.Result, error) {
	if err := f.restore(client, &job); err != nil {
		return failedStart(job, err)
	}
	ctx = interruptible(ctx)
	sandbox, result, err := client.Start(ctx, job)
	return keepSandbox(ctx, client, sandbox, result, err)
}

func (f *sandboxFlags) restore(client *launcher.Client, job *launcher.Job) error {
	if err := f.refuseEmpty("from"); err != nil {
		return err
	} else if f.origin.Checkpoint == "" && (f.origin.Older || f.origin.FilesOnly) {
		return errors.New("--older and --files-only go with --from")
	} else if f.origin.Checkpoint == "" {
		return nil
	}
	k, err := client.FindCheckpoint(f.origin.Checkpoint)
	if err != nil {
		return explainCheckpoint(err)
	}
	if err := f.stayOn(client, k.Runner); err != nil {
		return err
	}
	if k.Runner != "" && f.host.host != "" && k.Runner != client.RunnerName {
		store := newClient()
		if err := f.elsewhere().reconnect(store, k.Runner); err != nil {
			return err
		}
		f.origin.Store = store.Runner
	}
	return f.descend(job)
}

func failedStart(job launcher.Job, err error) (*launcher.Result, error) {
	return &launcher.Result{
		Version: launcher.ResultVersion, Outcome: launcher.Failed, ExitStatus: statusFailed, Detail: err.Error(),
		Platform: job.Platform, Simulated: job.Platform.Simulated(), Confidential: job.Platform.Confidential(),
	}, err
}

func sandboxForkCommand() *cobra.Command {
	var f sandboxFlags
	cmd := &cobra.Command{
		Use:   "fork ID [flags] [-- COMMAND...]",
		Short: "Start a sandbox on a copy of another's files, and print its id",
		Long: `Start a sandbox on a copy of another's files, and print its id. It has keys of its own, and the
other's settings but for those that flags change. Processes are not copied.`,
		Example: `  copy=$(cloister sandbox fork "$id")
  offline=$(cloister sandbox fork "$id" --simulate --files-only)`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) > 1 && cmd.ArgsLenAtDash() != 1 {
				return errors.New(`fork takes one id, and a command only after "--"`)
			}
			return f.launch(cmd.Context(), args[1:], func(ctx context.Context, client *launcher.Client, job launcher.Job) (*launcher.Result, error) {
				return f.fork(interruptible(ctx), args[0], client, job)
			})
		},
	}
	f.add(cmd)
	cmd.Flags().SetInterspersed(true)
	return cmd
}

func (f *sandboxFlags) fork(ctx context.Context, id string, client *launcher.Client, job launcher.Job) (*launcher.Result, error) {
	source := &f.host
	if f.host.host != "" {
		source = f.elsewhere()
	}
	first, err := source.clientFor(id)
	if err == nil {
		kept, _ := first.Find(id) // as clientFor just has
		err = errors.Join(f.stayOn(client, kept.Runner), f.descend(&job))
	}
	if err != nil {
		return failedStart(job, err)
	}
	parent, result, err := first.Open(ctx, id)
	if blameSignal(result, err); err != nil {
		return result, err
	}
	defer parent.Close()
	sandbox, result, err := client.Fork(ctx, parent, job)
	return keepSandbox(ctx, client, sandbox, result, err)
}
