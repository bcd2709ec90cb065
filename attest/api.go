// Package attest verifies attestation evidence.
package attest

import (
	"context"
	"crypto/x509"
	"errors"
	"time"
)

// MaxSize is the largest input, in bytes, that Parse and Attach take.
const MaxSize = 4 << 20

// Evidence is a report or quote with whatever came with it.
type Evidence struct{}

// Parse reads evidence in any of the forms in which it is commonly saved.
func Parse(data []byte) (*Evidence, error) { return nil, errors.ErrUnsupported }

// Attach adds a companion file, recognised by content.
func (e *Evidence) Attach(data []byte) error { return errors.ErrUnsupported }

// AttachDir attaches every file of dir that it recognises.
func (e *Evidence) AttachDir(dir string) error { return errors.ErrUnsupported }

// Platform is the platform that the evidence claims to come from.
func (e *Evidence) Platform() Platform { return "" }

// Claims returns what the evidence says, unverified.
func (e *Evidence) Claims() Claims { return Claims{} }

// Bytes returns the bare report or quote, without wrapper or padding.
func (e *Evidence) Bytes() []byte { return nil }

// Form describes how the evidence was saved, for a person.
func (e *Evidence) Form() string { return "" }

// A Source supplies collateral; see package collateral.
type Source interface {
	Fetch(ctx context.Context, r Request) ([][]byte, error)
}

// A Request names one piece of collateral.
type Request struct{}

// A Verifier checks evidence. The zero value is ready and never uses the network.
type Verifier struct {
	SimRoots []*x509.Certificate
	TPMRoots []*x509.Certificate
	Source   Source
	Now      func() time.Time
}

// Verify checks e.
func (v *Verifier) Verify(ctx context.Context, e *Evidence) (*Result, error) {
	return nil, errors.ErrUnsupported
}
