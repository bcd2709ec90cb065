package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/pflag"

	"github.com/cloister/cloister/cmd/cloister/internal/console"
	"github.com/cloister/cloister/cmd/cloister/internal/flagtext"
	"github.com/cloister/cloister/launcher"
)

// processFlags describe a command's environment and streams.
type processFlags struct {
	interactive, terminal bool
	workDir               string
	env, envFiles         []string
}

func (f *processFlags) add(flags *pflag.FlagSet) {
	flags.StringArrayVarP(&f.env, "env", "e", nil, "set `NAME[=VALUE]`; a bare NAME takes its value from here")
	flags.StringArrayVar(&f.envFiles, "env-file", nil, "set the variables in `FILE`")
	flags.StringVarP(&f.workDir, "workdir", "w", "", "start in `DIR` (default: the image's, or /sandbox)")
	flags.BoolVarP(&f.interactive, "interactive", "i", false, "send stdin to the workload")
	flags.BoolVarP(&f.terminal, "tty", "t", false, "give the workload a terminal")
}

func (f *processFlags) apply(job *launcher.Job) error {
	job.WorkDir, job.Env = f.workDir, make(map[string]string)
	if f.interactive {
		job.Stdin = os.Stdin
	}
	if f.terminal {
		job.Terminal = console.Terminal()
	}
	var errs []error
	for _, name := range f.envFiles {
		errs = append(errs, flagtext.EnvFile(job.Env, name))
	}
	for _, text := range f.env {
		if err := flagtext.Variable(job.Env, text); err != nil {
			errs = append(errs, fmt.Errorf("--env: %w", err))
		}
	}
	return errors.Join(errs...)
}

// takeConsole gives job this process's streams, terminal and signals. The caller must
// call restore before it exits.
func takeConsole(ctx context.Context, job *launcher.Job) (_ context.Context, restore func()) {
	var keyboard console.Keyboard
	ctx, signals := console.CatchSignals(ctx, func(i console.Interrupt) {
		keyboard.Restore()
		os.Exit(i.ExitStatus())
	})
	job.Stdout, job.Stderr, job.Signals = workload.Stdout, workload.Stderr, signals.Workload
	if job.Terminal != nil {
		job.Stdout, job.Stderr = os.Stdout, os.Stderr
	}
	job.Started = func(r launcher.Result) {
		signals.Forward()
		if sayPlatform(r); job.Stdin != nil && job.Terminal != nil {
			keyboard.Raw()
		}
	}
	job.Ended = func() {
		signals.Reclaim()
		keyboard.Restore()
	}
	return ctx, keyboard.Restore
}
