package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/cloister/cloister/cmd/cloister/internal/flagtext"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/launcher/host/remote"
	"github.com/cloister/cloister/policies"
)

type runFlags struct {
	jobFlags
	resultFlags
	policy, fault, vmm, accel string
	// lasting says that the VM outlives this process, and idle that it needs no command.
	lasting, idle bool
	ttl, standby  time.Duration
	cold          bool
	pool          host.Pool
	host          hostFlags
	gateway       gatewayFlags
}

func runCommand() *cobra.Command {
	var f runFlags
	cmd := &cobra.Command{
		Use:   "run [flags] -- COMMAND...",
		Short: "Run a command in a fresh, attested VM",
		Long: `Run a command in a fresh VM. Nothing is sent to it until its evidence has passed the policy.

The exit status is the workload's, or: 123 attestation or release refused, 124 timed out,
125 Cloister failed, 126 cannot execute, 127 not found, 137 out of memory.`,
		Example: `  cloister run --simulate --in patients.csv --in redact.py --secret salt=@salt.txt --out result -- python3 redact.py
  cloister run --simulate --broker https://keys.example.com:7443 --broker-token-file token --secret salt -- python3 redact.py
  cloister run --config cloister.yaml
  cloister run --simulate -it -- sh
  cloister run --simulate --simulate-fault debug -- true`,
		RunE: func(cmd *cobra.Command, command []string) error {
			return f.launch(cmd.Context(), command, func(ctx context.Context, client *launcher.Client, job launcher.Job) (*launcher.Result, error) {
				if f.lasting {
					return detach(ctx, client, job)
				}
				return attend(ctx, client, job)
			})
		},
	}
	cmd.Flags().BoolVarP(&f.lasting, "detach", "d", false, `print an id and return once the workload has started; "cloister wait ID" gets the results`)
	f.add(cmd)
	return cmd
}

func (f *runFlags) add(cmd *cobra.Command) {
	f.register(cmd)
	flags := cmd.Flags()
	flags.StringVar(&f.policy, "policy", "", "judge the guest by the policy in `FILE` (needed on snp and tdx; default elsewhere: pin the local bundle)")
	flags.StringVar(&f.fault, "simulate-fault", "", "inject a fault of `KIND`, to see a refusal: measurement, signature, debug, old-tcb, stale-nonce or manifest")
	flags.StringVar(&f.accel, "accel", "", "run the VM under `ACCEL`, kvm or tcg (default: kvm where it works)")
	flags.StringVar(&f.vmm, "vmm", "", "run the VM in `VMM`: qemu, or firecracker for a simulated platform (default: qemu)")
	flags.BoolVar(&f.cold, "cold", false, "boot the VM, where a simulated one would be restored from a snapshot")
	flags.DurationVar(&f.ttl, "ttl", 0, "end a sandbox or a detached run after `DURATION`, and its output a day later (default: for a sandbox, 24h more than --timeout)")
	flags.IntVar(&f.pool.Size, "pool", 0, "use a VM that was booted ahead, and keep `N` more ready; the agent alone then vouches for the command and inputs")
	flags.DurationVar(&f.pool.Idle, "pool-idle", launcher.DefaultPoolIdle, "end the pool `DURATION` after its latest use")
	if f.idle {
		flags.DurationVar(&f.standby, "standby", 0, "stop the sandbox's processors once it has been idle for `DURATION`, until its next use (default: never)")
	}
	f.resultFlags.add(flags)
	f.host.add(flags)
	f.gateway.add(flags)
}

// A starter is what a command does with its job. Its Result is never nil.
type starter func(context.Context, *launcher.Client, launcher.Job) (*launcher.Result, error)

func (f *runFlags) launch(ctx context.Context, command []string, start starter) error {
	command, err := f.configure(command)
	if unwritable := f.checkReport(f.namedFiles()); unwritable != nil {
		return errors.Join(err, unwritable)
	}
	outliveClosedPipes()
	var result *launcher.Result
	var job launcher.Job
	var client *launcher.Client
	if err == nil {
		job, err = f.runJob(command)
	}
	if err == nil {
		client, err = f.runClient()
	}
	if err == nil {
		result, err = start(ctx, client, job)
	} else {
		result, _ = failedStart(job, err)
	}
	exit, _ := f.conclude(result, err)
	return exit
}

// namedFiles lists the files that the command reads.
func (f *runFlags) namedFiles() []string {
	names := secretFiles(f.cmd.Flags(), f.file)
	f.cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		values := []string{flag.Value.String()}
		if list, ok := flag.Value.(pflag.SliceValue); ok {
			values = list.GetSlice()
		}
		if kind, _ := pflag.UnquoteUsage(flag); kind == "FILE" && !slices.Contains([]string{"receipt", "disclosure", "report"}, flag.Name) {
			names = append(names, values...)
		}
	})
	for _, text := range f.inputs {
		in, _ := flagtext.Input(text) // a fault is reported with the job's others
		names = append(names, in.Path)
	}
	return slices.DeleteFunc(names, func(name string) bool { return !exists(name) })
}

