package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/keys"
)

// kindFlags have "keys put" make a key that never leaves the broker.
type kindFlags struct {
	sealing, identity bool
	terms             keys.IdentityTerms
	lifetime          time.Duration
}

func (f *kindFlags) add(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.BoolVar(&f.sealing, "sealing", false, "make a key for \"cloister seal\", or with --file keep that age identity, and print its public half")
	flags.BoolVar(&f.identity, "identity", false, "make a workload identity, which is released as a short-lived JWT")
	flags.StringVar(&f.terms.Audience, "audience", "", "an identity's tokens are for the service `NAME`")
	flags.StringVar(&f.terms.Issuer, "issuer", "", "an identity's tokens name the issuer `URI` (default: cloister:BROKER/TENANT/NAME)")
	flags.DurationVar(&f.lifetime, "lifetime", 10*time.Minute, "an identity's tokens last for `TIME`")
	cmd.MarkFlagsMutuallyExclusive("sealing", "identity", "random")
	cmd.MarkFlagsMutuallyExclusive("identity", "file")
}

func (f *kindFlags) check(cmd *cobra.Command) error {
	for _, name := range []string{"audience", "issuer", "lifetime"} {
		if cmd.Flags().Changed(name) && !f.identity {
			return fmt.Errorf("--%s needs --identity", name)
		}
	}
	if f.terms.Seconds = int64(f.lifetime / time.Second); f.terms.Seconds < 1 {
		return errors.New("--lifetime is from 1s to 12h")
	}
	return refuseEmptyFlags(cmd.Flags(), "policy", "audience", "issuer")
}

func (f *kindFlags) create(cmd *cobra.Command, c *keys.Client, name string, given, policy []byte) (err error) {
	var s keys.Secret
	if f.identity {
		s, err = c.CreateIdentity(cmd.Context(), name, f.terms, policy)
	} else {
		s, err = c.CreateSealingKey(cmd.Context(), name, given, policy)
	}
	if err := sayVersion(s, err); err != nil {
		return err
	}
	if policy == nil {
		say(fmt.Sprintf(`no guest may use it until "cloister keys policy %s --set FILE"`, name))
	}
	if f.identity {
		say("its tokens name the issuer " + s.Identity.Issuer)
		return nil
	}
	return printPublicKey(cmd, c, []string{name})
}

func printPublicKey(cmd *cobra.Command, c *keys.Client, args []string) error {
	key, err := c.PublicKey(cmd.Context(), args[0])
	if err == nil {
		_, err = fmt.Fprintln(cmd.OutOrStdout(), key)
	}
	return err
}

func keysPublicCommand() *cobra.Command {
	return withClient(&cobra.Command{
		Use:     "public NAME",
		Short:   "Print the public half of a sealing key",
		Example: "  cloister keys public patients > patients.pub",
		Args:    cobra.ExactArgs(1),
	}, printPublicKey)
}

func keysFilesCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "files NAME",
		Short:   "List the sealed files that were released under a key, and how often",
		Example: "  cloister keys files patients",
		Args:    cobra.ExactArgs(1),
	}
	fetch := func(c *keys.Client, ctx context.Context) ([]keys.SealedFile, error) { //nolint:revive // as a method has them
		return c.SealedFiles(ctx, cmd.Flags().Arg(0))
	}
	return listCommand(cmd, fetch, "ID\tVERSION\tRELEASES\tHEADER", func(f keys.SealedFile) []string {
		header := f.Header.String()
		if f.Header == (manifest.Bytes32{}) {
			header = "(a checkpoint)"
		}
		return []string{fmt.Sprintf("%.12s", f.ID), fmt.Sprint(f.Version), fmt.Sprint(f.Releases), header}
	})
}

func keysJWKSCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "jwks NAME",
		Short:   "Print the keys that verify an identity's tokens",
		Example: "  cloister keys jwks storage > jwks.json",
		Args:    cobra.ExactArgs(1),
	}
	simulated := cmd.Flags().Bool("simulated", false, "print those for guests that are not on SEV-SNP or TDX, and so hide no token from their host")
	return withClient(cmd, func(cmd *cobra.Command, c *keys.Client, args []string) error {
		set, err := c.JWKS(cmd.Context(), args[0], *simulated)
		if err != nil {
			return err
		}
		return printable.JSON(cmd.OutOrStdout(), set)
	})
}
