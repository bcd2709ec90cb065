package wire

import (
	"time"

	"github.com/cloister/cloister/attest/manifest"
)

// In a sandbox, the owner's connection carries yamux once the agent has said
// Started. The owner opens a stream for each Request, which then goes on:
//
//	Exec     as a run does, from Started to Exit
//	Put      owner  a tree;  agent  Started, once that is in place
//	Get      agent  Started, then a tree
//	Forward  agent  Started, then both the connection's own bytes
//	Expiry   agent  Started
//	Cancel   agent  Started, or a Failure if the sandbox takes no more requests
//	Finish   as a run does, from Started on
//
// After Checkpoint the agent sends the ciphertext as Stdout, and then Checkpointed.

// MaxRequests bounds those that a sandbox has in progress, over all of its owner's connections.
const MaxRequests = 256

// Finished is the outcome of a sandbox, whose commands each have their own.
const Finished Outcome = "finished"

// A Request has exactly one of its fields down to Finish set.
type Request struct {
	Exec *Exec `json:"exec,omitempty"`
	// Put and Get are paths as the workload sees them.
	Put []byte `json:"put,omitempty"`
	Get []byte `json:"get,omitempty"`
	// Forward is a port on the workload's loopback.
	Forward uint16 `json:"forward,omitempty"`
	// Checkpoint is the owner's share in the key of a new checkpoint.
	Checkpoint *manifest.Bytes32 `json:"checkpoint,omitempty"`
	Expiry     *Expiry           `json:"expiry,omitempty"`
	// Cancel is the id of an earlier stream that the owner has closed and reads no more.
	Cancel uint32 `json:"cancel,omitempty"`
	// Finish ends every process, and asks for the account.
	Finish bool `json:"finish,omitempty"`
	// Name goes with Put, and is used if that is an existing folder.
	Name []byte `json:"name,omitempty"`
	// WantOutput goes with Finish, and so does Force, which takes what fits of /out.
	WantOutput bool `json:"want_output,omitempty"`
	Force      bool `json:"force,omitempty"`
	// Time is as in a Job, and goes with any request.
	Time time.Time `json:"time,omitzero"`
}

// Exec is a further command.
type Exec struct {
	Args []string `json:"args"`
	// Entrypoint makes this the command of a pooled run: it follows the image's
	// Entrypoint, leaves nothing running, and its outcome is the sandbox's. It needs
	// a manifest that has no command.
	Entrypoint bool `json:"entrypoint,omitempty"`
	// Env holds NAME=VALUE, and is added to the manifest's.
	Env [][]byte `json:"env,omitempty"`
	// Dir is relative to the manifest's.
	Dir       string `json:"dir,omitempty"`
	Stdin     bool   `json:"stdin,omitempty"`
	Terminal  bool   `json:"terminal,omitempty"`
	Size      Resize `json:"size,omitzero"`
	TimeoutMS int64  `json:"timeout_ms,omitempty"`
}

func (*Request) frameType() Type { return typeRequest }
