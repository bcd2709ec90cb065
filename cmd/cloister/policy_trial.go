package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/cmd/cloister/internal/show"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/policies"
)

type policyTestFlags struct {
	jobFlags
	policy          string
	absent          []string
	sandbox, asJSON bool
}

func policyTestCommand() *cobra.Command {
	var f policyTestFlags
	cmd := &cobra.Command{
		Use:   "test [FILE] [flags] [-- COMMAND...]",
		Short: "Run a policy's own cases, and judge a job by it, with no VM",
		Long: `Run the cases under a policy's "tests" key, with no VM.

Given a job, by --config or by the flags and command of "cloister run", also judge that job's
manifest by the policy, and list the checks that only a run can make. No broker is asked and
no secret is read. FILE defaults to the job file's policy.

The exit status is 0 if nothing fails, 1 if something does, a file is not valid or there is
nothing to test, and 2 if something cannot be read.`,
		Example: `  cloister policy test policy.yaml
  cloister policy test --config cloister.yaml --absent patients.csv`,
		RunE: f.run,
	}
	f.drafting, f.judging = true, true
	f.register(cmd)
	flags := cmd.Flags()
	flags.SetInterspersed(true)
	flags.StringVar(&f.policy, "policy", "", "test the policy in `FILE`, as the argument does")
	flags.StringArrayVar(&f.absent, "absent", nil, "take the input `NAME`, whose file is not here, to be the data that the policy wants")
	flags.BoolVar(&f.sandbox, "sandbox", false, `judge the job as "sandbox create" would start it, which is interactive`)
	flags.BoolVar(&f.asJSON, "json", false, "print JSON")
	return cmd
}

// A policyTestReport is what --json prints.
type policyTestReport struct {
	Version int `json:"version"`
	// Passed says that nothing failed. It does not say that a run would be accepted.
	Passed bool              `json:"passed"`
	Tests  []policyTestCase  `json:"tests"`
	Job    *policies.Preview `json:"job,omitempty"`
}

type policyTestCase struct {
	Name  string `json:"name"`
	OK    bool   `json:"ok"`
	Error string `json:"error,omitempty"`
}

func (f *policyTestFlags) run(cmd *cobra.Command, args []string) error {
	command, hasJob, err := f.read(args)
	if err != nil {
		return err
	}
	policy, err := loadPolicyUnderReview(f.policy)
	if err != nil {
		return err
	}
	roots, err := localSimRoots()
	if err != nil {
		return err
	}
	report := policyTestReport{Version: 1, Passed: true, Tests: []policyTestCase{}}
	for _, r := range policy.Test(cmd.Context(), filepath.Dir(f.policy), roots) {
		c := policyTestCase{Name: r.Name, OK: r.Err == nil}
		if !c.OK {
			report.Passed, c.Error = false, r.Err.Error()
		}
		report.Tests = append(report.Tests, c)
	}
	if hasJob {
		if report.Job, err = f.preview(cmd.Context(), policy, command); err != nil {
			return err
		}
		report.Passed = report.Passed && !report.Job.Refused()
	} else if len(report.Tests) == 0 {
		return &exitError{statusNo, withHint(errors.New(f.policy+" has no tests"), `add accept and refuse cases under "tests", or give a job with --config`)}
	}
	if f.asJSON {
		err = printable.JSON(cmd.OutOrStdout(), report)
	} else {
		err = report.write(cmd.OutOrStdout())
	}
	if err == nil && !report.Passed {
		return &exitError{status: statusNo}
	}
	return err
}

// read settles the policy, and whether there is a job.
func (f *policyTestFlags) read(args []string) (command []string, hasJob bool, err error) {
	flags := f.cmd.Flags()
	if dash := f.cmd.ArgsLenAtDash(); dash >= 0 {
		args, command = args[:dash], args[dash:]
	}
	if len(args) > 1 || len(args) == 1 && flags.Changed("policy") {
		return nil, false, withHint(errors.New(`give one policy, and a command only after "--"`), "usage: "+f.cmd.UseLine())
	}
	hasJob = len(command) > 0
	flags.Visit(func(flag *pflag.Flag) { hasJob = hasJob || flag.Name != "policy" && flag.Name != "json" })
	if len(args) == 1 {
		_ = flags.Set("policy", args[0]) // any text will do
	}
	command, err = f.configure(command)
	if _, unreadable := errors.AsType[*fs.PathError](err); err != nil && !unreadable {
		err = &exitError{statusNo, err}
	} else if err == nil && !flags.Changed("policy") {
		err = withHint(errors.New("no policy was named"), `give its file, or a job file that has "policy"`)
	}
	return command, hasJob, err
}

func (f *policyTestFlags) preview(ctx context.Context, policy *policies.Policy, command []string) (*policies.Preview, error) {
	job, err := f.job(command)
	if err != nil {
		return nil, err
	}
	job.Policy = policy
	preview, err := f.client().Preview(ctx, job, launcher.PreviewOptions{Sandbox: f.sandbox, Absent: f.absent})
	progress.Clear()
	if errors.Is(err, fs.ErrNotExist) && strings.HasPrefix(err.Error(), "input ") {
		err = withHint(err, "if that is data which only the run will have, give --absent and its name in /sandbox")
	}
	return preview, err
}

func (r policyTestReport) write(w io.Writer) error {
	failed, text := 0, ""
	for _, c := range r.Tests {
		if c.OK {
			text += "ok    " + printable.Line(c.Name) + "\n"
		} else {
			failed++
			text += "FAIL  " + printable.Line(c.Name) + "\n        " + printable.Line(c.Error) + "\n"
		}
	}
	if len(r.Tests) > 0 {
		text += fmt.Sprintf("%s, %d failed\n", countOf(len(r.Tests), "test"), failed)
	}
	if r.Job != nil && text != "" {
		text += "\nthe job:\n"
	}
	if _, err := io.WriteString(w, text); err != nil || r.Job == nil {
		return err
	}
	return show.Preview(w, *r.Job)
}
