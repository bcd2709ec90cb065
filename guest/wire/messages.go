package wire

import (
	"time"

	"github.com/cloister/cloister/attest/manifest"
)

// Failure is the agent's last word when it cannot or will not go on.
type Failure struct {
	Message string `json:"message"`
	// Refused means that a check failed, rather than an operation.
	Refused bool `json:"refused,omitempty"`
	// OverLimit answers a Finish whose /out does not fit. The sandbox goes on.
	OverLimit bool `json:"over_limit,omitempty"`
	// Outcome is NotFound or CannotExecute for a command that nobody was to wait for,
	// and Expired or Finished for a request that a sandbox no longer takes.
	Outcome Outcome `json:"outcome,omitempty"`
}

func (f *Failure) Error() string { return f.Message }

// OwnerVersion is that of the exchanges between agent and owner.
const OwnerVersion = 2

// Hello is the agent's first word to an owner.
type Hello struct {
	Version int  `json:"version"`
	Keys    Keys `json:"keys"`
	// Evidence is a report or quote whose report data is Keys.BindChannel.
	Evidence []byte `json:"evidence"`
}

// Job tells the agent what the digest in its report stands for.
type Job struct {
	Manifest []byte `json:"manifest"`
	// Disclosure opens the command, inputs and environment. Secrets come by Release.
	Disclosure manifest.Disclosure `json:"disclosure"`
	Mode       Mode                `json:"mode,omitempty"`
	WantOutput bool                `json:"want_output"`
	// Receipt is set if the owner wants one.
	Receipt *ReceiptRequest `json:"receipt,omitempty"`
	// OwnerShare is the owner's part in the key of the checkpoint that the manifest names.
	OwnerShare manifest.Bytes32 `json:"owner_share,omitzero"`
	// Size is the terminal's, if the manifest asks for one.
	Size Resize `json:"size"`
	// Time is by the owner's clock. The agent judges certificates no earlier.
	Time time.Time `json:"time,omitzero"`
}

// A Mode says what a connection is for. The zero value runs the workload to its
// end, and no longer than the connection lasts.
type Mode string

// The other modes.
const (
	// Detach starts the workload and keeps its output.
	Detach Mode = "detach"
	// Sandbox serves Requests. The manifest must be interactive.
	Sandbox Mode = "sandbox"
	// Resume returns to a guest that an earlier connection has set going.
	Resume Mode = "resume"
)

// Challenge asks for evidence over a broker's nonce.
type Challenge struct {
	Broker manifest.Bytes32 `json:"broker"`
	Nonce  manifest.Bytes32 `json:"nonce"`
}

// Evidence answers a Challenge. Its report data is Keys.BindRelease.
type Evidence struct {
	Evidence []byte `json:"evidence"`
}

// Begin is the owner's word to start. An owner that has not sent it knows that nothing has run.
type Begin struct{}

// Started says that the inputs are in place and the workload is on its way.
type Started struct {
	// Main is set, by a sandbox, once the command that it was started with has failed.
	// For an exit or a signal, Detail is the end of its stderr.
	Main *Exit `json:"main,omitempty"`
}

// Signal asks that the workload be sent a signal, by its number on Linux.
type Signal struct {
	Number uint8 `json:"number"`
}

// CloseStream says that nobody reads Stdout or Stderr any more. The workload's next
// write to it fails, as it would in a pipeline.
type CloseStream struct {
	Stream Type `json:"stream"`
}

// Expiry gives a VM that outlives its owner's connection the time after which its
// workload is ended. The VM then ends too, unless it has output to be collected.
type Expiry struct {
	// AfterMS is zero for never.
	AfterMS int64 `json:"after_ms"`
}

// Resize gives the size of the terminal.
type Resize struct {
	Rows    uint16 `json:"rows"`
	Columns uint16 `json:"columns"`
}

func (*Failure) frameType() Type     { return typeFailure }
func (*Ready) frameType() Type       { return typeReady }
func (*Hello) frameType() Type       { return typeHello }
func (*Job) frameType() Type         { return typeJob }
func (*Challenge) frameType() Type   { return typeChallenge }
func (*Evidence) frameType() Type    { return typeEvidence }
func (*Release) frameType() Type     { return typeRelease }
func (*Begin) frameType() Type       { return typeBegin }
func (*Started) frameType() Type     { return typeStarted }
func (*Signal) frameType() Type      { return typeSignal }
func (*Resize) frameType() Type      { return typeResize }
func (*CloseStream) frameType() Type { return typeCloseStream }
func (*Expiry) frameType() Type      { return typeExpiry }
func (*Exit) frameType() Type        { return typeExit }
func (*Account) frameType() Type     { return typeAccount }
