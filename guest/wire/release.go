package wire

import (
	"crypto/ed25519"
	"crypto/hpke"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/cloister/cloister/attest/manifest"
)

// A Release carries secrets from a broker to one guest. The owner, who passes it
// on, can neither read nor change it.
type Release struct {
	// Sealed is a JSON list of Grant, under HPKE.
	Sealed    []byte `json:"sealed"`
	Signature []byte `json:"signature"`
	// Record may be shown to anyone.
	Record SignedRecord `json:"record,omitzero"`
}

// A Grant is one released secret, with the only use that the agent may make of it.
type Grant struct {
	Name     string           `json:"name"`
	Delivery Delivery         `json:"delivery"`
	Secret   manifest.Opening `json:"secret"`
}

// A Delivery is a way to use a secret: AsFile, AsInputKey, or "header:" and the one
// host to which the agent may send it.
type Delivery string

// AsFile delivers a secret as a file in /run/secrets.
const AsFile Delivery = "file"

// AsInputKey delivers the file key of the manifest's input with that index, which
// only the agent sees.
func AsInputKey(index int) Delivery { return Delivery(fmt.Sprint("input:", index)) }

// NewEncryptionKey makes the key that an agent attests and then opens releases with.
func NewEncryptionKey() (hpke.PrivateKey, error) { return hpke.MLKEM768X25519().GenerateKey() }

// SealRelease encrypts grants to guest and signs them, for one manifest and nonce.
func SealRelease(broker ed25519.PrivateKey, digest, nonce manifest.Bytes32, guest Keys, grants []Grant) (*Release, error) {
	recipient, err := hpke.MLKEM768X25519().NewPublicKey(guest.Encryption)
	if err != nil {
		return nil, fmt.Errorf("guest's encryption key: %w", err)
	}
	plain, err := json.Marshal(grants)
	if err != nil {
		return nil, err
	}
	c := Challenge{Broker: manifest.Bytes32(broker.Public().(ed25519.PublicKey)), Nonce: nonce}
	terms := releaseTerms(digest, c, guest.Encryption)
	sealed, err := hpke.Seal(recipient, hpke.HKDFSHA256(), hpke.AES256GCM(), terms, plain)
	if err != nil {
		return nil, err
	}
	return &Release{Sealed: sealed, Signature: ed25519.Sign(broker, append(terms, sealed...))}, nil
}

// Open returns the grants if c.Broker signed them for this manifest, nonce and key.
func (r *Release) Open(digest manifest.Bytes32, c Challenge, key hpke.PrivateKey) ([]Grant, error) {
	terms := releaseTerms(digest, c, key.PublicKey().Bytes())
	if !ed25519.Verify(c.Broker[:], append(terms, r.Sealed...), r.Signature) {
		return nil, errors.New("release is not signed by the manifest's broker for this guest and nonce")
	}
	plain, err := hpke.Open(key, hpke.HKDFSHA256(), hpke.AES256GCM(), terms, r.Sealed)
	if err != nil {
		return nil, fmt.Errorf("release does not decrypt: %w", err)
	}
	var grants []Grant
	if err := json.Unmarshal(plain, &grants); err != nil {
		// The decoder's own message may quote a secret.
		return nil, errors.New("release is malformed")
	}
	return grants, nil
}

// releaseTerms is HPKE's info as well as the start of what is signed, so that
// another broker cannot sign this ciphertext as its own.
func releaseTerms(digest manifest.Bytes32, c Challenge, recipient []byte) []byte {
	return labelled("cloister release v1", digest[:], c.Broker[:], c.Nonce[:], recipient)
}
