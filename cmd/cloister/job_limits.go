package main

import (
	"errors"

	"github.com/spf13/pflag"

	"github.com/cloister/cloister/cmd/cloister/internal/flagtext"
	"github.com/cloister/cloister/launcher"
)

// limitFlags bound a job.
type limitFlags struct {
	limits   launcher.Limits
	writable []string
}

func (f *limitFlags) add(flags *pflag.FlagSet) {
	flags.IntVar(&f.limits.CPUs, "cpus", 1, "`N` virtual CPUs")
	flags.Var((*flagtext.Size)(&f.limits.Memory), "memory", "the guest's memory (default 1G)")
	flags.Var((*flagtext.Size)(&f.limits.Disk), "disk", "room for inputs and written files (default: half of --memory; more is kept on the host, encrypted)")
	flags.IntVar(&f.limits.PIDs, "pids", 1024, "at most `N` processes and threads")
	flags.DurationVar(&f.limits.Timeout, "timeout", 0, "end the workload after `DURATION`, such as 30s")
	flags.DurationVar(&f.limits.CPUTime, "cpu-time", 0, "end the workload once its processes have computed for `DURATION`")
	flags.Var((*flagtext.Size)(&f.limits.Output), "max-output", "bound stdout, stderr and /out together")
	flags.StringArrayVar(&f.writable, "writable", nil, "let the workload change the image's folder `DIR` (repeatable)")
}

func (f *limitFlags) apply(job *launcher.Job) error {
	if f.limits.CPUs == 0 || f.limits.PIDs == 0 {
		return errors.New("--cpus and --pids must be above zero")
	}
	job.Limits, job.Writable = f.limits, f.writable
	return nil
}
