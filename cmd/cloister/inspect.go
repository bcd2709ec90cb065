package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/cmd/cloister/internal/show"
	"github.com/cloister/cloister/launcher/audit"
)

func inspectCommand() *cobra.Command {
	var f evidenceFlags
	var asJSON bool
	var disclosure string
	cmd := &cobra.Command{
		Use:   "inspect FILE",
		Short: "Show what evidence or a receipt claims, without verifying it",
		Long: `Show the fields of a report, a quote or a receipt. Nothing is verified, so anyone
could have written them. FILE may be in any form that "cloister verify" reads.`,
		Example: `  cloister inspect report.bin
  cloister inspect receipt.json
  cloister inspect --json quote.hex | jq -r .claims.measurement`,
		Annotations: reviewerAnnotations(),
		RunE: func(cmd *cobra.Command, args []string) error {
			path, err := evidencePath(cmd, args)
			if err != nil {
				return err
			}
			data, isReceipt, err := readEither(cmd, path)
			if err != nil {
				return err
			} else if isReceipt {
				return inspectReceipt(cmd, path, data, disclosure, asJSON)
			}
			evidence, err := f.parse(cmd, path, data)
			if err != nil {
				return err
			}
			out, platform, claims := cmd.OutOrStdout(), evidence.Platform(), evidence.Claims()
			if asJSON {
				return printable.JSON(out, inspected(evidence, evidence.Form(), nil))
			}
			if _, err := fmt.Fprintf(out, "%s\nsaved as: %s\nnot verified: \"cloister verify\" says whether to believe it\n\n",
				show.Title(platform, claims), printable.Line(evidence.Form())); err != nil {
				return err
			}
			return show.Claims(out, claims)
		},
	}
	f.addCompanions(cmd.Flags())
	addDisclosureFlag(cmd.Flags(), &disclosure)
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the claims as JSON")
	return cmd
}

type inspection struct {
	Verified  bool            `json:"verified"`
	Simulated bool            `json:"simulated"`
	Platform  attest.Platform `json:"platform"`
	Form      string          `json:"form"`
	Claims    attest.Claims   `json:"claims"`
	Receipt   *audit.Summary  `json:"receipt,omitempty"`
}

func inspected(e *attest.Evidence, form string, receipt *audit.Summary) inspection {
	return inspection{false, e.Platform().Simulated(), e.Platform(), form, e.Claims(), receipt}
}
