package main

import (
	"errors"

	"github.com/spf13/pflag"

	"github.com/cloister/cloister/cmd/cloister/internal/flagtext"
	"github.com/cloister/cloister/launcher"
)

// limitFlags bound a job.
type limitFlags struct{ limits launcher.Limits }

func (f *limitFlags) add(flags *pflag.FlagSet) {
	flags.IntVar(&f.limits.CPUs, "cpus", 1, "`N` virtual CPUs")
	flags.Var((*flagtext.Size)(&f.limits.Memory), "memory", "the guest's memory, files included (default 1G, or what --disk needs)")
	flags.Var((*flagtext.Size)(&f.limits.Disk), "disk", "room for inputs and written files (default: up to half of --memory)")
	flags.IntVar(&f.limits.PIDs, "pids", 1024, "at most `N` processes and threads")
	flags.DurationVar(&f.limits.Timeout, "timeout", 0, "end the workload after `DURATION`, such as 30s")
}

func (f *limitFlags) apply(job *launcher.Job) error {
	if f.limits.CPUs == 0 || f.limits.PIDs == 0 {
		return errors.New("--cpus and --pids must be above zero")
	}
	job.Limits = f.limits
	return nil
}
