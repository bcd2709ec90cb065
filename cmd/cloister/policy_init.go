package main

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/cmd/cloister/internal/show"
	"github.com/cloister/cloister/launcher/audit"
	"github.com/cloister/cloister/launcher/bundle"
	"github.com/cloister/cloister/policies"
)

// draftLifetime is about the interval between the vendors' firmware updates.
const draftLifetime = 180 * 24 * time.Hour

type policyInitFlags struct {
	evidenceFlags
	jobFlags
	release            releaseFlags
	template, evidence string
	roots              string
	data, waivers      []string
	restore            bool
	// hasJob reports whether a flag describes a job.
	hasJob func() bool
}

func policyInitCommand() *cobra.Command {
	var f policyInitFlags
	cmd := &cobra.Command{
		Use:   "init [flags] [-- COMMAND...]",
		Short: "Write a commented policy for a guest and a job",
		Long: `Write a commented policy to standard output.

The measurement is the local guest bundle's, or with --release the one that its publisher
signed, or with --evidence the one seen there. With both, the evidence must be from that release.
Given the flags and command of "cloister run", the policy allows that job alone: every
input is pinned by its digest, except those that --data names. A value from the environment
or from --env-file is never written. What cannot be known here is marked FILL-IN,
and the policy accepts nothing until you replace it.`,
		Example: `  cloister policy init --simulate --in redact.py --in patients.csv --data patients.csv -- python3 redact.py > ci.yaml
  cloister policy init --evidence report.bin > policy.yaml
  cloister policy init --platform snp --release downloads --release-key publisher.pub > policy.yaml
  cloister policy init --template regulated --platform snp > policy.yaml`,
		RunE: f.run,
	}
	f.drafting = true
	f.register(cmd)
	flags := cmd.Flags()
	flags.Lookup("simulate").Usage = "write a policy for sim-snp, which hides nothing from the host"
	flags.Lookup("platform").Usage = "`PLATFORM` to allow: " + attest.Platforms().String()
	var jobFlagNames []string
	flags.VisitAll(func(flag *pflag.Flag) {
		// These choose the measurement.
		if !slices.Contains([]string{"simulate", "platform", "kernel", "cpus"}, flag.Name) {
			jobFlagNames = append(jobFlagNames, flag.Name)
		}
	})
	f.hasJob = func() bool { return slices.ContainsFunc(jobFlagNames, flags.Changed) }
	f.add(flags)
	f.release.add(flags, "pin the guest of")
	flags.StringVar(&f.template, "template", "", "start from `NAME`: production, regulated or ci (default: ci if simulated, else production)")
	flags.StringVar(&f.evidence, "evidence", "", "trust the measurement and firmware of the report or quote in `FILE`")
	flags.StringVar(&f.roots, "simulator-roots", "", "trust another installation's simulator, or on tpm its TPMs, by the `FILE` that \"cloister serve roots\" printed")
	flags.BoolVar(&f.restore, "restore", false, "let the job be a sandbox, which may be forked or start from a checkpoint")
	flags.StringArrayVar(&f.data, "data", nil, "let the content of the input `NAME` vary; for a sealed one, among the files under its key")
	flags.StringSliceVar(&f.waivers, "waive", nil, "have a broker take the policy in spite of `RISK`: any_code may read and show a secret, or local_secrets may be supplied")
	return cmd
}

