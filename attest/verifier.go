package attest

import (
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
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
	// or a TPM.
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
// not come from Parse.
func (v *Verifier) Verify(ctx context.Context, e *Evidence) (*Result, error) {
	if e == nil || e.Platform() == "" {
		return nil, errors.New("no evidence to verify")
	}
	r := &run{ctx: ctx, verifier: v, now: v.now(), with: e.with, attached: e.attached, links: map[link]bool{}}
	r.Platform = e.Platform()
	r.Simulated = r.Platform.Simulated()

	var authentic bool
	switch {
	case e.report != nil:
		authentic = r.verifySNP(e.report, r.anchors(pki.AMD))
	case e.quote != nil:
		authentic = r.verifyTDX(e.quote, r.anchors(pki.Intel))
	default:
		authentic = r.verifyTPM(e.tpm)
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

// used records a file that a check rested on.
func (r *run) used(name string, data []byte) {
	r.Collateral = append(r.Collateral, File{name, slices.Clone(data)})
}

// obtain adds what the Source has for req to the companions. It does so even if they
// are enough, where the host could have chosen an old list or document that is still in
// date. If none is enough, it says why in words that end a Check's Actual.
func (r *run) obtain(req Request, enough func(*companions) bool) (absence string) {
	had := enough(&r.with)
	if had && !req.Kind.renewed() {
		return ""
	}
	absence = either(len(r.with.damaged) == 0, "none was supplied", "none that can be read was supplied")
	if r.verifier.Source == nil || r.Simulated || r.Platform == TPM {
		return absence
	}
	// Nothing in a document says which edition it is, so an early one is always asked for.
	req.Supplied = had && req.Update != EarlyUpdate && enough(&companions{certs: r.with.certs, crls: r.attached.crls, documents: r.attached.documents})
	// The files that usable approves are those that come back: read them once.
	var last [][]byte
	var fetched companions
	read := func(files [][]byte) companions {
		if !slices.EqualFunc(files, last, bytes.Equal) {
			last, fetched = files, companions{}
			for _, file := range files {
				if found, err := readCompanions(file); err == nil && found.count() <= maxCarried {
					fetched = fetched.plus(companions{certs: found.certs, crls: found.crls, documents: found.documents})
				}
			}
		}
		return fetched
	}
	// An answer must stand without the host's lists and documents, or a cache would keep any.
	usable := func(files [][]byte) bool {
		// A fetch takes time, and what it brings may have been issued meanwhile.
		r.now = r.verifier.now()
		return enough(new(companions{certs: r.with.certs}.plus(read(files))))
	}
	files, err := r.verifier.Source.Fetch(r.ctx, req, usable)
	if err != nil {
		return fmt.Sprintf("%s, and %v", absence, err)
	}
	if !had || usable(files) {
		r.with = r.with.plus(read(files))
	}
	return absence + ", and what was fetched is something else"
}

// Hints that several checks share.
const (
	hintAltered = "the evidence was altered or damaged; get it again from the guest"
	hintFetch   = "put it in the collateral folder (--collateral), or let it be fetched"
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
