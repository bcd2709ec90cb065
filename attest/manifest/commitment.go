package manifest

import (
	"crypto/rand"
	"crypto/sha256"
)

// A Commitment fixes a value without showing it. The salt keeps a reader from
// confirming a guess.
type Commitment = Bytes32

// An Opening shows what a Commitment fixed.
type Opening struct {
	Salt  Bytes32 `json:"salt"`
	Value []byte  `json:"value"`
}

// NewOpening salts value afresh.
func NewOpening(value []byte) Opening {
	o := Opening{Value: value}
	_, _ = rand.Read(o.Salt[:]) // documented never to fail
	return o
}

// Commitment returns the commitment that o opens.
func (o Opening) Commitment() Commitment {
	h := sha256.New()
	h.Write([]byte("cloister commitment v1\x00"))
	h.Write(o.Salt[:])
	h.Write(o.Value)
	return Commitment(h.Sum(nil))
}

// A Disclosure holds the openings that the owner shows to one party.
type Disclosure map[Commitment]Opening

// Commit adds an opening for value to d and returns its commitment.
func (d Disclosure) Commit(value string) Commitment {
	o := NewOpening([]byte(value))
	c := o.Commitment()
	d[c] = o
	return c
}

// Open returns the value behind c. It reports false if d withholds the value
// or offers another, so d need not be trusted.
func (d Disclosure) Open(c Commitment) (string, bool) {
	o, ok := d[c]
	if !ok || o.Commitment() != c {
		return "", false
	}
	return string(o.Value), true
}
