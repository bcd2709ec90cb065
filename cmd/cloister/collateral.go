package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/collateral"
	"github.com/cloister/cloister/attest/shared/printable"
)

func collateralCommand() *cobra.Command {
	group := reviewerGroup("collateral", "Gather what is needed to verify evidence offline", collateralFetchCommand())
	group.AddCommand(collateralRefreshCommand())
	return group
}

func collateralFetchCommand() *cobra.Command {
	f := evidenceFlags{patient: true}
	var dir, policyPath string
	cmd := &cobra.Command{
		Use:   "fetch FILE... --out DIR",
		Short: "Save the certificates and vendor documents that evidence needs",
		Long: `Save into a folder every certificate, revocation list and vendor document that
verifying the evidence needs, for a review on a machine with no network.
This passes no verdict on the evidence. Intel's TCB documents are the early ones, which
a policy asks for unless it says "tcb_update: standard".

The exit status is 0 if the folder is complete and in date, and 2 if not.`,
		Example: `  cloister collateral fetch quote.bin --out collateral/
  cloister verify quote.bin --offline --collateral collateral/`,
		Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if dir == "" {
				return errors.New("name the folder to fill with --out DIR")
			}
			update := attest.EarlyUpdate
			if cmd.Flags().Changed("policy") {
				policy, err := loadPolicy(policyPath)
				if err != nil {
					return err
				}
				update = policy.Verifier(nil).TCBUpdate
			}
			var failures []error
			for _, path := range args {
				failures = append(failures, fetchCollateral(cmd, &f, update, path, dir))
			}
			return errors.Join(failures...)
		},
	}
	f.add(cmd.Flags())
	cmd.Flags().StringVar(&dir, "out", "", "fill `DIR`, which is made if need be")
	cmd.Flags().StringVar(&policyPath, "policy", "", "fetch the edition of Intel's documents that the policy in `FILE` asks for")
	return cmd
}

// collateralChecks fail for a fault of the collateral, not of the machine.
var collateralChecks = []string{
	attest.CheckChain, attest.CheckCertValidity, attest.CheckCertProduct, attest.CheckCertTCB, attest.CheckCertChip,
	attest.CheckCRLValid, attest.CheckTCBInfo, attest.CheckQEIdentity,
}

func fetchCollateral(cmd *cobra.Command, f *evidenceFlags, update attest.TCBUpdate, path, dir string) error {
	evidence, err := f.read(cmd, path)
	if err != nil {
		return err
	}
	if evidence.Platform().PolicyNamesRoot() {
		return fmt.Errorf("%s: no service has a TPM quote's files; ask its machine for the signature, key certificate and event log", inputName(path))
	}
	result, err := f.verifyWith(cmd.Context(), evidence, &attest.Verifier{TCBUpdate: update})
	if err != nil {
		return fmt.Errorf("%s: %w", inputName(path), err)
	}
	if err := collateral.Save(dir, result.Collateral); err != nil {
		return err
	}
	for _, file := range result.Collateral {
		if _, err := fmt.Fprintln(cmd.OutOrStdout(), printable.Line(file.Name)); err != nil {
			return err
		}
	}
	var gaps []string
	for _, c := range result.Checks {
		if c.Undecided || !c.OK && slices.Contains(collateralChecks, c.Name) {
			gaps = append(gaps, printable.Line(c.Name+": "+c.Actual))
		}
	}
	if len(gaps) > 0 {
		return fmt.Errorf("%s: the collateral is incomplete or unsound\n%s", inputName(path), strings.Join(gaps, "\n"))
	}
	return nil
}
