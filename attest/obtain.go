package attest

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"
)

// fetchLimit must stay well under the minute that a broker has for a request, and
// that an agent gives an owner who connects again.
const fetchLimit = 30 * time.Second

// An item tells apart the requests that one run can make.
type item struct {
	kind            Kind
	product, signer string
}

// An absence says why the Source did not supply something.
type absence struct {
	// why ends a Check's Actual.
	why    string
	outage *Outage
	// unmet says that the Source was asked, and that neither it nor the verifier's caller had a sound one.
	unmet bool
}

// An edition orders the lists, or the documents, that answer one request.
type edition struct {
	evaluation int
	issued     time.Time
}

func (e edition) compare(f edition) int {
	return cmp.Or(cmp.Compare(e.evaluation, f.evaluation), e.issued.Compare(f.issued))
}

// edition is that of the oldest item, so that adding a forged one makes no answer later.
func (c companions) edition() edition {
	var all []edition
	for _, crl := range c.crls {
		all = append(all, edition{0, crl.ThisUpdate})
	}
	for _, d := range c.documents {
		all = append(all, edition{d.EvaluationNumber, d.IssueDate})
	}
	if all == nil {
		return edition{}
	}
	return slices.MinFunc(all, edition.compare)
}

func (r *run) fetches() bool { return r.verifier.Source != nil && !r.Simulated }

// prefetch runs steps side by side, each on its own copy of r, and keeps only what they
// obtained. The checks that follow then wait for no service.
func (r *run) prefetch(steps ...func(*run)) {
	if !r.fetches() {
		return
	}
	before, copies := r.with, make([]run, len(steps))
	var group sync.WaitGroup
	for i, step := range steps {
		c := &copies[i]
		*c = *r
		c.Checks, c.Collateral, c.links, c.asked = nil, nil, maps.Clone(r.links), maps.Clone(r.asked)
		group.Go(func() { step(c) })
	}
	group.Wait()
	for _, c := range copies {
		r.with = r.with.plus(companions{certs: c.with.certs, crls: c.with.crls[len(before.crls):], documents: c.with.documents[len(before.documents):]})
		maps.Copy(r.asked, c.asked)
		if c.now.After(r.now) {
			r.now = c.now
		}
	}
}

// obtain adds what the Source has for req to the companions. It does so even if they
// are enough, where the host could have chosen an old list or document that is still in
// date. Its result matters only if none is enough.
func (r *run) obtain(req Request, enough func(*companions) bool) absence {
	had := enough(&r.with)
	if had && !req.Kind.renewed() {
		return absence{}
	}
	a := absence{why: either(len(r.with.damaged) == 0, "none was supplied", "none that can be read was supplied")}
	if !r.fetches() || req.Kind == "" { // no service has a TPM maker's lists
		return a
	}
	key := item{req.Kind, req.Product, req.Signer}
	first, again := r.asked[key]
	attached := had && enough(&companions{certs: r.with.certs, crls: r.attached.crls, documents: r.attached.documents})
	// Nothing in a document says which edition it is, so an early one is always asked for.
	req.Supplied = again || attached && req.Update != EarlyUpdate
	req.Optional, a.unmet = had, !attached
	// The files that usable approves are those that come back: read them once.
	var last [][]byte
	var fetched companions
	read := func(files [][]byte) companions {
		if !slices.EqualFunc(files, last, bytes.Equal) {
			last = files
			fetched, _ = decodeCollateral(files) // too much counts as none
		}
		return fetched
	}
	// An answer must stand without the host's lists and documents, or a cache would keep any.
	var latest edition
	usable := func(files [][]byte) bool {
		// A fetch takes time, and what it brings may have been issued meanwhile.
		r.now = r.verifier.now()
		found := read(files)
		// A mirror that lags must not replace a later answer in the cache.
		if found.edition().compare(latest) < 0 || !enough(new(companions{certs: r.with.certs}.plus(found))) {
			return false
		}
		latest = found.edition()
		return true
	}
	ctx, cancel := context.WithDeadline(r.ctx, r.deadline)
	defer cancel()
	if files, err := r.verifier.Source.Fetch(ctx, req, usable); err != nil {
		a.why = fmt.Sprintf("%s, and %v", a.why, err)
		if !errors.As(err, &a.outage) && errors.Is(err, context.DeadlineExceeded) {
			a.outage = &Outage{Err: err}
		}
	} else {
		found := read(files)
		sound := usable(files)
		if a.unmet = a.unmet && !sound; sound || !had {
			r.with = r.with.plus(found)
		}
		a.why += ", and what was fetched is something else"
		// A proxy's error page, for one, may come with the status 200.
		if found.count() == 0 || req.Kind.renewed() && found.count() == len(found.certs) {
			a.outage = &Outage{Err: errors.New("the vendor's service, or something in its place, answers with no collateral")}
		}
	}
	if again {
		return first
	}
	r.asked[key] = a
	return a
}
