package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/policies"
)

func policyCommand() *cobra.Command {
	return reviewerGroup("policy", "Write, check and test policies", policyInitCommand(), policyCheckCommand(), policyTestCommand())
}

// reviewerGroup takes its examples from its commands.
func reviewerGroup(name, short string, commands ...*cobra.Command) *cobra.Command {
	group := &cobra.Command{Use: name, Short: short, Annotations: reviewerAnnotations()}
	var examples []string
	for _, cmd := range commands {
		group.AddCommand(cmd)
		first, _, _ := strings.Cut(cmd.Example, "\n")
		examples = append(examples, first)
	}
	group.Example = strings.Join(examples, "\n")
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

// A policyCheckReport is what --json prints.
type policyCheckReport struct {
	Version  int      `json:"version"`
	Valid    bool     `json:"valid"`
	Faults   []string `json:"faults"`
	Warnings []string `json:"warnings"`
	// BrokerRefusal is empty if a broker would take the policy.
	BrokerRefusal string `json:"broker_refusal,omitempty"`
}

func policyCheckCommand() *cobra.Command {
	var strict, asJSON bool
	cmd := &cobra.Command{
		Use:   "check FILE",
		Short: "List a policy's faults, and warn where it is weak",
		Long: `List a policy's faults, each with its line, and warn where it is weak.

The exit status is 0 if the policy is valid, 1 if not, and 2 if it cannot be read.`,
		Example: "  cloister policy check --strict policy.yaml",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			policy, err := loadPolicyUnderReview(args[0])
			if invalid, ok := errors.AsType[*exitError](err); ok && asJSON {
				faults := policyCheckReport{Version: 1, Faults: strings.Split(invalid.Error(), "\n"), Warnings: []string{}}
				return cmp.Or(printable.JSON(cmd.OutOrStdout(), faults), error(&exitError{status: statusNo}))
			} else if err != nil {
				return err
			}
			warnings, report := policy.Warnings(time.Now()), ""
			for _, w := range warnings {
				report += "warning: " + printable.Line(w) + "\n"
			}
			checked := policyCheckReport{Version: 1, Valid: true, Faults: []string{}, Warnings: append([]string{}, warnings...)}
			if e := policy.Exposure(false); e != nil {
				checked.BrokerRefusal = e.Error()
				report += brokerRefusal(e) + "\n"
			}
			report += fmt.Sprintf("%s is valid, with %s\n", printable.Line(args[0]), countOf(len(warnings), "warning"))
			if asJSON {
				err = printable.JSON(cmd.OutOrStdout(), checked)
			} else {
				_, err = fmt.Fprint(cmd.OutOrStdout(), report)
			}
			if err == nil && strict && len(warnings) > 0 {
				return &exitError{status: statusNo}
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&strict, "strict", false, "exit 1 on a warning too")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func brokerRefusal(e *policies.Exposure) string {
	return "a broker would refuse it: " + printable.Line(e.Error())
}

func countOf(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}