func (f *runFlags) runJob(command []string) (launcher.Job, error) {
	job, err := f.job(command)
	if err := errors.Join(err, f.refuseEmpty("policy", "simulate-fault")); err != nil {
		return job, err
	}
	if len(job.Command) == 0 && f.image == "" && !f.interactive && !f.idle {
		return job, withHint(errors.New("no command was given"), "cloister run --simulate -- python3 --version")
	}
	if f.ttl != 0 && !f.lasting {
		return job, withHint(errors.New("--ttl is for a run with --detach"), "--timeout bounds the workload's time")
	}
	if f.pool.Size != 0 {
		if job.Pool = f.pool; f.lasting && !f.idle {
			return job, errors.New("a detached run needs a VM of its own: leave out --pool")
		}
	}
	job.Fault, job.TTL, job.Standby = host.Fault(f.fault), f.ttl, f.standby
	job.OutDir, job.Overwrite, job.Discard, job.Receipt, job.Protected = f.out, f.overwrite, f.discard, f.receipt != "", f.namedFiles()
	if len(job.Recipients) > 0 && job.OutDir == "" && !f.lasting && term.IsTerminal(int(os.Stdout.Fd())) {
		return job, withHint(errors.New("sealed output is binary, and stdout is a terminal"), "give --out DIR, or redirect stdout to a file")
	}
	if err := f.check(f.cmd.Flags(), job.Protected); err != nil {
		return job, err
	}
	if f.policy != "" {
		job.Policy, err = policies.Load(f.policy)
	}
	return job, err
}

func (f *runFlags) runClient() (_ *launcher.Client, err error) {
	client := f.client()
	client.VMM, client.Accel, client.Cold = f.vmm, f.accel, f.cold
	if client.Gateway, err = f.gateway.gateway(); err != nil {
		return nil, err
	}
	return client, f.host.apply(client, f.lasting || f.pool.Size > 0)
}

func attend(ctx context.Context, client *launcher.Client, job launcher.Job) (*launcher.Result, error) {
	ctx, restore := takeConsole(ctx, &job)
	client.Unclaimed = "."
	result, err := client.Run(ctx, job)
	restore()
	blameSignal(result, err)
	sayActivity(result.Activity)
	return result, err
}

// sayPlatform labels every run that its host can look into.
func sayPlatform(r launcher.Result) {
	if progress.Clear(); r.Simulated {
		say(fmt.Sprintf("simulated run (%s, %s, %s): the guest is verified, but not hidden from this host", r.Platform, r.VMM, r.Accel))
	} else if !r.Confidential {
		say(fmt.Sprintf("measured boot (%s, %s, %s): the guest is verified, but not hidden from this host", r.Platform, r.VMM, r.Accel))
	}
}

// explanation is what a person should hear of a run's end, if anything.
func explanation(result *launcher.Result, err error) error {
	if refused, ok := errors.AsType[*launcher.RefusedError](err); ok {
		return explainRefusal(err, refused)
	}
	switch {
	case errors.Is(err, launcher.ErrNoPlatform):
		return withHint(err, "--simulate runs the same steps in a plain VM, which hides nothing from the host; \"cloister doctor\" says what this machine lacks")
	case errors.Is(err, host.ErrPaused):
		return withHint(host.ErrPaused, `"cloister sandbox resume ID" lets it go on`)
	case errors.Is(err, remote.ErrBusy):
		return withHint(err, "--host-wait 10m waits for room")
	case err == nil && result.Detail != "":
		return errors.New(result.Detail)
	}
	return err
}

func explainRefusal(err error, refused *launcher.RefusedError) error {
	var lines, hints []string
	for _, check := range refused.Checks {
		// A broker may keep the values to itself.
		if lines = append(lines, "failed check: "+check.Name); check.Expected+check.Actual != "" {
			lines = append(lines, "  expected  "+check.Expected, "  actual    "+check.Actual)
		}
		if check.Hint != "" && !slices.Contains(hints, check.Hint) {
			hints = append(hints, check.Hint)
		}
	}
	if refused.NothingSent {
		lines = append(lines, "no command, input or secret was sent")
	}
	if len(lines) > 0 {
		err = fmt.Errorf("%w\n%s", err, strings.Join(lines, "\n"))
	}
	if len(hints) > 0 {
		err = withHint(err, strings.Join(hints, "\nhint: "))
	}
	return err
}
