package launcher

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/activity"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/receipt"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/policies"
)

// An Outcome says how a run ended.
type Outcome string

// The outcomes. The last four come with an error.
const (
	Exited       Outcome = "exited"
	Signaled     Outcome = "signaled"
	TimedOut     Outcome = "timed_out"
	OutOfMemory  Outcome = "out_of_memory"
	OutputLimit  Outcome = "output_limit"
	CPULimit     Outcome = "cpu_limit"
	ProcessLimit Outcome = "process_limit"
	// Expired says that Job.TTL ended the workload.
	Expired Outcome = "expired"
	// Finished is that of a long-lived sandbox, whose commands each had their own.
	Finished      Outcome = "finished"
	NotFound      Outcome = "not_found"
	CannotExecute Outcome = "cannot_execute"
	// Sealed stands for an outcome that only the recipients can read. Its exit
	// status is 0 if the workload's was, and otherwise 1.
	Sealed Outcome = "sealed"
	// Withheld is Sealed, where even success is for the recipients alone to learn.
	// Its exit status is 0.
	Withheld Outcome = "withheld"
	// Incomplete says that the workload succeeded, and some of its output was not delivered.
	Incomplete Outcome = "incomplete"
	Refused    Outcome = "refused"
	Canceled   Outcome = "canceled"
	Failed     Outcome = "failed"
)

var exitStatuses = map[Outcome]int{
	Refused: 123, TimedOut: 124, Failed: 125, CannotExecute: 126, NotFound: 127, Canceled: 130,
	Expired: 124, CPULimit: 124, OutOfMemory: 137, OutputLimit: 137, ProcessLimit: 137,
}

// ResultVersion is the version of a Result's JSON. Fields may be added within it.
const ResultVersion = 1

// A Result describes a run. Its JSON is what "cloister run --report" writes.
type Result struct {
	Version int     `json:"version"`
	Outcome Outcome `json:"outcome"`
	// ExitStatus is the workload's own, 128 plus the signal that killed it, or
	// Cloister's status for any other outcome.
	ExitStatus int `json:"exit_status"`
	// Detail explains any outcome but Exited. It may quote the guest.
	Detail string `json:"detail,omitempty"`

	// StartFailure says how the command that a sandbox was started with has failed.
	StartFailure string `json:"start_failure,omitempty"`

	Platform  attest.Platform `json:"platform"`
	Simulated bool            `json:"simulated"`
	// Confidential says that the platform hides the guest from its host.
	Confidential bool   `json:"confidential"`
	VMM          string `json:"vmm,omitempty"`
	Accel        string `json:"accel,omitempty"`
	// Restored says that the VM came from a snapshot, and did not boot.
	Restored bool `json:"restored"`
	// Pool is set if the manifest is a pool's.
	Pool PoolUse `json:"pool,omitempty"`
	// Manifest is the manifest's digest, and RootHash the image's.
	Manifest attest.Hex `json:"manifest,omitempty"`
	RootHash attest.Hex `json:"root_hash,omitempty"`
	// Attestation is the owner's verdict on the guest, if it came to one.
	Attestation *policies.Verdict `json:"attestation,omitempty"`
	// Releases are the signed records of the job's brokers, other than the local one.
	Releases []Release `json:"releases,omitempty"`
	// Output is the digest of /out, as the agent signed it, if that was fetched.
	// If Sealed is set, it is that of the age file.
	Output string `json:"output,omitempty"`
	Sealed bool   `json:"sealed,omitempty"`
	// Uncollected says that the guest had files in /out, or sealed output, and the
	// job gave no place for them.
	Uncollected bool `json:"uncollected,omitempty"`
	// SavedIn is the folder that got the output, if one did.
	SavedIn string `json:"saved_in,omitempty"`
	// LeftOut names the first entries of /out that could not be carried, and says why.
	LeftOut []string `json:"left_out,omitempty"`
	// OutputWithheld says that an approved job failed, so the guest dropped all its output.
	OutputWithheld bool `json:"output_withheld,omitempty"`
	// Receipt is the DSSE envelope that Job.Receipt asks for. It can be shown to
	// an auditor. Disclosure opens what it hides, environment values included.
	Receipt    []byte              `json:"-"`
	Disclosure *receipt.Disclosure `json:"-"`

	// Activity lists the connections, installs and denials.
	Activity activity.Log `json:"activity,omitzero"`

	Phases Phases `json:"phases_ms"`
	Usage  Usage  `json:"usage"`
	// HostUsage is the whole VM's, up to the end of the run. Sealed output has none.
	HostUsage host.Usage `json:"host_usage,omitzero"`

	phase *int64 // the one being timed
	since time.Time
}

