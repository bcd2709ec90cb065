package wire

import (
	"crypto/ed25519"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/cloister/cloister/attest/manifest"
)

// RecordVersion is the format that SignRecord writes. Fields may be added within it.
const RecordVersion = 1

const recordLabel = "cloister release record v1"

// A Record is a broker's word that it made a release, and when. It holds no secret.
type Record struct {
	Version int              `json:"version"`
	Broker  manifest.Bytes32 `json:"broker"`
	Tenant  string           `json:"tenant"`
	// Time is by the broker's clock.
	Time     time.Time        `json:"time"`
	Manifest manifest.Bytes32 `json:"manifest"`
	Nonce    manifest.Bytes32 `json:"nonce"`
	// Guest is the attested key that signs the Account.
	Guest     manifest.Bytes32 `json:"guest"`
	Platform  string           `json:"platform"`
	Simulated bool             `json:"simulated"`
	Secrets   []Released       `json:"secrets"`
	// PinnedCommand says that a policy of Secrets names the command. Its author
	// approved what that leaves at its end, and not what it has half way.
	PinnedCommand bool `json:"pinned_command,omitempty"`
	// VariedInput says that a policy of Secrets restricts the job and yet lets its owner
	// vary something. Each outcome would answer a question about the secrets.
	VariedInput bool `json:"varied_input,omitempty"`
	// FixedAttributes says that a policy of Secrets restricts the job. Its owner could
	// steer approved code by the modes and times of inputs, so the agent sets fixed ones.
	FixedAttributes bool `json:"fixed_attributes,omitempty"`
	// LogIndex and LogLeaf are the place and the hash of its entry in the tenant's log.
	LogIndex uint64           `json:"log_index"`
	LogLeaf  manifest.Bytes32 `json:"log_leaf"`
}

// Released names one version of a secret.
type Released struct {
	Name    string `json:"name"`
	Version int    `json:"version,omitempty"`
	// Policy is "sha256:" and the digest of the policy's file.
	Policy string `json:"policy,omitempty"`
	// Kind is "sealing", "identity", or empty for a value that was released as it is.
	Kind string `json:"kind,omitempty"`
	// Header is the SHA-256 of the age header whose file key a sealing key gave.
	Header manifest.Bytes32 `json:"header,omitzero"`
	// Inherited marks one that was not released again, but whose policy let a checkpoint be restored.
	Inherited bool `json:"inherited,omitempty"`
}

// A SignedRecord keeps a Record's JSON as it was signed.
type SignedRecord struct {
	Payload   []byte `json:"payload"`
	Signature []byte `json:"signature"`
}

// SignRecord fills in r's version and broker, and signs it.
func SignRecord(broker ed25519.PrivateKey, r Record) (SignedRecord, error) {
	r.Version, r.Broker = RecordVersion, manifest.Bytes32(broker.Public().(ed25519.PublicKey))
	payload, err := json.Marshal(r)
	if err != nil {
		return SignedRecord{}, err
	}
	return SignedRecord{payload, ed25519.Sign(broker, labelled(recordLabel, payload))}, nil
}

// Open returns the record if broker signed it.
func (s SignedRecord) Open(broker manifest.Bytes32) (*Record, error) {
	if !ed25519.Verify(broker[:], labelled(recordLabel, s.Payload), s.Signature) {
		return nil, errors.New("release record is not signed by the broker")
	}
	r := new(Record)
	if err := json.Unmarshal(s.Payload, r); err != nil {
		return nil, fmt.Errorf("malformed release record: %w", err)
	}
	if r.Version != RecordVersion {
		return nil, fmt.Errorf("release record has version %d, and this program reads version %d", r.Version, RecordVersion)
	}
	return r, nil
}

// OpenFor returns the record if c.Broker signed it for this manifest, nonce and guest.
func (s SignedRecord) OpenFor(digest manifest.Bytes32, c Challenge, guest Keys) (*Record, error) {
	r, err := s.Open(c.Broker)
	if err == nil && (r.Manifest != digest || r.Nonce != c.Nonce || r.Guest != guest.Signing) {
		return nil, errors.New("the broker's record is that of another release")
	}
	return r, err
}
