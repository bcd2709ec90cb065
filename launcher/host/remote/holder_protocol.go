package remote

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"time"

	"github.com/cloister/cloister/launcher/host"
)

// A holder is the process that has one VM for a server. Each connection to its socket
// carries one holderRequest and one holderAnswer, as JSON after a length of four bytes.
//
// A server adopts the holders of earlier releases, so all in this file is a stored
// format. A holder ignores fields that it does not know, and refuses such an operation.
const holderVersion = 1

type holderOperation string

const (
	// opLaunch comes first, from the holder's own release. It is answered after the
	// boot, and then goes on as opAttach.
	opLaunch holderOperation = "launch"
	// opAttach says that the VM has a server for as long as the connection lasts. It is
	// answered when the VM has ended, and closed when the host has its memory back.
	opAttach holderOperation = "attach"
	// After the answer to opDial, the connection is one to the agent.
	opDial   holderOperation = "dial"
	opStatus holderOperation = "status"
	opOutput holderOperation = "output"
	opState  holderOperation = "state"
	opKeep   holderOperation = "keep"
	// opRevive starts the private runner again, and is answered when that listens.
	opRevive holderOperation = "revive"
	// opEnd is answered when the VM has ended.
	opEnd holderOperation = "end"
)

type holderRequest struct {
	// Secret is that of the holders' folder. A VMM that must reach one socket can reach
	// all of its user's, but cannot read the file.
	Secret    string          `json:"secret"`
	Operation holderOperation `json:"operation"`
	Spec      *host.Spec      `json:"spec,omitempty"`
	State     stateRequest    `json:"state,omitzero"`
	Record    *keptRecord     `json:"record,omitempty"`
}

type holderAnswer struct {
	Refusal *refusal   `json:"refusal,omitempty"`
	Booted  bootFacts  `json:"booted,omitzero"`
	State   host.State `json:"state,omitempty"`
	Usage   host.Usage `json:"usage,omitzero"`
	Output  string     `json:"output,omitempty"`
	// Ending says that End is about to be told.
	Ending bool     `json:"ending,omitempty"`
	End    *heldEnd `json:"end,omitempty"`
}

type bootFacts struct {
	VMM      string `json:"vmm"`
	Accel    string `json:"accel"`
	Restored bool   `json:"restored,omitempty"`
}

// A heldEnd is how a holder's VM ended.
type heldEnd struct {
	// Reason is an ending's word.
	Reason  string     `json:"reason"`
	Failure string     `json:"failure,omitempty"`
	Usage   host.Usage `json:"usage"`
}

// A keptRecord is all that a later server needs to adopt a VM. The holder writes it
// when the VM is kept and when it ends, and a server removes it.
type keptRecord struct {
	Version int `json:"version"`
	// Tenant is the name, and TenantID the id.
	Tenant   string        `json:"tenant"`
	TenantID string        `json:"tenant_id"`
	VM       string        `json:"vm"`
	Request  launchRequest `json:"request"`
	Booted   bootFacts     `json:"booted"`
	Began    time.Time     `json:"began"`
	Expires  time.Time     `json:"expires"`
	Warm     bool          `json:"warm,omitempty"`
	Waited   host.Usage    `json:"waited,omitzero"`
	End      *heldEnd      `json:"end,omitempty"`
}

func sendMessage[T holderRequest | holderAnswer](to io.Writer, message T) error {
	data, err := json.Marshal(message)
	if err == nil {
		_, err = to.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(data))), data...))
	}
	return err
}

// receiveMessage reads nothing beyond the message.
func receiveMessage[T holderRequest | holderAnswer](from io.Reader) (message T, _ error) {
	var size uint32
	if err := binary.Read(from, binary.BigEndian, &size); err != nil {
		return message, err
	} else if size > 2*maxMessage {
		return message, fmt.Errorf("a message of %d bytes is too long", size)
	}
	data := make([]byte, size)
	if _, err := io.ReadFull(from, data); err != nil {
		return message, err
	}
	err := json.Unmarshal(data, &message)
	return message, err
}
