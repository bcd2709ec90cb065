package wire

import "github.com/cloister/cloister/attest/activity"

// An Outcome says how a workload ended.
type Outcome string

// The outcomes.
const (
	Exited        Outcome = "exited"
	Signaled      Outcome = "signaled"
	TimedOut      Outcome = "timed_out"
	OutOfMemory   Outcome = "out_of_memory"
	OutputLimit   Outcome = "output_limit"
	CPULimit      Outcome = "cpu_limit"
	ProcessLimit  Outcome = "process_limit"
	NotFound      Outcome = "not_found"
	CannotExecute Outcome = "cannot_execute"
	// Expired says that an Expiry ended the workload.
	Expired Outcome = "expired"
)

// Exit says that the workload and all that it started are gone.
type Exit struct {
	Outcome Outcome `json:"outcome"`
	// Code is the status for Exited, and the signal for Signaled.
	Code uint8 `json:"code"`
	// Detail says why the command did not start, or where its signal came from.
	Detail string `json:"detail,omitempty"`
	// HasOutput says that /out is not empty.
	HasOutput bool `json:"has_output"`
	// Withheld says that an approved job failed, so its streams and /out were dropped.
	Withheld bool `json:"withheld,omitempty"`
	// LeftOut says that /out has entries that cannot be carried.
	LeftOut bool `json:"left_out,omitempty"`
	// ChangedInputs has the index of each of the manifest's inputs that was changed in a sandbox.
	ChangedInputs []int        `json:"changed_inputs,omitempty"`
	CPUMicros     int64        `json:"cpu_us"`
	PeakMemory    int64        `json:"peak_memory"`
	Activity      activity.Log `json:"activity,omitzero"`
}
