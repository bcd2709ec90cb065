package attest

import (
	"context"
	"crypto"
	"crypto/x509"
	"errors"
	"slices"
	"time"

	"github.com/cloister/cloister/attest/internal/pki"
)

// A Verifier checks evidence. The zero value trusts AMD's and Intel's roots
// alone and never uses the network.
//
// It is safe for concurrent use, and must not be copied or changed once used.
// It remembers which certificates' signatures were good, so keep one for many
// calls. Dates and revocation are judged afresh on each.
type Verifier struct {
	// SimRoots are the roots of simulated evidence, as sim.Roots returns them.
	// They cannot vouch for evidence that does not declare itself simulated.
	SimRoots []*x509.Certificate
	// TPMRoots are the roots that may certify a TPM's attestation key.
	TPMRoots []*x509.Certificate
	// Source is asked for what the evidence lacks, and always for revocation lists
	// and TCB documents. It may be nil, and is never asked about simulated evidence
	// or a TPM. It has 30 seconds for all that one verification needs.
	Source Source
	// TCBUpdate is the edition of Intel's documents to ask the Source for.
	TCBUpdate TCBUpdate
	// Now gives the time at which to judge. Nil means time.Now.
	Now func() time.Time

	memo pki.Memo
	// vendor stands in for the pinned roots in this package's tests.
	vendor *pki.Anchors
}

// Verify checks e. Evidence that is forged, or cannot be judged, gives a Result
// with checks that are not OK. The error is for an ended ctx, or an e that did
// not come from Decode or Parse.
func (v *Verifier) Verify(ctx context.Context, e *Evidence) (*Result, error) {
	if e == nil || e.Platform() == "" {
		return nil, errors.New("no evidence to verify")
	}
	r := &run{ctx: ctx, verifier: v, now: v.now(), with: e.with, attached: e.attached, links: map[link]bool{}}
	r.deadline, r.asked = time.Now().Add(fetchLimit), map[item]absence{}
	r.Platform = e.Platform()
	r.Simulated = r.Platform.Simulated()

	authentic := e.parts[0].verify(r)
	for _, p := range e.parts[1:] {
		earlier := r.Claims
		r.vouchedKey = r.Platform.entry().vouchedKey(e.parts[0], &e.with)
		authentic = p.verify(r) && authentic
		r.Claims = earlier.plus(r.Claims)
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	r.Genuine = authentic && !r.Simulated
	result := r.Result
	return &result, nil
}

func (v *Verifier) now() time.Time {
	if v.Now == nil {
		return time.Now()
	}
	return v.Now()
}

// A run is one verification.
type run struct {
	Result
	ctx      context.Context
	verifier *Verifier
	now      time.Time
	with     companions // grows as the Source answers
	attached companions
	// vouchedKey is what the first part of the evidence binds, while the others are verified.
	vouchedKey crypto.PublicKey
	// deadline is for all of the run's fetches together.
	deadline time.Time
	asked    map[item]absence
	// links answers issued. The memo keeps good signatures only, and hostile
	// evidence can have one bad certificate tried for each of its many leaves.
	links map[link]bool
}

type link struct{ cert, issuer *x509.Certificate }

// issued reports whether issuer signed cert.
func (r *run) issued(cert, issuer *x509.Certificate) bool {
	ok, known := r.links[link{cert, issuer}]
	if !known {
		ok = r.verifier.memo.Issued(cert, issuer)
		r.links[link{cert, issuer}] = ok
	}
	return ok
}

func (r *run) anchors(pinned func() pki.Anchors) pki.Anchors {
	switch {
	case r.Simulated:
		return pki.Anchors{Roots: r.verifier.SimRoots}
	case r.verifier.vendor != nil:
		return *r.verifier.vendor
	}
	return pinned()
}

// check records a check that could be judged, and returns ok.
func (r *run) check(name string, ok bool, expected, actual, hint string) bool {
	if ok {
		hint = ""
	}
	r.Checks = append(r.Checks, Check{Name: name, OK: ok, Expected: expected, Actual: actual, Hint: hint})
	return ok
}

// signed records the check of a signature by the named key.
func (r *run) signed(name string, ok bool, key, hint string) bool {
	return r.check(name, ok, "a valid signature by "+key, either(ok, "valid", "not valid"), hint)
}

func (r *run) undecided(name, expected, actual, hint string) {
	r.Checks = append(r.Checks, Check{Name: name, Undecided: true, Expected: expected, Actual: actual, Hint: hint})
}

// lacks records a check that is undecided for want of collateral.
func (r *run) lacks(name, expected, actual, hint string, outage *Outage) {
	r.undecided(name, expected, actual, either(outage == nil, hint, hintOutage))
	r.Checks[len(r.Checks)-1].Outage = outage
}

// used records a file that a check rested on.
func (r *run) used(name string, data []byte) {
	r.Collateral = append(r.Collateral, File{name, slices.Clone(data)})
}

// Hints that several checks share.
const (
	hintAltered = "the evidence was altered or damaged; get it again from the guest"
	hintFetch   = "put it in the collateral folder (--collateral), or let it be fetched"
	hintOutage  = "try again later, or name a mirror of the vendor's service"
	hintDates   = "if this machine's clock is right, get it again from its issuer, or judge old evidence at the time it was made (--at)"
)

func either(condition bool, yes, no string) string {
	if condition {
		return yes
	}
	return no
}

func stamp(t time.Time) string { return t.UTC().Format(time.RFC3339) }

// outOfDate says how the run's time falls outside a period, or returns "".
func (r *run) outOfDate(from, until time.Time) string {
	switch {
	case r.now.Before(from):
		return "is not valid until " + stamp(from)
	case r.now.After(until):
		return "expired at " + stamp(until)
	}
	return ""
}
