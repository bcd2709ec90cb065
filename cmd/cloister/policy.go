package main

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/cmd/cloister/internal/show"
	"github.com/cloister/cloister/policies"
)

func policyCommand() *cobra.Command {
	return reviewerGroup("policy", "Write, check and test policies", policyInitCommand(), policyCheckCommand(), policyTestCommand())
}

// reviewerGroup fails on a mistyped subcommand, where cobra alone would print
// help and let a CI job pass.
func reviewerGroup(name, short string, commands ...*cobra.Command) *cobra.Command {
	group := &cobra.Command{Use: name, Short: short, Annotations: reviewerAnnotations()}
	var names, examples []string
	for _, cmd := range commands {
		group.AddCommand(cmd)
		first, _, _ := strings.Cut(cmd.Example, "\n")
		names, examples = append(names, cmd.Name()), append(examples, first)
	}
	group.Example = strings.Join(examples, "\n")
	group.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 {
			return cmd.Help()
		}
		return withHint(fmt.Errorf("%q has no command %q", cmd.CommandPath(), args[0]), "choose from "+strings.Join(names, ", "))
	}
	return group
}

func loadPolicy(path string) (*policies.Policy, error) {
	if path == "" {
		return nil, errors.New("the policy's file name is empty")
	}
	policy, err := policies.Load(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, withHint(err, `"cloister policy init" writes one`)
	}
	return policy, err
}

// loadPolicyUnderReview is loadPolicy for commands whose subject is the policy,
// to which a fault in it is an answer and not an obstacle.
func loadPolicyUnderReview(path string) (*policies.Policy, error) {
	policy, err := loadPolicy(path)
	if _, unreadable := errors.AsType[*fs.PathError](err); err != nil && !unreadable {
		return nil, &exitError{statusNo, err}
	}
	return policy, err
}

func policyCheckCommand() *cobra.Command {
	var strict bool
	cmd := &cobra.Command{
		Use:   "check FILE",
		Short: "List a policy's faults, and warn where it is weak",
		Long: `List a policy's faults, each with its line, and warn where it is weak.

The exit status is 0 if the policy is valid, 1 if not, and 2 if it cannot be read.`,
		Example: "  cloister policy check --strict policy.yaml",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			policy, err := loadPolicyUnderReview(args[0])
			if err != nil {
				return err
			}
			warnings, report := policy.Warnings(time.Now()), ""
			for _, w := range warnings {
				report += "warning: " + show.Line(w) + "\n"
			}
			report += fmt.Sprintf("%s is valid, with %s\n", show.Line(args[0]), countOf(len(warnings), "warning"))
			if _, err := fmt.Fprint(cmd.OutOrStdout(), report); err != nil {
				return err
			}
			if strict && len(warnings) > 0 {
				return &exitError{status: statusNo}
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&strict, "strict", false, "exit 1 on a warning too")
	return cmd
}

func policyTestCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "test FILE",
		Short: "Run a policy's own accept and refuse cases",
		Long: `Run the cases under a policy's "tests" key, with no VM and no network.

The exit status is 0 if all pass, 1 if one fails, there is none or the policy is
not valid, and 2 if it cannot be read.`,
		Example: "  cloister policy test policy.yaml",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			policy, err := loadPolicyUnderReview(args[0])
			if err != nil {
				return err
			}
			roots, err := localSimRoots()
			if err != nil {
				return err
			}
			results := policy.Test(cmd.Context(), filepath.Dir(args[0]), roots)
			if len(results) == 0 {
				return &exitError{statusNo, withHint(errors.New(args[0]+" has no tests"), `add accept and refuse cases under "tests"`)}
			}
			failed, report := 0, ""
			for _, r := range results {
				if r.Err == nil {
					report += "ok    " + show.Line(r.Name) + "\n"
				} else {
					failed++
					report += "FAIL  " + show.Line(r.Name) + "\n        " + show.Line(r.Err.Error()) + "\n"
				}
			}
			if _, err := fmt.Fprintf(cmd.OutOrStdout(), "%s%s, %d failed\n", report, countOf(len(results), "test"), failed); err != nil {
				return err
			}
			if failed > 0 {
				return &exitError{status: statusNo}
			}
			return nil
		},
	}
}

func countOf(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}
