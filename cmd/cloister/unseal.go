package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"filippo.io/age"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/cloister/cloister/attest/receipt"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/keys/seal"
)

type unsealFlags struct {
	admin      adminFlags
	output     outputFlags
	out        string
	identities []string
}

func unsealCommand() *cobra.Command {
	var f unsealFlags
	cmd := &cobra.Command{
		Use:   "unseal [FILE]",
		Short: "Open a sealed file, a sealed folder or a run's sealed output",
		Long: `Open what "cloister seal" or "cloister run --recipient" wrote, into a new file or folder that only
you may read. Nothing is left behind unless all of it is authentic.

Without --identity the broker is asked for the one file's key, which needs the scope "admin" and
is logged.

A run's output is checked against the receipt inside it. By default that must show a release by
this installation's broker, or this installation's guest. --broker-key, --policy and --release
name others.

The exit status is 0 if done, 1 if the files are there but their job did not succeed or something
was left out, and 2 on any other failure.`,
		Example: `  cloister unseal patients.csv.age
  cloister unseal -i key.txt result/output.tar.age -o opened
  cloister unseal -i key.txt result/output.tar.age -o opened --broker-key "$KEY"
  cloister unseal -i key.txt scans.age -o - | tar t`,
		Args: cobra.MaximumNArgs(1), Annotations: reviewerAnnotations(), RunE: f.run,
	}
	flags := cmd.Flags()
	flags.StringArrayVarP(&f.identities, "identity", "i", nil, "open it with an age identity in `FILE`")
	flags.StringVarP(&f.out, "out", "o", "", "write the new file or folder `PATH`, or - for standard output, where a folder is a tar (default: FILE less .age, or - with no FILE)")
	f.admin.add(flags)
	f.output.add(cmd, flags)
	return cmd
}

func (f *unsealFlags) run(cmd *cobra.Command, args []string) error {
	source := sourceOf(args)
	if err := refuseEmptyFlags(cmd.Flags(), "out", "policy", "receipt", "disclosure", "broker-key", "tenant", "dir"); err != nil {
		return err
	}
	out, named := f.out, true
	if out == "" && source == "-" {
		out = "-"
	} else if out == "" {
		out, named = strings.CutSuffix(source, ".age")
	}
	if !named || f.out == "" && filepath.Base(source) == ".age" {
		return fmt.Errorf("%s is not NAME.age: name the result with -o", source)
	}
	identities, err := f.readIdentities()
	if err != nil {
		return err
	}
	in, err := openInput(cmd, source)
	if err != nil {
		return err
	}
	defer func() { _ = in.Close() }()
	if out == "-" && term.IsTerminal(int(os.Stdout.Fd())) {
		return errors.New("what it holds could steer a terminal: give -o PATH, or a pipe")
	}
	if err := f.open(cmd, source, in, identities, out); err != nil {
		return fmt.Errorf("%s: %w", inputName(source), err)
	}
	return nil
}

func (f *unsealFlags) readIdentities() (identities []age.Identity, err error) {
	for _, path := range f.identities {
		if strings.HasPrefix(path, "AGE-SECRET-KEY-") {
			return nil, errors.New("others can read a key on a command line: give --identity a file")
		}
		more, err := seal.ReadIdentities(path)
		if err != nil {
			return nil, err
		}
		identities = append(identities, more...)
	}
	return identities, nil
}

// open tells a sealed file, which has a label, from a run's output, which has none.
func (f *unsealFlags) open(cmd *cobra.Command, source string, in io.Reader, identities []age.Identity, out string) error {
	var start bytes.Buffer
	kept := &struct{ io.Writer }{&start}
	file, err := seal.Read(io.TeeReader(in, kept))
	kept.Writer = io.Discard
	switch {
	case err != nil:
		return err
	case file.Header == nil && identities == nil:
		return withHint(errors.New("it names no broker's key"), "give a recipient's identity with -i FILE")
	// Whoever makes up an output could give it a label, too.
	case file.Header != nil && !f.output.unchecked && f.expectsOutput(cmd, source):
		return withHint(errors.New(`it is not the output of a run, but what "cloister seal" wrote`), uncheckedHint)
	case identities == nil:
		if identities, err = f.askBroker(cmd.Context(), file.Header); err != nil {
			return err
		}
	}
	ctx, stop := untilSignal(cmd.Context())
	defer stop()
	if file.Header == nil {
		whole, remove, err := rereadable(ctx, source, io.MultiReader(&start, in))
		if err != nil {
			return err
		}
		defer remove()
		return f.openOutput(ctx, cmd, whole, identities, out)
	}
	plain, err := file.Open(identities...)
	if err != nil {
		return err
	}
	say("it is a sealed file, and no run's output: anyone with the public key could have sealed it")
	return f.save(ctx, cmd, plain, out)
}

// expectsOutput reports whether the user has shown that source should be a run's output.
// With an identity no broker is asked, so to name one can only mean to trust its runs.
func (f *unsealFlags) expectsOutput(cmd *cobra.Command, source string) bool {
	given := cmd.Flags().Changed
	return filepath.Base(source) == receipt.SealedName || slices.ContainsFunc(outputFlagNames, given) ||
		f.identities != nil && (given("broker-key") || given("tenant"))
}

func (f *unsealFlags) askBroker(ctx context.Context, h *seal.Header) ([]age.Identity, error) {
	var key age.Identity
	err := f.admin.use(ctx, func(c *keys.Client) (err error) {
		key, err = c.Unseal(ctx, h)
		return err
	})
	if errors.Is(err, keys.ErrNoBroker) {
		err = withHint(fmt.Errorf("it is sealed under the key %q, and there is no broker here", h.Key.Name), "give --broker URL, or -i FILE")
	}
	return []age.Identity{key}, err
}

func (f *unsealFlags) save(ctx context.Context, cmd *cobra.Command, plain *seal.Plain, out string) error {
	plain.Reader = stoppable{ctx: ctx, r: plain.Reader}
	if out == "-" {
		_, err := io.Copy(cmd.OutOrStdout(), plain)
		return err
	} else if plain.Folder && f.out == "" {
		out = strings.TrimSuffix(out, ".tar")
	}
	if err := plain.Save(out, say); errors.Is(err, seal.ErrIncomplete) {
		return &exitError{statusNo, err}
	} else if err != nil {
		return hintExisting(err, out)
	}
	say("opened as " + out)
	return nil
}
