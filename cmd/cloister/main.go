// Command cloister runs untrusted code in an attested VM, and verifies
// attestation evidence.
package main

import (
	"context"
	"errors"
	"os"
	"strconv"

	"github.com/spf13/cobra"
)

// Exit statuses of Cloister's own.
const (
	statusRefused = 123
	statusFailed  = 125
)

// failureStatus is the key of a command annotation that replaces statusFailed
// for that command and those below it, usage errors included.
const failureStatus = "failure-status"

func main() {
	cmd, err := rootCommand().ExecuteContextC(context.Background())
	workload.Flush()
	progress.Clear()
	os.Exit(finish(cmd, err))
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "cloister",
		Short:         "Run code nobody trusts, on data nobody else may see, in an attested VM",
		Example:       "  cloister run --simulate --in data.csv -- wc -l data.csv",
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.AddCommand(
		runCommand(),
		waitCommand(),
		sandboxCommand(),
		mcpCommand(),
		setupCommand(),
		doctorCommand(),
		measureCommand(),
		imageCommand(),
		pruneCommand(),
		verifyCommand(),
		inspectCommand(),
		policyCommand(),
		schemaCommand(),
		keysCommand(),
		sealCommand(),
		unsealCommand(),
		serveCommand(),
		holdCommand(),
		collateralCommand(),
		manualCommand(),
		versionCommand(),
	)
	guide(root)
	return root
}

// An exitError ends the program with a chosen status. If err is nil the
// command has already said all there is to say.
type exitError struct {
	status int
	err    error
}

func (e *exitError) Error() string {
	if e.err == nil {
		return "exit status " + strconv.Itoa(e.status)
	}
	return e.err.Error()
}

func (e *exitError) Unwrap() error { return e.err }

// finish explains err and returns the exit status that it calls for.
func finish(cmd *cobra.Command, err error) int {
	if err == nil {
		return 0
	}
	if exit, ok := errors.AsType[*exitError](err); ok {
		if exit.err != nil {
			explain(exit.err)
		}
		return exit.status
	}
	explain(err)
	for ; cmd != nil; cmd = cmd.Parent() {
		if status, err := strconv.Atoi(cmd.Annotations[failureStatus]); err == nil {
			return status
		}
	}
	return statusFailed
}
