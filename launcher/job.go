package launcher

import (
	"io"
	"syscall"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/policies"
)

// A Job is one command, and all that it is given.
type Job struct {
	// Platform, if empty, is this machine's SEV-SNP or TDX. One that hides nothing
	// from the host is never chosen for the caller.
	Platform attest.Platform
	// Policy judges the guest. SEV-SNP and TDX need one. Elsewhere, nil pins the
	// local bundle.
	Policy *policies.Policy
	// Fault spoils simulated evidence, to test a refusal.
	Fault host.Fault

	// Image is a registry reference, an OCI folder or a "docker save" archive.
	// Empty means the default image, which has Python and a shell.
	Image string
	// Command follows the image's Entrypoint. Empty means the image's Cmd.
	Command []string
	// SkipEntrypoint runs Command alone.
	SkipEntrypoint bool
	// Env is added to the image's environment.
	Env map[string]string
	// WorkDir is relative to /sandbox. Empty means the image's, or else /sandbox.
	WorkDir string
	// From, if set, is the checkpoint that a sandbox starts from.
	From    *Origin
	Inputs  []Input
	Secrets []Secret
	// OutDir receives /out. It must be an empty folder, or else is made as one that only
	// this user can enter. With no OutDir, output goes to a new folder in Client.Unclaimed.
	OutDir string
	// Overwrite lets a job that succeeds replace all that OutDir holds. The output of
	// one that fails goes to a new folder beside it.
	Overwrite bool
	// Protected names files that Overwrite must never replace, as it never does an input.
	Protected []string
	// Discard drops the output of a job that has no OutDir.
	Discard bool
	// Labels go into the manifest. The workload does not see them.
	Labels map[string]string
	Limits Limits
	// TTL ends the workload of a VM that outlives this process. Its output can be
	// collected for CollectionTime more. A sandbox's defaults to DefaultTTL more than
	// the timeout, and a detached run's is as long as its runner allows. Run ignores it.
	TTL time.Duration
	// Standby stops a sandbox that has been idle for so long, until its next use.
	// Zero means never. Only Start heeds it.
	Standby time.Duration
	// Pool lets Run and Start use a VM that a [host.Keeper] has booted ahead. Its
	// manifest is interactive, so the agent alone vouches for the command, variables
	// and inputs. Idle defaults to DefaultPoolIdle.
	Pool host.Pool
	// Writable lists more folders that the workload may change.
	Writable []string
	// Network says where the workload may connect. The zero value is nowhere.
	Network Network
	// Recipients are age keys. If there are any, all output is sealed to them in the guest.
	Recipients []string
	// Receipt asks for Result.Receipt.
	Receipt bool

	// Stdin, if set, makes the job interactive. Run does not wait for a Read of
	// it that is still blocked when the workload ends.
	Stdin io.Reader
	// Stdout and Stderr get the workload's streams, from one goroutine. Nil discards.
	// After a failed write the workload finds that stream closed, as in a pipeline.
	Stdout, Stderr io.Writer
	// Terminal, if set, makes the job interactive and gives it a pseudo-terminal,
	// all of whose output goes to Stdout.
	Terminal *Terminal
	// Signals are sent to the workload once it runs. They have Linux's numbers.
	Signals <-chan syscall.Signal
	// Started, if set, is given the Result so far when the workload starts, before
	// any output is written. Ended, if set, is then called after the last of it.
	Started func(Result)
	Ended   func()
}

// A Terminal is the size of the workload's terminal, at first and later.
type Terminal struct {
	Size    TerminalSize
	Resized <-chan TerminalSize
}

// TerminalSize counts characters.
type TerminalSize struct{ Rows, Columns uint16 }
