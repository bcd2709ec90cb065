package main

import (
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/cmd/cloister/internal/ear"
	"github.com/cloister/cloister/cmd/cloister/internal/show"
	"github.com/cloister/cloister/policies"
)

type verifyFlags struct {
	evidenceFlags
	audit                auditFlags
	policy, earKey       string
	simulate, json       bool
	reportData, hostData hexFlag
}

func verifyCommand() *cobra.Command {
	var f verifyFlags
	cmd := &cobra.Command{
		Use:   "verify FILE",
		Short: "Judge a run's receipt, an SEV-SNP report, a TDX quote or a TPM quote",
		Long: `Check that evidence is genuine, then whether it is acceptable.

FILE may be binary, hex, base64, PEM or JSON; "-" reads standard input. Without
--policy only the baseline applies to evidence, and no measurement is checked.

A receipt from "cloister run --receipt" is judged offline, as of its run. That time
is unvouched unless --broker-key pins a broker that released a secret to it. It is
accepted only if the job succeeded and the guest is a known one: by --policy, by
--release, or with --simulate by the local bundle.

The exit status is 0 if accepted, 1 if refused, and 2 if it could not be judged.`,
		Example: `  cloister verify report.bin
  cloister verify receipt.json --policy policy.yaml --broker-key "$KEY" --label case=17 --in data.csv --out result
  cloister verify quote.hex --policy production.yaml --report-data "$NONCE"
  cloister verify quote.bin --offline --collateral collateral/ --at 2026-03-18 --json`,
		Annotations: reviewerAnnotations(),
		RunE: func(cmd *cobra.Command, args []string) error {
			err := f.run(cmd, args)
			if _, judged := errors.AsType[*exitError](err); err != nil && !judged && f.json {
				return errors.Join(err, writeUnjudged(cmd.OutOrStdout(), err))
			}
			return err
		},
	}
	flags := cmd.Flags()
	f.add(flags)
	f.audit.add(flags)
	flags.StringVar(&f.policy, "policy", "", "judge by the policy in `FILE` in place of the baseline")
	flags.BoolVar(&f.simulate, "simulate", false, "let the baseline accept this installation's simulated evidence, and hold such a receipt to the local bundle; a policy decides for itself")
	flags.Var(&f.reportData, "report-data", "require the nonce `HEX`, which shows that the evidence is fresh")
	flags.Var(&f.hostData, "host-data", "require `HEX` in HOST_DATA or MRCONFIGID, such as a manifest's digest")
	flags.BoolVar(&f.json, "json", false, "print the verdict as JSON")
	flags.StringVar(&f.earKey, "ear", "", "print an EAT Attestation Result, signed with the private key in `FILE`")
	cmd.MarkFlagsMutuallyExclusive("json", "ear")
	return cmd
}

func (f *verifyFlags) run(cmd *cobra.Command, args []string) error {
	path, err := evidencePath(cmd, args)
	if err != nil {
		return err
	}
	policy := policies.Baseline(f.simulate)
	// An empty name, from an unset shell variable, must not mean "no policy".
	if cmd.Flags().Changed("policy") {
		if policy, err = loadPolicy(f.policy); err != nil {
			return err
		}
	}
	data, isReceipt, err := readEither(cmd, path)
	if err != nil {
		return err
	} else if isReceipt {
		return f.verifyReceipt(cmd, path, data, policy)
	}
	if f.audit.required || slices.ContainsFunc(auditFlagNames, cmd.Flags().Changed) {
		return fmt.Errorf("%s is not a receipt, and the flags ask for one", inputName(path))
	}
	var signer *ear.Signer
	if cmd.Flags().Changed("ear") {
		if signer, err = loadSigner(cmd, f.earKey); err != nil {
			return err
		}
	}
	evidence, err := f.parse(cmd, path, data)
	if err != nil {
		return err
	}
	result, err := f.verify(cmd.Context(), evidence, policy)
	if err != nil {
		return err
	}
	verdict := policy.Appraise(result, policies.Expect{ReportData: f.reportData, HostData: f.hostData, Time: f.now()})
	if n := evidence.Ignored(); n > 0 {
		verdict.Notes = append(verdict.Notes, fmt.Sprintf("%d bytes after the evidence were ignored: they are not signed, and the verdict does not cover them", n))
	}
	if cmd.Flags().Changed("at") {
		verdict.Notes = append(verdict.Notes, "judged as of "+f.at.String()+": what expired since then is not counted")
	}

	switch out := cmd.OutOrStdout(); {
	case f.json:
		err = printable.JSON(out, verdict)
	case signer != nil:
		err = writeEAR(out, signer, ear.Statement{Verdict: verdict, Evidence: evidence.Bytes(), Nonce: f.reportData, At: f.now(), Build: version()})
	default:
		err = show.Verdict(out, verdict)
	}
	if err != nil {
		return &exitError{statusUndecided, err}
	}
	exit := verdictStatus(verdict)
	if exit == nil {
		return nil
	}
	if signer != nil {
		exit.err = errors.New(printable.Line(verdict.Err().Error()))
	}
	return exit
}

// verdictStatus is nil for a verdict that accepts.
func verdictStatus(v policies.Verdict) *exitError {
	refusal, refused := errors.AsType[*policies.Refusal](v.Err())
	if !refused {
		return nil
	} else if refusal.Undecided() {
		return &exitError{status: statusUndecided}
	}
	return &exitError{status: statusNo}
}

func loadSigner(cmd *cobra.Command, path string) (*ear.Signer, error) {
	data, err := readInput(cmd, path)
	if err != nil {
		return nil, fmt.Errorf("--ear: %w", err)
	}
	signer, err := ear.NewSigner(data)
	if err != nil {
		return nil, withHint(fmt.Errorf("--ear %s: %w", path, err),
			`"openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out key.pem" makes one`)
	}
	return signer, nil
}

func writeEAR(w io.Writer, signer *ear.Signer, s ear.Statement) error {
	token, err := signer.Sign(s)
	if err != nil {
		return fmt.Errorf("sign the result: %w", err)
	}
	_, err = fmt.Fprintln(w, token)
	return err
}

// writeUnjudged gives a script the usual fields even when there is no verdict.
func writeUnjudged(w io.Writer, cause error) error {
	return printable.JSON(w, struct {
		Accepted  bool           `json:"accepted"`
		Genuine   bool           `json:"genuine"`
		Simulated bool           `json:"simulated"`
		Platform  string         `json:"platform"`
		Claims    struct{}       `json:"claims"`
		Checks    []attest.Check `json:"checks"`
		Error     string         `json:"error"`
	}{Checks: []attest.Check{}, Error: cause.Error()})
}
