package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cloister/cloister/attest/shared/printable"
	"github.com/cloister/cloister/launcher"
	"github.com/cloister/cloister/launcher/mcp"
)

type mcpWrapFlags struct {
	mcpFlags
	wrapper        mcp.Wrapper
	review, asJSON bool
	approve        string
}

func mcpWrapCommand() *cobra.Command {
	var f mcpWrapFlags
	cmd := &cobra.Command{
		Use:   "wrap [flags] -- SERVER...",
		Short: "Run someone else's MCP server in an attested VM",
		Long: `Run an MCP server as "cloister run" would, and serve some of its tools on stdin and stdout. --config
names its capability file: a job file that also lists the tools to expose.

A server whose definitions are not the approved ones is refused, with status 123. --review shows what
differs, and --approve pins what you have read.`,
		Example: `  cloister mcp wrap --simulate --config notes.cloister.yaml --review
  cloister mcp wrap --simulate --config notes.cloister.yaml --approve DIGEST
  cloister mcp wrap --simulate --config notes.cloister.yaml
  cloister mcp wrap --simulate --in server.py --tool search --pins pins.json -- python3 server.py`,
		RunE: func(cmd *cobra.Command, command []string) error {
			ctx, stop := untilDismissed(cmd.Context())
			defer stop()
			if f.review || cmd.Flags().Changed("approve") {
				return f.examine(ctx, cmd.OutOrStdout(), command)
			} else if f.asJSON {
				return errors.New("--json goes with --review or --approve")
			}
			return f.launch(ctx, command, f.serve)
		},
	}
	f.add(cmd)
	flags := cmd.Flags()
	flags.StringArrayVar(&f.wrapper.Tools, "tool", nil, "expose the wrapped server's tool `NAME` (repeatable)")
	flags.BoolVar(&f.wrapper.Instructions, "instructions", false, "pass on the wrapped server's instructions to the model, and pin them")
	flags.StringVar(&f.wrapper.Pins, "pins", "", "keep the wrapped server's approved definitions in `FILE` (default: --config's name, ending in .pins.json)")
	flags.BoolVar(&f.review, "review", false, "serve nothing, and show how the server's definitions differ from the approved ones")
	flags.StringVar(&f.approve, "approve", "", "serve nothing, and pin the definitions if they have the `DIGEST` that --review showed")
	flags.BoolVar(&f.asJSON, "json", false, "print the review as JSON")
	return cmd
}

func (f *mcpWrapFlags) fill(client *launcher.Client, job launcher.Job) error {
	w := &f.wrapper
	w.Client, w.Job, w.MaxText, w.Job.Started = client, job, int(f.maxText), sayPlatform
	if w.Pins == "" && f.config != "" {
		w.Pins = strings.TrimSuffix(f.config, filepath.Ext(f.config)) + ".pins.json"
	}
	for _, file := range []string{f.config, w.Pins, f.log, f.policy} {
		if file != "" && inside(f.out, absolute(file)) {
			return withHint(fmt.Errorf("%s is inside --out, where the server could replace it", file), "give --out a folder of its own")
		}
	}
	return f.refuseEmpty("pins")
}

func (f *mcpWrapFlags) serve(ctx context.Context, client *launcher.Client, job launcher.Job) (*launcher.Result, error) {
	err := f.fill(client, job)
	if err == nil {
		f.wrapper.Log, err = f.openLog()
	}
	if err != nil {
		return failedStart(job, err)
	}
	result, err := f.wrapper.ServeStdio(ctx, os.Stdin, os.Stdout)
	sayActivity(result.Activity)
	if _, ok := errors.AsType[*mcp.UnapprovedError](err); ok {
		err = withHint(err, "run the same command with --review, and then with --approve if you agree")
	}
	return result, err
}

// examine reviews the server, or approves it.
func (f *mcpWrapFlags) examine(ctx context.Context, out io.Writer, command []string) error {
	review, err := f.ask(ctx, command)
	if _, refused := errors.AsType[*launcher.RefusedError](err); refused {
		return &exitError{statusRefused, explanation(nil, err)}
	} else if err != nil {
		return explanation(nil, err)
	}
	if f.asJSON {
		err = printable.JSON(out, review)
	} else {
		_, err = fmt.Fprintln(out, f.describe(review))
	}
	if err == nil && !review.Approved {
		return &exitError{status: statusRefused}
	}
	return err
}

func (f *mcpWrapFlags) ask(ctx context.Context, command []string) (*mcp.Review, error) {
	if f.review && f.approve != "" {
		return nil, errors.New("give --review first, and --approve once you have read it")
	}
	command, err := f.configure(command)
	if err != nil {
		return nil, err
	}
	// A review writes no receipt, so that of an earlier session is not in its way.
	f.receipt, f.disclosure = "", ""
	f.cmd.Flags().Lookup("receipt").Changed, f.cmd.Flags().Lookup("disclosure").Changed = false, false
	job, err := f.runJob(command)
	if err != nil {
		return nil, err
	}
	client, err := f.runClient()
	if err == nil {
		err = f.fill(client, job)
	}
	if err != nil {
		return nil, err
	} else if f.review {
		return f.wrapper.Review(ctx)
	}
	return f.wrapper.Approve(ctx, f.approve)
}

func (f *mcpWrapFlags) describe(r *mcp.Review) string {
	var lines []string
	if r.Difference != "" && f.review {
		lines = append(lines, r.Difference, "")
	}
	if len(r.Hidden) > 0 {
		lines = append(lines, "not exposed: "+strings.Join(r.Hidden, ", "))
	}
	switch {
	case r.Approved:
		lines = append(lines, "approved: the definitions are those in "+f.wrapper.Pins)
	case len(f.wrapper.Tools) == 0:
		lines = append(lines, `no tool is exposed: name some with --tool, or under "tool" in the file, and review again`)
	case len(r.Faults) > 0:
		lines = append(lines, r.Faults...)
	default:
		lines = append(lines, "not approved: if you agree to all of the above, give --approve "+r.Digest)
	}
	return strings.Join(lines, "\n")
}