// A Release is a broker's record, as it was signed and as it reads.
type Release struct {
	wire.SignedRecord
	Record *wire.Record `json:"record"`
}

// Phases gives the milliseconds that each step took.
type Phases struct {
	Describe int64 `json:"describe"`
	Launch   int64 `json:"launch"`
	Attest   int64 `json:"attest"`
	Verify   int64 `json:"verify"`
	Release  int64 `json:"release"`
	Execute  int64 `json:"execute"`
	Account  int64 `json:"account"`
}

// Usage is what the workload used, and what passed in and out.
type Usage struct {
	CPUMillis   int64 `json:"cpu_ms"`
	PeakMemory  int64 `json:"peak_memory_bytes"`
	InputBytes  int64 `json:"input_bytes"`
	OutputBytes int64 `json:"output_bytes"`
	StdoutBytes int64 `json:"stdout_bytes"`
	StderrBytes int64 `json:"stderr_bytes"`
}

// ErrIncomplete means that a run is over and has delivered all that it could, and that
// this was not everything: an entry of /out was left out, or a stream could not be written.
var ErrIncomplete = errors.New("not all output was delivered")

// A RefusedError means that the owner, the broker or the agent found a check to fail.
type RefusedError struct {
	// Checks are those that failed. The agent's refusals have none.
	Checks []attest.Check
	// NothingSent says that the guest got no command, input or secret.
	NothingSent bool
	Err         error
}

func (e *RefusedError) Error() string { return e.Err.Error() }

func (e *RefusedError) Unwrap() error { return e.Err }

// asRefusal marks err as a refusal if a policy, a broker or the agent made it one.
func asRefusal(err error, nothingSent bool) error {
	if refusal, ok := errors.AsType[*policies.Refusal](err); ok && refusal.Outage() != nil {
		return fmt.Errorf("could not judge the guest: %w; try again later", refusal.Outage())
	} else if ok {
		return &RefusedError{Checks: refusal.Checks, NothingSent: nothingSent, Err: err}
	}
	if e, ok := errors.AsType[*keys.Error](err); ok && slices.Contains([]keys.Code{keys.Refused, keys.Unauthenticated, keys.Forbidden, keys.NotFound}, e.Code) {
		return &RefusedError{Checks: e.Checks, NothingSent: nothingSent, Err: err}
	}
	if failure, ok := errors.AsType[*wire.Failure](err); ok && failure.Refused {
		return &RefusedError{NothingSent: nothingSent, Err: err}
	}
	return err
}

func newResult(job Job) *Result {
	return &Result{Version: ResultVersion, Platform: job.Platform, Simulated: job.Platform.Simulated(), Confidential: job.Platform.Confidential()}
}

// begin ends the phase being timed, and starts another unless next is nil.
func (r *Result) begin(next *int64) {
	now := time.Now()
	if r.phase != nil {
		*r.phase = now.Sub(r.since).Milliseconds()
	}
	r.phase, r.since = next, now
}

func (r *Result) finish(err error) {
	r.begin(nil)
	if errors.Is(err, ErrIncomplete) {
		// A workload's own failure is the first thing to know.
		if r.Detail = err.Error(); r.succeeded() {
			if r.Outcome, r.ExitStatus = Incomplete, exitStatuses[Failed]; errors.Is(err, syscall.EPIPE) {
				r.ExitStatus = statusBrokenPipe
			}
		}
	} else if err != nil {
		r.Outcome, r.Detail = Failed, err.Error()
		if _, ok := errors.AsType[*RefusedError](err); ok {
			r.Outcome = Refused
		} else if errors.Is(err, context.Canceled) {
			r.Outcome = Canceled
		} else if f, ok := errors.AsType[*wire.Failure](err); ok && (f.Outcome == wire.NotFound || f.Outcome == wire.CannotExecute) {
			r.Outcome = Outcome(f.Outcome)
		}
	}
	if status, ok := exitStatuses[r.Outcome]; ok {
		r.ExitStatus = status
	}
}

