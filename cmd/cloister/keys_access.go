package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/keys"
)

func keysTokenCommand() *cobra.Command {
	list := listCommand(&cobra.Command{Use: "ls", Short: "List a tenant's tokens", Example: "  cloister keys token ls"},
		(*keys.Client).Tokens, "ID\tNAME\tSCOPES\tSECRETS\tEXPIRES\tMADE BY", func(t keys.Token) []string {
			maker := "-"
			if len(t.MadeBy) > 0 {
				maker = t.MadeBy[0]
			}
			return []string{t.ID, cmp.Or(t.Name, "-"), showScopes(t), cmp.Or(strings.Join(t.Secrets, ","), "*"), showTime(t.Expires), maker}
		})
	remove := withClient(&cobra.Command{
		Use: "rm ID", Short: "Revoke a token, and those that it made", Example: "  cloister keys token rm 5f1c0a9be2d47386", Args: cobra.ExactArgs(1),
	}, func(cmd *cobra.Command, client *keys.Client, args []string) error {
		ended, err := client.RevokeTokens(cmd.Context(), args[0])
		if len(ended) > 0 {
			say("these descend from it, and are revoked too: " + strings.Join(ended, " "))
		}
		return err
	})
	return reviewerGroup("token", "Create, list and revoke tokens", keysTokenCreateCommand(), list, remove)
}

func showScopes(t keys.Token) string {
	var scopes []string
	for _, s := range t.Scopes {
		scopes = append(scopes, string(s))
	}
	return strings.Join(scopes, ",")
}

func keysTokenCreateCommand() *cobra.Command {
	var token keys.Token
	cmd := &cobra.Command{
		Use:   "create --scope SCOPES",
		Short: "Print a new token",
		Long: `Print a new token, which cannot be shown again. It names the broker's key, so its holder
needs only the broker's URL besides.

  release  ask for secrets on behalf of a guest
  read     list secrets, read policies, and be told a refusal in full
  write    add, rotate and remove secrets
  log      read the log
  admin    all of those, and change policies and tokens
  backup   take backups (only with --tenant operator)`,
		Example: "  cloister keys token create --scope release --secret salt --expires 720h --name analyst > analyst.token",
		Args:    cobra.NoArgs,
	}
	flags := cmd.Flags()
	scopes := flags.StringSlice("scope", nil, "allow `SCOPES`, with commas between them")
	life := flags.Duration("expires", 0, "end it after `DURATION`, such as 720h (default: never)")
	flags.StringSliceVar(&token.Secrets, "secret", nil, "limit it to the secrets `NAMES`, which may hold * (default: all of the tenant's)")
	flags.StringVar(&token.Name, "name", "", "note `TEXT` beside it")
	return withClient(cmd, func(cmd *cobra.Command, client *keys.Client, _ []string) error {
		if flags.Changed("secret") && len(token.Secrets) == 0 {
			return errors.New("--secret is empty")
		}
		for _, s := range *scopes {
			token.Scopes = append(token.Scopes, keys.Scope(strings.TrimSpace(s)))
		}
		if flags.Changed("expires") {
			token.Expires = time.Now().Add(*life)
		}
		makePrivate(cmd.OutOrStdout())
		text, made, err := client.CreateToken(cmd.Context(), token)
		if err != nil {
			return err
		}
		say("made the token " + made.ID)
		// The other scopes cannot be limited to some secrets.
		if len(made.Secrets) == 0 && !slices.ContainsFunc(made.Scopes, func(s keys.Scope) bool {
			return s != keys.ScopeRelease && s != keys.ScopeRead && s != keys.ScopeWrite
		}) {
			say("warning: it covers every secret of its tenant, also those added later; --secret NAMES limits a token")
		}
		_, err = fmt.Fprintln(cmd.OutOrStdout(), text)
		return err
	})
}

func keysTenantCommand() *cobra.Command {
	create := withClient(&cobra.Command{
		Use: "create NAME", Short: "Add a tenant", Args: cobra.ExactArgs(1),
		Example: "  cloister keys tenant create cardiology\n  cloister keys token create --tenant cardiology --scope admin > cardiology.token",
	}, func(cmd *cobra.Command, client *keys.Client, args []string) error {
		return client.CreateTenant(cmd.Context(), args[0])
	})
	list := listCommand(&cobra.Command{Use: "ls", Short: "List the tenants", Example: "  cloister keys tenant ls"},
		(*keys.Client).Tenants, "NAME\tCREATED\tREMOVED", func(t keys.Tenant) []string {
			return []string{t.Name, showTime(t.Created), showTime(t.Removed)}
		})
	remove := withClient(&cobra.Command{
		Use: "rm NAME", Short: "Remove a tenant's secrets and tokens, and keep its log", Example: "  cloister keys tenant rm cardiology", Args: cobra.ExactArgs(1),
	}, func(cmd *cobra.Command, client *keys.Client, args []string) error {
		return client.RemoveTenant(cmd.Context(), args[0])
	})
	return reviewerGroup("tenant", "Create, list and remove tenants", create, list, remove)
}
