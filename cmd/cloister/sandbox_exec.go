package main

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/launcher"
)

type execFlags struct {
	processFlags
	host    hostFlags
	results resultFlags
}

func sandboxExecCommand() *cobra.Command {
	var f execFlags
	var c launcher.Command
	cmd := &cobra.Command{
		Use:   "exec [flags] ID -- COMMAND...",
		Short: "Run a command in a sandbox",
		Long:  `Verify a sandbox again, and run a command in it. Streams, signals and the exit status are as for "cloister run".`,
		Example: `  cloister sandbox exec "$id" -- python3 analyse.py
  cloister sandbox exec -it "$id" -- sh`,
		RunE: func(cmd *cobra.Command, args []string) error {
			// Flags may also stand between the id and the command.
			if len(args) > 0 {
				if err := cmd.Flags().Parse(args[1:]); err != nil {
					return cmd.FlagErrorFunc()(cmd, err)
				}
			}
			if c.Args = cmd.Flags().Args(); len(args) == 0 || len(c.Args) == 0 {
				return withHint(errors.New("exec takes an id and a command"), `cloister sandbox exec "$id" -- ls -l`)
			}
			return f.run(cmd.Context(), args[0], c)
		},
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false)
	f.add(flags)
	flags.DurationVar(&c.Timeout, "timeout", 0, "end the command after `DURATION`, such as 30s")
	flags.StringVar(&f.results.report, "report", "", "write outcome, checks, times and usage to `FILE`, as JSON")
	f.host.add(flags)
	return cmd
}

func (f *execFlags) run(ctx context.Context, id string, c launcher.Command) error {
	var job launcher.Job
	if err := errors.Join(f.results.checkReport(f.envFiles), f.apply(&job)); err != nil {
		return err
	}
	outliveClosedPipes()
	ctx, restore := takeConsole(ctx, &job)
	defer restore()
	c.Env, c.WorkDir, c.Stdin, c.Terminal = job.Env, job.WorkDir, job.Stdin, job.Terminal
	c.Stdout, c.Stderr, c.Signals, c.Started, c.Ended = job.Stdout, job.Stderr, job.Signals, job.Started, job.Ended
	return f.host.withSandbox(ctx, id, func(sandbox *launcher.Sandbox) error {
		result, err := sandbox.Exec(ctx, c)
		blameSignal(result, err)
		sayActivity(result.Activity)
		exit, _ := f.results.conclude(result, err)
		return exit
	})
}
