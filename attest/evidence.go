package attest

import (
	"errors"
	"slices"
)

// MaxSize is the largest input, in bytes, that Decode, Parse and Attach take.
const MaxSize = 4 << 20

// These bound the number of items in one input, and so the work that it can ask
// for. Evidence comes from a hostile party, and attachments from the reviewer.
const (
	maxCarried  = 64
	maxAttached = 1024
)

// ErrUnrecognized is wrapped by Decode and Parse when the input holds no evidence,
// and by Attach when it holds nothing of use.
var ErrUnrecognized = errors.New("unrecognized content")

// A format is one kind of signed statement.
type format struct {
	// parse reads the statement that b starts with. It returns nil if b is of another format.
	parse func(b []byte) (part, error)
}

// formats are in the order in which they are tried.
var formats = []*format{tdxFormat, snpFormat, tpmFormat}

// A part is one signed statement: a report or a quote.
type part interface {
	format() *format
	raw() []byte
	// simulated reports whether the signed bytes say that software made them.
	simulated() bool
	claims(with *companions) Claims
	// verify makes its checks, sets r.Claims, and says whether the part is authentic.
	verify(r *run) bool
}

// parsePart reads the statement that b starts with, or returns nil.
func parsePart(b []byte) (part, error) {
	for _, f := range formats {
		if p, err := f.parse(b); p != nil || err != nil {
			return p, err
		}
	}
	return nil, nil
}

// Evidence is one or more signed parts, with whatever came with them. Once nothing
// more is being attached, it is safe for concurrent use.
type Evidence struct {
	parts   []part
	form    string
	ignored int
	with    companions
	// attached is the part of with that the caller supplied, and not the evidence's host.
	attached companions
}

// Platform is the platform that the evidence claims to come from. A simulated
// one is declared inside the signed bytes.
func (e *Evidence) Platform() Platform {
	return findPlatform(func(p platformEntry) bool {
		return slices.EqualFunc(p.formats, e.parts, func(f *format, p part) bool { return p.format() == f }) &&
			(p.simulates != "") == e.parts[0].simulated() &&
			(len(e.parts) == 1 || p.vouchedKey(e.parts[0], &e.with) != nil)
	}).name
}

// Claims returns what the evidence says, unverified.
func (e *Evidence) Claims() (all Claims) {
	for i, p := range e.parts {
		if i == 0 {
			all = p.claims(&e.with)
		} else {
			all = all.plus(p.claims(&e.with))
		}
	}
	return all
}

// Bytes returns the bare reports and quotes, without wrapper or padding. ECDSA
// signatures are malleable, so their digest is no defence against replay.
func (e *Evidence) Bytes() (all []byte) {
	for _, p := range e.parts {
		all = append(all, p.raw()...)
	}
	return all
}

// Form describes how the evidence was saved, for a person: "raw binary", or
// "JSON, base64, with a certificate table".
func (e *Evidence) Form() string { return e.form }

// Ignored counts the bytes after the report or quote that are neither padding
// nor collateral. No signature covers them, and no check reads them.
func (e *Evidence) Ignored() int { return e.ignored }