func (f *policyInitFlags) run(cmd *cobra.Command, command []string) error {
	job, err := f.job(command)
	if err != nil {
		return err
	}
	draft := policies.Draft{Template: f.template, Restore: f.restore, Waivers: f.waivers, Platform: job.Platform, Expires: time.Now().Add(draftLifetime)}
	var evidence *attest.Evidence
	if cmd.Flags().Changed("evidence") {
		if evidence, err = f.readEvidence(cmd, job.Platform); err != nil {
			return err
		}
		draft.Platform = evidence.Platform()
	} else if job.Platform == "" {
		return withHint(errors.New("no platform was named"), "give --simulate, --platform or --evidence")
	}
	// A wrong template or platform is reported before a bundle is built.
	if _, err := draft.Render(); err != nil {
		return err
	}
	release, err := f.release.open(f.client().KernelFor(draft.Platform))
	if err != nil {
		return asRefusedRelease(err, statusNo)
	}
	var roots []*x509.Certificate
	if cmd.Flags().Changed("simulator-roots") {
		if roots, err = readSimulatorRoots(cmd, f.roots, draft.Platform); err != nil {
			return fmt.Errorf("--simulator-roots: %w", err)
		}
	}
	var seen *attest.Result
	if evidence != nil {
		if seen, err = f.trust(cmd.Context(), evidence, roots); err != nil {
			return err
		}
		draft.Seen = &seen.Claims
	}
	if len(command) > 0 || f.hasJob() {
		job.Platform = draft.Platform // its bundle has the default image
		if draft.Job, err = f.client().DescribeFor(cmd.Context(), release, job); err != nil {
			return err
		}
	}
	switch {
	case release != nil:
		err = f.pin(release, &draft, job.Limits.CPUs)
	case seen == nil:
		err = f.predict(cmd.Context(), &draft, job.Limits.CPUs)
	default:
		draft.StockKernel = f.client().KernelFor(draft.Platform) == bundle.Stock
	}
	if err != nil {
		return err
	}
	progress.Clear()
	draft.Data, draft.Tenants = f.data, f.broker.tenants()
	draft.Private = f.privateVariables(job.Env)
	if roots != nil && draft.Platform.PolicyNamesRoot() {
		draft.Root, roots = roots[0], nil
	}
	text, err := draft.Render()
	if err != nil {
		return err
	} else if roots != nil {
		text = appendSimulatorRoots(text, roots)
	}
	if release != nil {
		text = append([]byte("# The guest is "+describeRelease(release)+".\n"), text...)
	}
	if _, err := cmd.OutOrStdout().Write(text); err != nil {
		return err
	}
	if len(job.Inputs) > 0 && len(f.data) == 0 {
		say("every input is pinned by its digest; name those that may vary with --data. A digest confirms a guess at a small file, so seal one that is private")
	}
	if len(draft.Private) > 0 {
		say("warning: values from the environment are not written, so the policy does not pin " + printable.Line(strings.Join(draft.Private, ", ")) + "; -e NAME=VALUE pins one")
	}
	if seen != nil && release == nil {
		say("warning: this policy trusts what it saw; check the measurement against one that you built or were given by its publisher")
	}
	reviewDraft(text, seen)
	return nil
}

// privateVariables lists those of env whose values were not typed as NAME=VALUE.
func (f *policyInitFlags) privateVariables(env map[string]string) []string {
	typed := map[string]bool{}
	for _, text := range f.env {
		name, _, hasValue := strings.Cut(text, "=")
		typed[name] = hasValue
	}
	return slices.DeleteFunc(slices.Sorted(maps.Keys(env)), func(name string) bool { return typed[name] })
}

// predict puts the local bundle into draft. A policy for hardware is often
// written on another machine than the one that has its bundle.
func (f *policyInitFlags) predict(ctx context.Context, draft *policies.Draft, cpus int) error {
	client := f.client()
	client.Kernel = client.KernelFor(draft.Platform)
	draft.SlimKernel, draft.StockKernel = client.Kernel == bundle.Slim, client.Kernel == bundle.Stock
	// Asking for no platform first spares a download of firmware that would go unused.
	if _, err := client.Bundle(ctx, ""); errors.Is(err, bundle.ErrSlimNotBuilt) && draft.Platform.Confidential() {
		say("warning: the measurement is left for you to fill in: " + err.Error())
		return nil
	} else if err != nil {
		return err
	}
	b, err := client.Bundle(ctx, draft.Platform)
	if err != nil {
		return err
	}
	if draft.Platform.PolicyNamesRoot() {
		if draft.Root, err = client.TPMRoot(); err != nil {
			return err
		}
	}
	draft.Measurement, err = b.Measurement(string(draft.Platform), cpus)
	return err
}

