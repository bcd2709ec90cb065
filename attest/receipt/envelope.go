package receipt

import (
	"bytes"
	"crypto/ed25519"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"

	"github.com/cloister/cloister/attest/manifest"
)

// MaxSize bounds a receipt, and a disclosure file, in bytes.
const MaxSize = 32 << 20

const (
	payloadType   = "application/vnd.in-toto+json"
	statementType = "https://in-toto.io/Statement/v1"
	// A field may be added within a version only if to ignore it is safe.
	predicateType = "https://github.com/cloister/cloister/receipt/v1"
)

// ErrOtherType is wrapped by Open for a well-signed statement of another kind or
// of a later version.
var ErrOtherType = errors.New("not a receipt that this version of Cloister reads")

// An envelope is DSSE's. Its members are in the order that sorting gives them.
type envelope struct {
	Payload     []byte       `json:"payload"`
	PayloadType string       `json:"payloadType"`
	Signatures  [1]signature `json:"signatures"`
}

type signature struct {
	// KeyID is the Ed25519 key itself.
	KeyID manifest.Bytes32 `json:"keyid"`
	Sig   []byte           `json:"sig"`
}

type statement[P Receipt | json.RawMessage] struct {
	Type          string    `json:"_type"`
	Subject       []subject `json:"subject"`
	PredicateType string    `json:"predicateType"`
	Predicate     P         `json:"predicate"`
}

type subject struct {
	Name   string            `json:"name"`
	Digest map[string]string `json:"digest"`
}

// SealedName is that of the file of sealed output, and of its in-toto subject.
const SealedName = "output.tar.age"

func (r *Receipt) subjects() []subject {
	list := []subject{{"manifest", map[string]string{"sha256": manifest.Digest(r.Manifest).String()}}}
	if r.Sealed.File != (manifest.Bytes32{}) {
		return append(list, subject{SealedName, map[string]string{"sha256": r.Sealed.File.String()}})
	} else if r.Output != (manifest.Commitment{}) {
		return append(list, subject{"out", map[string]string{"cloisterCommitmentV1": r.Output.String()}})
	}
	return list
}

// signed is DSSE's pre-authentication encoding.
func signed(payload []byte) []byte {
	return append(fmt.Appendf(nil, "DSSEv1 %d %s %d ", len(payloadType), payloadType, len(payload)), payload...)
}

// Sign returns the envelope's JSON.
func (r *Receipt) Sign(key ed25519.PrivateKey) ([]byte, error) {
	var buf bytes.Buffer
	enc := json.NewEncoder(&buf)
	enc.SetEscapeHTML(false) // which would change the manifest's digest
	if err := enc.Encode(statement[Receipt]{statementType, r.subjects(), predicateType, *r}); err != nil {
		return nil, err
	}
	payload := bytes.TrimSpace(buf.Bytes())
	s := signature{manifest.Bytes32(key.Public().(ed25519.PublicKey)), ed25519.Sign(key, signed(payload))}
	return json.Marshal(envelope{payload, payloadType, [1]signature{s}})
}

// isAllOf reports whether data has e's members, spelled as e spells them, and no
// other. One that is repeated would make it longer.
func (e envelope) isAllOf(data []byte) bool {
	var compact bytes.Buffer
	var members any
	want, err := json.Marshal(e)
	if err != nil || json.Compact(&compact, data) != nil || compact.Len() != len(want) || json.Unmarshal(data, &members) != nil {
		return false
	}
	sorted, err := json.Marshal(members)
	return err == nil && bytes.Equal(sorted, want)
}

// Open returns the receipt in an envelope, and the key that signed it. White
// space and order aside, the envelope must be as Sign wrote it: nothing unsigned
// can ride along, and no two readers can see different payloads.
func Open(data []byte) (*Receipt, manifest.Bytes32, error) {
	var e envelope
	if err := json.Unmarshal(data, &e); err != nil {
		return nil, manifest.Bytes32{}, fmt.Errorf("the envelope's JSON is damaged: %w", err)
	}
	key := e.Signatures[0].KeyID
	if !e.isAllOf(data) || e.PayloadType != payloadType {
		return nil, key, errors.New("the envelope is not as an agent writes it")
	}
	if !ed25519.Verify(key[:], signed(e.Payload), e.Signatures[0].Sig) {
		return nil, key, errors.New("the signature does not match the statement")
	}
	var s statement[json.RawMessage]
	if err := json.Unmarshal(e.Payload, &s); err != nil {
		return nil, key, fmt.Errorf("the statement is malformed: %w", err)
	}
	if s.Type != statementType || s.PredicateType != predicateType {
		return nil, key, fmt.Errorf("%w: its type is %.100q", ErrOtherType, s.PredicateType)
	}
	r := new(Receipt)
	if err := json.Unmarshal(s.Predicate, r); err != nil {
		return nil, key, fmt.Errorf("the statement is malformed: %w", err)
	}
	if !reflect.DeepEqual(s.Subject, r.subjects()) {
		return nil, key, errors.New("the statement's subjects are not those of its predicate")
	}
	return r, key, nil
}
