package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"filippo.io/age"
	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/keys/seal"
)

type sealFlags struct {
	admin      adminFlags
	key, out   string
	recipients []string
}

func sealCommand() *cobra.Command {
	var f sealFlags
	cmd := &cobra.Command{
		Use:   "seal --key KEY [PATH]",
		Short: "Encrypt a file or folder so that only an attested guest opens it",
		Long: `Encrypt a file, a folder or standard input under a broker's sealing key. The result is an
age file. Given to "cloister run --in", it is opened inside the guest if the key's policy allows.

With a public key, from "cloister keys public", no broker is asked. PATH is left as it is.
The exit status is 0 if done, and 2 on any failure.`,
		Example: `  cloister seal --key patients patients.csv
  cloister seal --key @patients.pub scans/
  pg_dump clinic | cloister seal --key patients -o clinic.sql.age`,
		Args: cobra.MaximumNArgs(1), Annotations: reviewerAnnotations(), RunE: f.run,
	}
	flags := cmd.Flags()
	flags.StringVar(&f.key, "key", "", "seal under `KEY`: its name in the broker, its public key, or @FILE holding that")
	flags.StringVarP(&f.out, "out", "o", "", "write the new `FILE`, or - for standard output (default: PATH.age, or - with no PATH)")
	flags.StringArrayVar(&f.recipients, "recipient", nil, "also let the age key `AGE-KEY` open it, with no broker or policy")
	f.admin.add(flags)
	return cmd
}

func (f *sealFlags) run(cmd *cobra.Command, args []string) error {
	source := sourceOf(args)
	sealer, err := f.sealer(cmd)
	if err != nil {
		return err
	}
	out, err := f.destination(source)
	if err != nil {
		return err
	}
	// A signal must end the program at once here. It also ends whatever writes to
	// the pipe, and the part that has arrived would be sealed as a whole.
	write := func(w io.Writer) error { return sealer.Stream(w, cmd.InOrStdin()) }
	if source != "-" {
		ctx, stop := untilSignal(cmd.Context())
		defer stop()
		write = func(w io.Writer) error { return sealer.Path(stoppable{ctx: ctx, w: w}, source) }
	}
	if out == "-" {
		return write(cmd.OutOrStdout())
	}
	if err := seal.ToFile(out, write); err != nil {
		return hintExisting(err, out)
	}
	say(fmt.Sprintf("sealed %s under version %d of the key %q", out, sealer.Key.Version, sealer.Key.Name))
	return nil
}

func (f *sealFlags) sealer(cmd *cobra.Command) (s seal.Sealer, err error) {
	if err := refuseEmptyFlags(cmd.Flags(), "out"); err != nil {
		return s, err
	}
	for _, text := range f.recipients {
		r, err := age.ParseX25519Recipient(strings.TrimSpace(text))
		if err != nil { // which may quote a private key
			return s, errors.New(`--recipient: want an X25519 age key, which starts with "age1" and has 62 characters`)
		}
		s.Also = append(s.Also, r)
	}
	s.Warn = say
	switch file, isFile := strings.CutPrefix(f.key, "@"); {
	case f.key == "" || strings.HasPrefix(f.key, "AGE-SECRET-KEY-") || strings.HasPrefix(f.key, "age1") && len(f.key) >= 62:
		return s, withHint(errors.New("give --key the name of a sealing key, or its public key"), `"cloister keys put NAME --sealing" makes one`)
	case isFile:
		s.Key, err = seal.ReadKey(file)
	case strings.Contains(f.key, ":"):
		s.Key, err = seal.ParseKey(f.key)
	default:
		err = f.admin.use(cmd.Context(), func(c *keys.Client) (err error) {
			s.Key, err = c.PublicKey(cmd.Context(), f.key)
			return err
		})
		if _, absent := os.Stat(f.key); err != nil && absent == nil {
			err = withHint(err, "for the public key in that file, give --key @"+f.key)
		}
	}
	if err != nil || f.admin.server.key == "" {
		return s, err
	}
	want, err := f.admin.server.givenKey()
	if err == nil && want != s.Key.Broker {
		err = fmt.Errorf("the key names the broker %s, and --broker-key names %s", s.Key.Broker, want)
	}
	return s, err
}

func (f *sealFlags) destination(source string) (string, error) {
	if f.out == "-" || f.out == "" && source == "-" {
		if term.IsTerminal(int(os.Stdout.Fd())) {
			return "", errors.New("a sealed file is binary, and standard output is a terminal: give -o FILE")
		}
		return "-", nil
	} else if source == "-" {
		return f.out, nil
	}
	info, err := os.Stat(source)
	if err != nil {
		return "", err
	}
	out := f.out
	if out == "" {
		if out = filepath.Clean(source); out == "." || filepath.Base(out) == ".." {
			if out, err = filepath.Abs(out); err != nil {
				return "", err
			}
		}
		out += ".age"
	}
	if isWithin(filepath.Dir(out), info) {
		return "", fmt.Errorf("%s would be inside the folder that it holds: give -o a place outside", out)
	}
	return out, nil
}

func isWithin(dir string, folder fs.FileInfo) bool {
	// Not filepath.Join, which would take ".." for the parent of a link.
	for last := fs.FileInfo(nil); ; dir += string(filepath.Separator) + ".." {
		info, err := os.Stat(dir)
		if err != nil || os.SameFile(info, last) {
			return false
		} else if os.SameFile(info, folder) {
			return true
		}
		last = info
	}
}

func sourceOf(args []string) string {
	if len(args) == 0 {
		return "-"
	}
	return args[0]
}

func hintExisting(err error, path string) error {
	if _, absent := os.Lstat(path); errors.Is(err, fs.ErrExist) && absent == nil {
		return withHint(fmt.Errorf("%s exists, and nothing is overwritten", path), "remove it, or give -o another name")
	}
	return err
}

// untilSignal lets the first signal end the work in good order. A second ends the program.
func untilSignal(ctx context.Context) (context.Context, func()) {
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	return ctx, stop
}

// A stoppable reads r or writes w until ctx ends.
type stoppable struct {
	ctx context.Context
	r   io.Reader
	w   io.Writer
}

func (s stoppable) Read(p []byte) (int, error) {
	if err := context.Cause(s.ctx); err != nil {
		return 0, err
	}
	return s.r.Read(p)
}

func (s stoppable) Write(p []byte) (int, error) {
	if err := context.Cause(s.ctx); err != nil {
		return 0, err
	}
	return s.w.Write(p)
}
