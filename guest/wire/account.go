package wire

import (
	"crypto/ed25519"
	"encoding/json"
	"errors"
	"reflect"

	"github.com/cloister/cloister/attest/manifest"
)

// A ReceiptRequest is what an owner adds to a receipt.
type ReceiptRequest struct{}

// A Statement is what the agent vouches for when a run is over.
type Statement struct {
	Manifest manifest.Bytes32 `json:"manifest"`
	Exit     Exit             `json:"exit"`
	// Output is the digest of /out, if that was sent.
	Output string `json:"output,omitempty"`
}

// An Account is a Statement, signed by the attested key.
type Account struct {
	Statement []byte `json:"statement"`
	Signature []byte `json:"signature"`
}

const accountLabel = "cloister account v1"

// Sign makes an Account of s.
func (s Statement) Sign(key ed25519.PrivateKey) (*Account, error) {
	body, err := json.Marshal(s)
	if err != nil {
		return nil, err
	}
	return &Account{Statement: body, Signature: ed25519.Sign(key, labelled(accountLabel, body))}, nil
}

// Check returns an error unless guest signed exactly want.
func (a *Account) Check(guest Keys, want Statement) error {
	if !ed25519.Verify(guest.Signing[:], labelled(accountLabel, a.Statement), a.Signature) {
		return errors.New("the account of the run is not signed by the attested key")
	}
	var got Statement
	if err := json.Unmarshal(a.Statement, &got); err != nil {
		return err
	}
	if !reflect.DeepEqual(got, want) {
		return errors.New("the signed account of the run differs from what was received")
	}
	return nil
}
