package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/cmd/cloister/internal/show"
)

func inspectCommand() *cobra.Command {
	var f evidenceFlags
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "inspect FILE",
		Short: "Show what evidence claims, without verifying it",
		Long: `Show the fields of a report or a quote. Nothing is verified, so anyone could
have written them. FILE may be in any form that "cloister verify" reads.`,
		Example: `  cloister inspect report.bin
  cloister inspect --json quote.hex | jq -r .claims.measurement`,
		Annotations: reviewerAnnotations(),
		RunE: func(cmd *cobra.Command, args []string) error {
			path, err := evidencePath(cmd, args)
			if err != nil {
				return err
			}
			evidence, err := f.read(cmd, path)
			if err != nil {
				return err
			}
			out, platform, claims := cmd.OutOrStdout(), evidence.Platform(), evidence.Claims()
			if asJSON {
				return show.JSON(out, struct {
					Verified  bool            `json:"verified"`
					Simulated bool            `json:"simulated"`
					Platform  attest.Platform `json:"platform"`
					Form      string          `json:"form"`
					Claims    attest.Claims   `json:"claims"`
				}{false, platform.Simulated(), platform, evidence.Form(), claims})
			}
			if _, err := fmt.Fprintf(out, "%s\nsaved as: %s\nnot verified: \"cloister verify\" says whether to believe it\n\n",
				show.Title(platform, claims), show.Line(evidence.Form())); err != nil {
				return err
			}
			return show.Claims(out, claims)
		},
	}
	f.addCompanions(cmd.Flags())
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the claims as JSON")
	return cmd
}