// statusBrokenPipe is what a shell gives a process that SIGPIPE has ended.
const statusBrokenPipe = 141

// succeeded reports whether the outcome so far would exit 0.
func (r *Result) succeeded() bool { return r.ExitStatus == 0 && exitStatuses[r.Outcome] == 0 }

// shortfall returns ErrIncomplete if a stream was not written, or if the run would
// otherwise pass for a success although output is missing.
func (r *Result) shortfall(stream error) error {
	switch {
	case errors.Is(stream, ErrIncomplete):
		return stream
	case stream != nil:
		return fmt.Errorf("%w: %w", ErrIncomplete, stream)
	case !r.succeeded():
		return nil
	case r.OutputWithheld:
		return fmt.Errorf("%w: %s", ErrIncomplete, r.Detail)
	case len(r.LeftOut) > 0:
		return fmt.Errorf("%w: the rest of /out is saved", ErrIncomplete)
	}
	return nil
}

// recordExit turns the agent's word into the run's outcome.
func (r *Result) recordExit(exit wire.Exit, limits manifest.Limits) error {
	r.Outcome, r.Usage.CPUMillis, r.Usage.PeakMemory = Outcome(exit.Outcome), exit.CPUMicros/1000, exit.PeakMemory
	r.Activity = exit.Activity
	switch exit.Outcome {
	case wire.Exited:
		r.ExitStatus = int(exit.Code)
	case wire.Signaled:
		r.ExitStatus = 128 + int(exit.Code&0x7f)
		r.Detail = fmt.Sprintf("the workload was ended by signal %d (%v)", exit.Code, syscall.Signal(exit.Code))
		if exit.Detail != "" {
			r.Detail += fmt.Sprintf(": %.500s", exit.Detail)
		}
	case wire.TimedOut:
		r.Detail = fmt.Sprintf("the workload timed out after %v", time.Duration(limits.TimeoutMS)*time.Millisecond)
	case wire.OutOfMemory:
		if r.Detail = "the workload ran out of memory: raise --memory"; limits.Scratch() == 0 {
			r.Detail = "the workload ran out of memory, which also holds the files that it writes: raise --memory"
		}
	case wire.CPULimit:
		r.Detail = fmt.Sprintf("the workload used up its %v of CPU time: raise --cpu-time", time.Duration(limits.CPUTimeMS)*time.Millisecond)
	case wire.ProcessLimit:
		r.Detail = fmt.Sprintf("the workload tried to have more than %d processes and threads: raise --pids", limits.PIDs)
	case wire.Expired:
		r.Detail = "the workload was ended because its --ttl expired"
	case wire.Finished:
	case wire.OutcomeWithheld:
		r.Detail = "the output is sealed, and so is whether the job succeeded, since its policy lets you vary an input"
	case wire.OutputLimit:
		if r.Detail = "the workload's output is larger than its disk: raise --disk"; limits.Output > 0 {
			r.Detail = "the workload's output passed its limit: raise --max-output or --disk"
		}
	case wire.OutcomeSealed:
		if r.ExitStatus = int(min(exit.Code, 1)); r.ExitStatus != 0 {
			r.Detail = "the workload failed, or some of its output was left out: the sealed output says how it ended"
		}
	case wire.NotFound, wire.CannotExecute:
		r.Detail = fmt.Sprintf("%.1000s", exit.Detail)
	default:
		return fmt.Errorf("the guest reports an unknown outcome, %.40q", exit.Outcome)
	}
	if r.OutputWithheld = exit.Withheld; exit.Withheld {
		r.Detail = strings.TrimSpace(r.Detail + "\nits stdout, stderr and /out are withheld: a secret's policy names this command, which must exit 0 and get no signal")
	}
	return nil
}
