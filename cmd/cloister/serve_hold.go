package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host/remote"
)

// holdName is not under "serve", so that whatever picks the runner's process by its
// command line leaves the holders alone.
const holdName = "hold-vm"

// thisProgram runs this very program, also once an upgrade has replaced its file. It
// gets this process's environment, and the runner's flags among given.
func thisProgram(command []string, dirs launcher.Dirs, given *pflag.FlagSet, last ...string) func() *exec.Cmd {
	args, env := runnerSettings(dirs, changedRunnerFlags(given))
	return func() *exec.Cmd {
		return &exec.Cmd{Path: "/proc/self/exe", Args: slices.Concat([]string{"cloister"}, command, args, last), Env: append(os.Environ(), env...)}
	}
}

// chooseHolder gives each VM a process of its own, unless none could outlive this one.
func (f *serveRunnerFlags) chooseHolder(flags *pflag.FlagSet) error {
	// The kernel ends all of a container's processes with the first.
	if f.endKept || os.Getpid() == 1 && !flags.Changed("end-kept") {
		return nil
	}
	dirs, err := launcher.DefaultDirs()
	f.options.Holder = thisProgram([]string{holdName}, dirs, flags, "--cold="+strconv.FormatBool(f.cold), "--shared="+f.sharedDir, "--")
	return err
}

func holdCommand() *cobra.Command {
	var f serveRunnerFlags
	var private string
	cmd := &cobra.Command{
		Use: holdName + " PATH", Short: `Hold one VM for "serve", which starts this itself`, Hidden: true, Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			local, err := f.shared()
			var revive func(context.Context) error
			if private != "" {
				local, err = f.local(f.dirs)
				runner := thisProgram([]string{"serve", "private"}, f.dirs, cmd.Flags(), private)
				revive = func(ctx context.Context) error { return privateRunner(f.dirs, private).Revive(ctx, runner()) }
			}
			if err != nil {
				return err
			}
			outliveClosedPipes() // standard error is one to the runner
			ctx, stop := untilSignal(cmd.Context())
			defer stop()
			return remote.Hold(ctx, local, args[0], revive)
		},
	}
	flags := cmd.Flags()
	f.add(flags)
	addDirFlags(flags, &f.dirs)
	flags.StringVar(&f.sharedDir, "shared", "", "the `DIR` of the simulator's roots")
	flags.BoolVar(&f.cold, "cold", false, "use no snapshot")
	flags.StringVar(&private, "for-private", "", "the `NAME` of the runner, if that is a private one")
	return cmd
}

func serveEndKeptCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "end-kept",
		Short: "End the sandboxes and detached runs that outlive the runner",
		Long: `End every tenant's sandboxes and detached runs, with all that their owners have not collected.
After the runner has stopped, this leaves nothing of it running.`,
		Example: "  cloister serve end-kept",
		Args:    cobra.NoArgs,
	}
	return withRunnerHome(cmd, func(_ *cobra.Command, home remote.Home, _ []string) error {
		ended, err := home.EndKept()
		if err == nil {
			say(fmt.Sprintf("kept VMs ended: %d", ended))
		}
		return err
	})
}
