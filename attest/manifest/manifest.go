// Package manifest defines the description of one run: everything that can
// influence it, in one canonical encoding with one digest. The hardware binds
// that digest to the VM at launch.
package manifest

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
)

// Version is the format that Encode writes.
const Version = 1

// MaxSize bounds an encoded manifest.
const MaxSize = 4 << 20

// A Manifest describes one run. The zero value of every optional field is its
// default and is left out of the encoding. A later field must follow that rule,
// so that stored manifests keep their digests.
type Manifest struct {
	Version int   `json:"version"`
	Image   Image `json:"image"`
	// Arguments commits to the command, which follows the image's Entrypoint. Its first
	// word is hidden too, since that is an argument of the Entrypoint. A stored manifest
	// may have Command, in the clear, instead. Neither means the image's Cmd.
	// Read either with OpenCommand.
	Arguments Commitment `json:"arguments,omitzero"`
	Command   []string   `json:"command,omitempty"`
	// SkipEntrypoint runs the command alone.
	SkipEntrypoint bool `json:"skip_entrypoint,omitempty"`
	// Env is added to the image's environment. It is sorted by name.
	Env []Variable `json:"env,omitempty"`
	// WorkDir is absolute. Empty means the image's, or else /sandbox.
	WorkDir string  `json:"workdir,omitempty"`
	Inputs  []Input `json:"inputs,omitempty"`
	Limits  Limits  `json:"limits"`
	// Writable lists folders of the image that the workload may change, in order.
	Writable []string `json:"writable,omitempty"`
	// Egress lists where the workload may connect. Empty means nowhere.
	Egress  []Egress `json:"egress,omitempty"`
	Network Network  `json:"network,omitzero"`
	// Secrets is sorted by name.
	Secrets []Secret `json:"secrets,omitempty"`
	// Recipients are the age keys to which all output is sealed.
	Recipients []string `json:"recipients,omitempty"`
	// Labels are the owner's notes. The workload never sees them.
	Labels map[string]string `json:"labels,omitempty"`
	// Interactive says that the owner may send more than is committed to here.
	Interactive bool `json:"interactive,omitempty"`
	// Terminal gives the workload a pseudo-terminal. It requires Interactive.
	Terminal bool `json:"terminal,omitempty"`
	// Restore is set if the workload's files come from a checkpoint. It requires Interactive.
	Restore Restore `json:"restore,omitzero"`
	// Owner is the Ed25519 key of the only party that the agent obeys.
	Owner Bytes32 `json:"owner"`
	// Nonce makes the digest unique, and useless for guessing the rest.
	Nonce Bytes32 `json:"nonce"`
}

// An Image names a root disk. RootHash also covers the image's Env, Entrypoint,
// Cmd, WorkingDir and User, which are stored on the disk.
type Image struct {
	RootHash Bytes32 `json:"root_hash"`
	// Blocks counts the 4096-byte blocks that precede the hash tree.
	Blocks uint64 `json:"blocks"`
	// Name and Digest are only the owner's claim of where the disk came from.
	Name   string `json:"name,omitempty"`
	Digest string `json:"digest,omitempty"`
}

// A Variable is one environment variable.
type Variable struct {
	Name  string     `json:"name"`
	Value Commitment `json:"value"`
}

// Encode validates m and returns its canonical encoding: JSON with no white
// space, members in the order of the fields above and labels sorted.
func (m *Manifest) Encode() ([]byte, error) {
	if err := m.validate(); err != nil {
		return nil, err
	}
	var buf bytes.Buffer
	enc := json.NewEncoder(&buf)
	enc.SetEscapeHTML(false)
	if err := enc.Encode(m.withoutEmptyParts()); err != nil {
		return nil, err
	}
	data := bytes.TrimSuffix(buf.Bytes(), []byte("\n"))
	if len(data) > MaxSize {
		return nil, errTooLarge
	}
	return data, nil
}

// withoutEmptyParts is for a valid m. JSON leaves out a part only if it is zero, and
// one that holds an empty list is not: it would be a second way to say nothing.
func (m Manifest) withoutEmptyParts() Manifest {
	n := &m.Network
	if len(n.Roots) == 0 {
		n.Roots = nil
	}
	if len(n.Credentials) == 0 {
		n.Credentials = nil
	}
	for _, index := range []*Index{&n.Packages.Pip, &n.Packages.NPM} {
		if index.URL == "" {
			*index = Index{}
		}
	}
	if !m.Restores() {
		m.Restore = Restore{}
	}
	return m
}

var errTooLarge = fmt.Errorf("manifest is larger than %d MiB", MaxSize>>20)

// Parse accepts only what Encode writes. Two parties that agree on a digest
// therefore agree on every field, and a field unknown here is never ignored.
func Parse(data []byte) (*Manifest, error) {
	if len(data) > MaxSize {
		return nil, errTooLarge
	}
	m := new(Manifest)
	if err := json.Unmarshal(data, m); err != nil {
		return nil, fmt.Errorf("malformed manifest: %w", err)
	}
	again, err := m.Encode()
	if err != nil {
		return nil, err
	}
	if !bytes.Equal(again, data) {
		return nil, errors.New("manifest is not canonical, or has a field that this version does not know")
	}
	return m, nil
}

// Digest names an encoded manifest. It is what HOST_DATA holds.
func Digest(encoded []byte) Bytes32 { return sha256.Sum256(encoded) }
