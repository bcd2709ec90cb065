package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest/shared/smallfile"
	"github.com/cloister/cloister/cmd/cloister/internal/flagtext"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/mcp"
)

const mcpTokenVariable = "CLOISTER_MCP_TOKEN"

// mcpFlags are those of "mcp" and of "mcp wrap".
type mcpFlags struct {
	runFlags
	maxText      flagtext.Size
	log          string
	logArguments bool
}

// add takes run's flags, but for the unfit.
func (f *mcpFlags) add(cmd *cobra.Command, unfit ...string) {
	f.runFlags.add(cmd)
	flags := cmd.Flags()
	flags.Var(&f.maxText, "max-text", "cut the text of a tool's result at `SIZE` (default 32K, and 256K for a wrapped server)")
	flags.StringVar(&f.log, "log", "", "append a record of each tool call to `FILE`, as JSON Lines (default: standard error)")
	flags.BoolVar(&f.logArguments, "log-arguments", false, "record the values of a call's arguments, which may be private, besides their names")
	unfit = append(unfit, "interactive", "tty", "ttl", "standby")
	for _, name := range unfit {
		_ = flags.MarkHidden(name) // so a job file's is passed over
	}
	cmd.PreRunE = func(*cobra.Command, []string) error {
		for _, name := range unfit {
			if flags.Changed(name) {
				return fmt.Errorf("%q does not take --%s", cmd.CommandPath(), name)
			}
		}
		return nil
	}
}

// openLog returns one that stays open until the program ends.
func (f *mcpFlags) openLog() (mcp.Log, error) {
	if err := f.refuseEmpty("log"); err != nil || f.log == "" {
		return mcp.Log{To: os.Stderr, Arguments: f.logArguments}, err
	}
	file, err := os.OpenFile(f.log, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return mcp.Log{}, fmt.Errorf("--log: %w", err)
	}
	return mcp.Log{To: file, Arguments: f.logArguments}, nil
}

// untilDismissed also outlasts a client that has closed its pipes or its terminal, since
// there is clearing up to do.
func untilDismissed(ctx context.Context) (context.Context, func()) {
	outliveClosedPipes()
	if !signal.Ignored(syscall.SIGHUP) {
		ctx, _ = signal.NotifyContext(ctx, syscall.SIGHUP)
	}
	return untilSignal(ctx)
}

type mcpServerFlags struct {
	mcpFlags
	server             mcp.Server
	images, tokenFiles []string
	listen, cert, key  string
}

func mcpCommand() *cobra.Command {
	var f mcpServerFlags
	cmd := &cobra.Command{
		Use:   "mcp",
		Short: "Give an AI agent sandboxes, over the Model Context Protocol",
		Long: `Serve MCP on stdin and stdout, or over HTTP with --listen. The flags of "cloister run" are the
ceiling: the model can ask for less, and never for more. Sandboxes are destroyed when their client leaves.`,
		Example: `  cloister mcp --simulate --in data.csv:ro
  cloister mcp --config agent.cloister.yaml --out sessions
  cloister mcp --simulate --listen 127.0.0.1:7445 --token-file token`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return explanation(new(launcher.Result), f.serve(cmd.Context()))
		},
	}
	f.idle = true
	f.add(cmd, "entrypoint", "overwrite", "receipt", "disclosure", "report")
	flags := cmd.Flags()
	flags.Lookup("out").Usage = "save each sandbox's /out and receipt in `DIR`, under its id"
	flags.Lookup("timeout").Usage = "end each command after `DURATION` (default 10m)"
	flags.StringArrayVar(&f.images, "extra-image", nil, "let the model choose another image by a name: `NAME=IMAGE`")
	flags.IntVar(&f.server.MaxSandboxes, "max-sandboxes", mcp.DefaultMaxSandboxes, "let the model, or each token, have `N` sandboxes at once")
	flags.DurationVar(&f.server.Idle, "idle", mcp.DefaultIdle, "destroy a model's sandbox after `DURATION` without a call")
	flags.StringVar(&f.listen, "listen", "", "serve MCP over HTTP at `ADDRESS`, and not on stdin and stdout")
	flags.StringArrayVar(&f.tokenFiles, "token-file", nil, "admit MCP clients that bear the token in `FILE` (repeatable; default: $"+mcpTokenVariable+")")
	flags.StringVar(&f.cert, "tls-cert", "", "serve MCP over TLS with the certificate chain in `FILE`, as any address but loopback must")
	flags.StringVar(&f.key, "tls-key", "", "read that certificate's key from `FILE`")
	cmd.AddCommand(mcpWrapCommand())
	return cmd
}

func (f *mcpServerFlags) serve(ctx context.Context) error {
	if err := f.fill(); err != nil {
		return err
	}
	ctx, stop := untilDismissed(ctx)
	defer stop()
	if platform := f.server.Job.Platform; platform != "" && !platform.Confidential() {
		kind := map[bool]string{true: "simulated", false: "measured boot"}[platform.Simulated()]
		say(fmt.Sprintf("%s (%s): guests are verified, but not hidden from their host", kind, platform))
	}
	if f.listen == "" {
		return f.server.ServeStdio(ctx, os.Stdin, os.Stdout)
	}
	h, err := f.http()
	if err != nil {
		return err
	}
	return f.server.Serve(ctx, h)
}

func (f *mcpServerFlags) fill() (err error) {
	s := &f.server
	if s.Job, err = f.runJob(nil); err != nil {
		return err
	}
	s.Job.Command, s.MaxText, s.Images = nil, int(f.maxText), map[string]string{} // a job file's command is for "run"
	if err := f.refuseEmpty("listen", "tls-cert", "tls-key"); err != nil {
		return err
	} else if s.MaxSandboxes == 0 || s.Idle == 0 || s.Job.Limits.Timeout == 0 && f.cmd.Flags().Changed("timeout") {
		return errors.New("--max-sandboxes, --idle and --timeout must be above zero")
	} else if f.listen == "" && (len(f.tokenFiles) > 0 || f.cert+f.key != "") {
		return errors.New("--token-file, --tls-cert and --tls-key go with --listen")
	}
	for _, text := range f.images {
		name, image, _ := strings.Cut(text, "=")
		s.Images[name] = image
	}
	if s.Client, err = f.runClient(); err != nil {
		return err
	}
	s.Log, err = f.openLog()
	// These may be new, and will hold what other sessions did.
	s.Client.SecretFiles = append(s.Client.SecretFiles, f.log, s.Job.OutDir)
	return err
}

func (f *mcpServerFlags) http() (h mcp.HTTP, err error) {
	for _, name := range f.tokenFiles {
		token, err := keys.ReadToken(name)
		if err != nil {
			return h, err
		}
		h.Tokens = append(h.Tokens, strings.TrimSpace(token))
	}
	if token := strings.TrimSpace(os.Getenv(mcpTokenVariable)); token != "" && len(h.Tokens) == 0 {
		h.Tokens = []string{token}
	}
	if (f.cert == "") != (f.key == "") {
		return h, errors.New("--tls-cert and --tls-key go together")
	} else if f.cert != "" {
		cert, certErr := smallfile.Read(f.cert, 1<<20)
		key, keyErr := smallfile.Read(f.key, 1<<20)
		pair, err := tls.X509KeyPair(cert, key)
		if err := cmp.Or(certErr, keyErr, err); err != nil {
			return h, fmt.Errorf("--tls-cert and --tls-key: %w", err)
		}
		h.Certificate = &pair
	}
	h.Listener, err = net.Listen("tcp", f.listen)
	return h, err
}
