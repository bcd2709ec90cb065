package main

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/keys"
)

func keysConfirmCommand() *cobra.Command {
	var c keys.Confirmation
	cmd := &cobra.Command{
		Use:   "confirm",
		Short: "Let a restored or older store release again",
		Long: `A store that was restored, that is older than its mark, or whose mark is missing is held:
it releases nothing and accepts no token. This shows what it is known to have lost, repeats the
removals, revocations and counts among that, and ends the hold.

It needs a master key, since an old store may accept a token that was revoked. Stop a server
of a bbolt store first. To repeat what no mark knows of, use "keys rm" and "keys token rm" before.`,
		Example: "  cloister keys confirm --dry-run\n  cloister keys confirm\n  cloister keys confirm --keep default/patients",
		Args:    cobra.NoArgs,
	}
	cmd.Flags().BoolVar(&c.DryRun, "dry-run", false, "only show what was lost, and what would be done")
	cmd.Flags().StringArrayVar(&c.Keep, "keep", nil, "undo the removal of `SUBJECT`: TENANT/NAME for a secret, TENANT/* for a tenant")
	return withHome(cmd, func(cmd *cobra.Command, home keys.Home, _ []string) error {
		losses, err := home.Confirm(cmd.Context(), c)
		if errors.Is(err, keys.ErrNotHeld) {
			say(err.Error())
			return nil
		} else if err != nil {
			return err
		}
		err = showLosses(cmd.OutOrStdout(), losses)
		if c.DryRun {
			say("nothing was done: the broker is still held")
		} else {
			say("confirmed: the broker releases again")
		}
		return err
	})
}

var holdCauses = map[keys.Cause]string{
	keys.Restored:    "was restored from a backup",
	keys.RolledBack:  "is older than its mark",
	keys.MarkMissing: "has lost its mark",
}

func showLosses(w io.Writer, l keys.Losses) error {
	out := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	line := func(cells ...string) { _ = writeRow(out, "\t", cells) } // Flush reports any failure
	line(fmt.Sprintf("The store %s. Its last entry before that is of %s.", holdCauses[l.Cause], showTime(l.Since)))
	line(fmt.Sprintf("Known to be lost: %d changes, and %d releases, which count again.", len(l.Changes), l.Releases))
	if len(l.Changes) > 0 {
		line("TIME", "ACTION", "SUBJECT", "REMEDY")
	}
	for _, c := range l.Changes {
		line(showTime(c.Entry.Time), c.Entry.Action, c.Subject, c.Remedy)
	}
	line("Anything else since then is not known here. Check that none of these was removed, revoked or used up:")
	line("secrets", strings.Join(l.Secrets, " "))
	line("tokens", strings.Join(l.Tokens, " "))
	return out.Flush()
}
