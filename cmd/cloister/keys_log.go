package main

import (
	"bufio"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/keys"
)

func keysLogCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "log",
		Short:   "Show, export and verify the audit log",
		Example: "  cloister keys log\n  cloister keys log --json > log.jsonl",
		Args:    cobra.NoArgs,
	}
	asJSON := cmd.Flags().Bool("json", false, `export JSON Lines, ending in a signed checkpoint, for "cloister keys log verify"`)
	cmd.AddCommand(keysLogVerifyCommand(), withClient(&cobra.Command{
		Use:     "checkpoint",
		Short:   "Print the broker's signed word for what the log holds now",
		Example: "  cloister keys log checkpoint > march.checkpoint",
		Args:    cobra.NoArgs,
	}, func(cmd *cobra.Command, client *keys.Client, _ []string) error {
		text, err := client.Checkpoint(cmd.Context())
		if err == nil {
			_, err = io.WriteString(cmd.OutOrStdout(), printable.Lines(text))
		}
		return err
	}))
	return withClient(cmd, func(cmd *cobra.Command, client *keys.Client, _ []string) error {
		if *asJSON {
			return client.ExportLog(cmd.Context(), cmd.OutOrStdout())
		}
		return readLog(cmd.Context(), client, func(export io.Reader) error { return showLog(cmd.OutOrStdout(), export) })
	})
}

// readLog passes the export to read as it arrives.
func readLog(ctx context.Context, client *keys.Client, read func(io.Reader) error) error {
	r, w := io.Pipe()
	done := make(chan struct{})
	go func() {
		defer close(done)
		w.CloseWithError(client.ExportLog(ctx, w))
	}()
	err := errors.Join(read(r), r.Close())
	<-done
	return err
}

func showLog(w io.Writer, export io.Reader) error {
	out := bufio.NewWriter(w)
	for lines := json.NewDecoder(export); ; {
		var e keys.Entry
		if err := lines.Decode(&e); errors.Is(err, io.EOF) {
			return out.Flush()
		} else if err != nil {
			return errors.Join(err, out.Flush())
		}
		if e.Action == "" {
			continue // the checkpoint
		}
		cells := []string{fmt.Sprint(e.Index), showTime(e.Time), e.Actor, e.Action}
		if lost := (keys.Entry{}); json.Unmarshal(e.Lost, &lost) == nil {
			e, cells = lost, append(cells, showTime(lost.Time), lost.Actor, lost.Action)
		}
		cells = append(cells, e.Outcome, e.Subject)
		for _, s := range e.Secrets {
			if s.Version != 0 {
				s.Name += fmt.Sprint("@", s.Version)
			}
			cells = append(cells, s.Name)
		}
		if e.Token != nil {
			cells = append(cells, e.Token.ID, showScopes(*e.Token))
		}
		if e.Manifest != (manifest.Bytes32{}) {
			cells = append(cells, fmt.Sprintf("manifest %.12s", e.Manifest), string(e.Platform))
		}
		if err := writeRow(out, "  ", slices.DeleteFunc(append(cells, e.Reason), func(c string) bool { return c == "" })); err != nil {
			return err
		}
	}
}

type logVerifyFlags struct {
	adminFlags
	checkpoints []string
}

func keysLogVerifyCommand() *cobra.Command {
	var f logVerifyFlags
	cmd := &cobra.Command{
		Use:   "verify [FILE]",
		Short: "Check that no entry was edited, deleted or cut off",
		Long: `Check the broker's log or, with no network, an export of it in FILE.

Only a checkpoint that you saved earlier can show that the broker itself, or its whole disk,
went back in time. The exit status is 0 if the log verifies, 1 if not, and 2 if it could
not be read.`,
		Example: "  cloister keys log verify --checkpoint march.checkpoint\n  cloister keys log verify log.jsonl --broker-key KEY --checkpoint march.checkpoint",
		Args:    cobra.MaximumNArgs(1),
		RunE:    f.run,
	}
	f.add(cmd.Flags())
	cmd.Flags().StringArrayVar(&f.checkpoints, "checkpoint", nil, "require the log to extend the checkpoint in `FILE`")
	return cmd
}

func (f *logVerifyFlags) run(cmd *cobra.Command, args []string) error {
	var saved [][]byte
	for _, path := range f.checkpoints {
		text, err := readAtMost(cmd, path, 1<<20)
		if err != nil {
			return fmt.Errorf("--checkpoint: %w", err)
		}
		saved = append(saved, text)
	}
	_, named, _ := splitBrokerKey(f.server.key) // a malformed key is reported where it is used
	verify := func(export io.Reader, key manifest.Bytes32) error {
		tenant, entries, err := keys.VerifyLog(export, key, saved...)
		if want := cmp.Or(f.tenant, named); err == nil && want != "" && tenant != want {
			err = fmt.Errorf("%w: it is the log of %q, not of %q", keys.ErrBrokenLog, tenant, want)
		}
		if errors.Is(err, keys.ErrBrokenLog) {
			return &exitError{statusNo, err}
		} else if err != nil {
			return err
		}
		if len(saved) == 0 {
			say("no saved checkpoint was given, so an older state of this log would verify too")
		}
		_, err = fmt.Fprintln(cmd.OutOrStdout(), printable.Lines(fmt.Sprintf("verified: %d entries of the tenant %q, signed by the broker %s", entries, tenant, key)))
		return err
	}
	if len(args) == 0 {
		return f.use(cmd.Context(), func(client *keys.Client) error {
			if client.Held == keys.RolledBack {
				return &exitError{statusNo, fmt.Errorf("%w: its store went back in time", keys.ErrBrokenLog)}
			}
			return readLog(cmd.Context(), client, func(export io.Reader) error { return verify(export, client.Key()) })
		})
	}
	// A reviewer with no home folder gives the key.
	home, _ := f.local.home()
	key, err := f.server.identity(home)
	if err := cmp.Or(f.server.check(), err); err != nil {
		return err
	}
	export, err := openInput(cmd, args[0])
	if err != nil {
		return err
	}
	defer func() { _ = export.Close() }()
	return verify(export, key)
}
