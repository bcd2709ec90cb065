package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"filippo.io/age"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/keys/seal"
)

type unsealFlags struct {
	admin      adminFlags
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
is logged. The exit status is 0 if done, and 2 on any failure.`,
		Example: `  cloister unseal patients.csv.age
  cloister unseal -i key.txt result/output.tar.age -o opened
  cloister unseal -i key.txt scans.age -o - | tar t`,
		Args: cobra.MaximumNArgs(1), Annotations: reviewerAnnotations(), RunE: f.run,
	}
	flags := cmd.Flags()
	flags.StringArrayVarP(&f.identities, "identity", "i", nil, "open it with an age identity in `FILE`")
	flags.StringVarP(&f.out, "out", "o", "", "write the new file or folder `PATH`, or - for standard output, where a folder is a tar (default: FILE less .age, or - with no FILE)")
	f.admin.add(flags)
	return cmd
}

func (f *unsealFlags) run(cmd *cobra.Command, args []string) error {
	source := sourceOf(args)
	if err := refuseEmptyFlags(cmd.Flags(), "out"); err != nil {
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
	plain, err := f.open(cmd.Context(), in, identities)
	if err == nil {
		if plain.Folder && f.out == "" {
			out = strings.TrimSuffix(out, ".tar")
		}
		err = save(cmd, plain, out)
	}
	if err != nil {
		return hintExisting(fmt.Errorf("%s: %w", inputName(source), err), out)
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

func (f *unsealFlags) open(ctx context.Context, in io.Reader, identities []age.Identity) (*seal.Plain, error) {
	file, err := seal.Read(in)
	if err != nil {
		return nil, err
	} else if identities != nil {
		return file.Open(identities...)
	} else if file.Header == nil {
		return nil, withHint(errors.New("it names no broker's key"), "give a recipient's identity with -i FILE")
	}
	var key age.Identity
	if err := f.admin.use(ctx, func(c *keys.Client) (err error) {
		key, err = c.Unseal(ctx, file.Header)
		return err
	}); errors.Is(err, keys.ErrNoBroker) {
		return nil, withHint(fmt.Errorf("it is sealed under the key %q, and there is no broker here", file.Header.Key.Name), "give --broker URL, or -i FILE")
	} else if err != nil {
		return nil, err
	}
	return file.Open(key)
}

func save(cmd *cobra.Command, plain *seal.Plain, out string) error {
	if out == "-" {
		if term.IsTerminal(int(os.Stdout.Fd())) {
			return errors.New("what it holds could steer a terminal: give -o PATH, or a pipe")
		}
		_, err := io.Copy(cmd.OutOrStdout(), plain)
		return err
	}
	ctx, stop := untilSignal(cmd.Context())
	defer stop()
	plain.Reader = stoppable{ctx: ctx, r: plain.Reader}
	if err := plain.Save(out, say); err != nil {
		return err
	}
	say("opened as " + out)
	return nil
}
