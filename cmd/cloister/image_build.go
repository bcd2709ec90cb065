package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest/activity"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/cmd/cloister/internal/flagtext"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/image"
)

type buildFlags struct {
	build           launcher.Build
	copies, secrets []string
	index, accel    string
	json            bool
	terms           packageFlags
	network         networkFlags
	gateway         gatewayFlags
	limits          limitFlags
}

func imageBuildCommand() *cobra.Command {
	var f buildFlags
	cmd := &cobra.Command{
		Use:   "build [flags]",
		Short: "Add Python packages and files to an image, and print its root hash",
		Long: `Add Python packages and files to an image, with no Docker, and print the root hash of the result.
"--image" takes that hash, and a policy pins it. The same packages and files give the same hash.
The host can read an image, so a copied folder goes in without .env files, git's credentials and what .dockerignore lists.

pip runs in a plain VM that holds no data. It reads an index through the package gate, or else local wheels.`,
		Example: `  cloister image build --requirements requirements.txt --copy src --tag redactor
  cloister run --simulate --image redactor -- python3 /app/redact.py
  cloister image build --from python:3.13-slim --requirements requirements.txt --wheels wheels`,
		Args: cobra.NoArgs,
		RunE: f.run,
	}
	flags := cmd.Flags()
	flags.StringVar(&f.build.From, "from", "", "start from `IMAGE` (default: Python and a shell)")
	flags.StringArrayVarP(&f.build.Requirements, "requirements", "r", nil, "install what pip's requirements `FILE` lists")
	flags.StringVar(&f.build.Wheels, "wheels", "", "install from the wheels in `DIR`, with no network; all of them, without --requirements")
	flags.StringArrayVar(&f.copies, "copy", nil, "put the file, or the contents of the folder, `PATH[:TO]` in the image (default: in /app)")
	flags.StringVarP(&f.build.Name, "tag", "t", "", "let --image find the result by `NAME` too")
	flags.StringVar(&f.index, "index-url", "", "read the index at `URL` (default: the one in the requirements, or PyPI)")
	flags.StringVar(&f.accel, "accel", "", "run the VM under `ACCEL`, kvm or tcg (default: kvm where it works)")
	flags.BoolVar(&f.json, "json", false, "print the root hash, the installs and the denials as JSON")
	flags.Bool("simulate", false, "changes nothing: the VM of a build is always a plain one")
	f.terms.addTerms(flags)
	flags.StringArrayVar(&f.secrets, "secret", nil, "read the secret of a --credential: `NAME=@FILE`")
	f.network.addUpstream(flags)
	f.gateway.add(flags)
	f.limits.add(flags)
	return cmd
}

func (f *buildFlags) run(cmd *cobra.Command, _ []string) (err error) {
	if err := errors.Join(refuseEmptyFlags(cmd.Flags(), "from", "wheels", "tag", "index-url"), f.complete()); err != nil {
		return err
	}
	client := newClient()
	client.Accel, client.SecretFiles = f.accel, secretFiles(cmd.Flags(), nil)
	if client.Gateway, err = f.gateway.gateway(); err != nil {
		return err
	}
	log := new(lineFilter)
	f.build.Log = log
	built, err := client.BuildImage(cmd.Context(), f.build)
	log.flush()
	if sayActivity(built.Activity); err != nil {
		return err
	}
	progress.Clear()
	if f.json {
		return printable.JSON(cmd.OutOrStdout(), struct {
			RootHash manifest.Bytes32 `json:"root_hash"`
			Activity activity.Log     `json:"activity"`
		}{built.Disk.RootHash, built.Activity})
	}
	_, err = fmt.Fprintln(cmd.OutOrStdout(), built.Disk.RootHash)
	return err
}

// complete puts the other flags into f.build.
func (f *buildFlags) complete() (err error) {
	b := &f.build
	if len(b.Requirements)+len(f.copies) == 0 && b.Wheels == "" {
		return withHint(errors.New("there is nothing to add to the image"), "give --requirements FILE, --wheels DIR or --copy PATH")
	}
	for _, text := range f.copies {
		c := image.Copy{Path: text}
		// A path that exists is taken whole, colons and all.
		if _, err := os.Lstat(text); err != nil && strings.LastIndex(text, ":") > 0 {
			i := strings.LastIndex(text, ":")
			c = image.Copy{Path: text[:i], To: text[i+1:]}
		}
		b.Copies = append(b.Copies, c)
	}
	var job launcher.Job
	if err := errors.Join(f.limits.apply(&job), f.network.apply(&job)); err != nil {
		return err
	}
	b.Limits, b.Network = job.Limits, job.Network
	for _, text := range f.secrets {
		if !strings.Contains(text, "=") {
			return errors.New("--secret names no file: use NAME=@FILE")
		}
		secret, err := flagtext.Secret(text, nil)
		if err != nil {
			return err
		}
		b.Secrets = append(b.Secrets, secret)
	}
	if f.index != "" || f.terms.hasTerms() {
		f.terms.indexes = []string{"pip"}
		if b.Network.Packages, err = f.terms.packages(); err != nil {
			return err
		}
		b.Network.Packages.Pip.URL = f.index
	}
	return nil
}

// A lineFilter shows hostile output on stderr, a line at a time, where it can
// neither steer the terminal nor pass for Cloister's own.
type lineFilter struct{ line []byte }

func (l *lineFilter) Write(p []byte) (int, error) {
	for part := range bytes.Lines(p) {
		if l.line = append(l.line, part...); part[len(part)-1] == '\n' || len(l.line) > 4096 {
			l.flush()
		}
	}
	return len(p), nil
}

func (l *lineFilter) flush() {
	if len(l.line) > 0 {
		progress.Clear()
		_, _ = fmt.Fprintln(os.Stderr, "pip: "+printable.Lines(strings.TrimRight(string(l.line), "\r\n")))
	}
	l.line = l.line[:0]
}
