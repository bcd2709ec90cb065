package main

import (
	"errors"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/cmd/cloister/internal/show"
	"github.com/cloister/cloister/policies"
)

// draftLifetime is about the interval between the vendors' firmware updates.
const draftLifetime = 180 * 24 * time.Hour

type policyInitFlags struct {
	evidenceFlags
	template, evidence string
}

func policyInitCommand() *cobra.Command {
	var f policyInitFlags
	cmd := &cobra.Command{
		Use:     "init",
		Short:   "Write a commented policy",
		Example: `  cloister policy init --evidence report.bin > policy.yaml`,
		RunE:    f.run,
	}
	flags := cmd.Flags()
	f.add(flags)
	flags.StringVar(&f.template, "template", "", "start from the `name`d one: production, regulated or ci (default ci if simulated, else production)")
	flags.StringVar(&f.evidence, "evidence", "", "trust the measurement and firmware in this report or quote (`file`)")
	return cmd
}

func (f *policyInitFlags) run(cmd *cobra.Command, args []string) error {
	draft := policies.Draft{Template: f.template, Expires: time.Now().Add(draftLifetime)}
	seen, err := f.trust(cmd)
	if err != nil {
		return err
	}
	draft.Platform, draft.Seen = seen.Platform, &seen.Claims
	text, err := draft.Render()
	if err != nil {
		return err
	}
	if _, err := cmd.OutOrStdout().Write(text); err != nil {
		return err
	}
	f.review(text, seen)
	return nil
}

// trust verifies the evidence as far as the collateral allows.
func (f *policyInitFlags) trust(cmd *cobra.Command) (*attest.Result, error) {
	evidence, err := f.read(cmd, f.evidence)
	if err != nil {
		return nil, err
	}
	result, err := f.verify(cmd.Context(), evidence, policies.Baseline(true))
	if err != nil {
		return nil, err
	}
	failed := slices.DeleteFunc(slices.Clone(result.Checks), func(c attest.Check) bool { return c.OK || c.Undecided })
	if len(failed) > 0 {
		refusal := &policies.Refusal{Simulated: result.Simulated, Checks: failed}
		return nil, &exitError{statusNo, withHint(errors.New(show.Line(refusal.Error())),
			`no policy is written from evidence that fails verification; "cloister verify" shows the details`)}
	}
	return result, nil
}

// review tells the author what is left to do.
func (f *policyInitFlags) review(text []byte, seen *attest.Result) {
	if seen != nil {
		say("warning: this policy trusts what it saw; check the measurement against one that you built or were given by its publisher")
		if !seen.Genuine && !seen.Simulated {
			say("warning: the evidence was not shown to be genuine, so anyone could have written it")
		}
	}
	policy, err := policies.Parse("the policy", text)
	if err != nil {
		say("warning: " + err.Error())
		return
	}
	for _, w := range policy.Warnings(time.Now()) {
		say("warning: " + show.Line(w))
	}
	if seen != nil {
		if err := policy.Appraise(seen, policies.Expect{}).Err(); err != nil {
			say("warning: as written, the policy does not accept this evidence: " + show.Line(err.Error()))
		}
	}
}