// pin puts a release's guest into draft.
func (f *policyInitFlags) pin(r *bundle.Release, draft *policies.Draft, cpus int) (err error) {
	draft.SlimKernel, draft.StockKernel = r.Kernel == bundle.Slim, r.Kernel == bundle.Stock
	if draft.Measurement, err = r.Measurement(string(draft.Platform), cpus); err != nil {
		return err
	}
	if draft.Seen != nil && !audit.Reports(*draft.Seen, draft.Measurement) {
		return &exitError{statusNo, withHint(fmt.Errorf("the evidence is not from the guest of release %s", r.Version), "give the --cpus and --kernel that it ran with")}
	}
	if draft.Seen == nil && draft.Platform.PolicyNamesRoot() {
		draft.Root, err = f.client().TPMRoot()
	}
	return err
}

func (f *policyInitFlags) readEvidence(cmd *cobra.Command, platform attest.Platform) (*attest.Evidence, error) {
	evidence, err := f.read(cmd, f.evidence)
	if err != nil {
		return nil, err
	}
	// Simulated evidence must not slip into a policy unasked.
	if actual := evidence.Platform(); actual != platform && (platform != "" || actual.Simulated()) {
		return nil, withHint(fmt.Errorf("%s is evidence from %s", inputName(f.evidence), actual), "to write a policy for it, give --platform "+string(actual))
	}
	return evidence, nil
}

// trust authenticates the evidence. roots are those that the policy will name.
func (f *policyInitFlags) trust(ctx context.Context, evidence *attest.Evidence, roots []*x509.Certificate) (*attest.Result, error) {
	f.patient = true
	result, err := f.verifyWith(ctx, evidence, &attest.Verifier{SimRoots: roots, TPMRoots: roots, TCBUpdate: attest.EarlyUpdate})
	if err != nil {
		return nil, err
	}
	failed := slices.DeleteFunc(slices.Clone(result.Checks), func(c attest.Check) bool { return c.OK || c.Undecided })
	if len(failed) > 0 {
		refusal := &policies.Refusal{Simulated: result.Simulated, Checks: failed}
		return nil, &exitError{statusNo, withHint(errors.New(printable.Line(refusal.Error())),
			`no policy is written from evidence that fails verification; "cloister verify" shows the details`)}
	}
	for _, c := range result.Checks {
		// The policy itself refuses without a revocation list, and does not load without a TPM's root.
		deferred := c.Name == attest.CheckCRLPresent || c.Name == attest.CheckChain && result.Platform.PolicyNamesRoot() && roots == nil
		if c.Undecided && !deferred {
			return nil, withHint(fmt.Errorf("the evidence could not be authenticated, so no policy is written from it (%s)", printable.Line(c.Name+": "+c.Actual)),
				`give --collateral a folder from "cloister collateral fetch", or let it be fetched`)
		}
	}
	return result, nil
}

// reviewDraft tells the author what is left to do.
func reviewDraft(text []byte, seen *attest.Result) {
	if seen != nil && slices.ContainsFunc(seen.Checks, show.LeavesOriginOpen) {
		say("warning: the evidence was not shown to be authentic, so anyone could have written it; --simulator-roots takes the TPM's root")
	}
	policy, err := policies.Parse("the policy", text)
	if err != nil {
		say("warning: " + err.Error())
		return
	}
	for _, w := range policy.Warnings(time.Now()) {
		say("warning: " + printable.Line(w))
	}
	if e := policy.Exposure(false); e != nil {
		say(brokerRefusal(e) + ", as --waive " + strings.Join(e.Waivers, ",") + " does")
	}
	if seen != nil {
		// Evidence alone never meets conditions on the manifest.
		failed := slices.DeleteFunc(policy.Appraise(seen, policies.Expect{}).Checks, func(c attest.Check) bool { return c.OK || c.Name == "manifest" })
		for _, c := range failed {
			say(printable.Line(fmt.Sprintf("warning: as written, the policy does not accept this evidence (%s: %s)", c.Name, c.Actual)))
		}
	}
}
