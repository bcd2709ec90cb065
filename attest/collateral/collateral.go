// Package collateral supplies a verifier with the certificates, revocation lists
// and TCB documents for its evidence: from a cache, or else
// from AMD's Key Distribution Service (KDS), Intel's Provisioning Certification
// Service (PCS) or a mirror of either.
//
// Nothing here is trusted. The verifier checks every signature and date, and
// only what it finds sound is cached.
package collateral

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/cloister/cloister/attest"
)

// The vendors' services.
const (
	AMDKDS   = "https://kdsintf.amd.com"
	IntelPCS = "https://api.trustedservices.intel.com"
)

const (
	// refreshAfter is when a list or document that is still in date is fetched
	// again if it can be. AMD's lists last for months, and revocation cannot wait.
	refreshAfter = 24 * time.Hour
	// answerLife is how long any answer, a failure too, serves further callers.
	answerLife = time.Minute
)

// Options say where collateral may come from. The zero value names no place.
type Options struct {
	// CacheDir keeps what was fetched. Empty means memory only.
	CacheDir string
	// KDS and PCS are base URLs: AMDKDS, IntelPCS or a mirror. Empty means
	// that the service is never contacted, so leave both empty to be offline.
	//
	// PCS may end in "?update=early", for attest.EarlyUpdate whatever is requested.
	KDS, PCS string
}

// A Client is an attest.Source. It is safe for concurrent use, and callers that
// want the same thing at once share one request.
type Client struct {
	kds, pcs *service // nil when not to be contacted
	early    bool
	cache    cache
	answers  table[answer]
	flights  singleflight.Group
	now      func() time.Time
}

// An answer is what a service last said, sound or not.
type answer struct {
	entry
	err error
}

// New returns a Client. It touches neither disk nor network.
func New(o Options) (*Client, error) {
	c := &Client{cache: cache{dir: o.CacheDir}, now: time.Now}
	var kdsErr, pcsErr error
	o.PCS, c.early = strings.CutSuffix(o.PCS, "?"+earlyUpdate)
	c.kds, kdsErr = newService("AMD's KDS", o.KDS, o.CacheDir)
	c.pcs, pcsErr = newService("Intel's PCS", o.PCS, o.CacheDir)
	if err := errors.Join(kdsErr, pcsErr); err != nil {
		return nil, err
	}
	return c, nil
}

// Fetch implements attest.Source.
func (c *Client) Fetch(ctx context.Context, r attest.Request, usable func([][]byte) bool) ([][]byte, error) {
	routes, err := c.routes(r)
	if err != nil {
		return nil, err
	}
	var cached *entry
	outdated := false
	for _, route := range routes {
		for e := range c.cache.entries(route.key) {
			if !usable(e.Files) {
				outdated = true
				continue
			}
			c.cache.memory.put(route.key, e)
			// A certificate does not change while it is valid.
			if age := c.now().Sub(e.Fetched); r.Kind == attest.KindVCEK || age >= 0 && age < refreshAfter {
				return e.Files, nil
			}
			cached = &e
		}
		// The next route is another edition, which is no reason to pass over this one.
		if cached != nil {
			break
		}
	}

	var unsound [][]byte
	for _, route := range routes {
		if route.service == nil || r.Supplied {
			if outdated {
				err = cmp.Or(err, errors.New("the cached one is not valid at that time, and fetching is off"))
			}
			err = cmp.Or(err, errors.New("none is cached, and fetching is off"))
			break
		}
		a := c.ask(ctx, route)
		if a.err == nil && usable(a.Files) {
			c.cache.store(route.key, a.entry)
			return a.Files, nil
		}
		if a.err == nil {
			unsound = a.Files
		} else if err = cmp.Or(err, a.err); !errors.Is(a.err, errNotFound) {
			err = a.err
			break
		}
	}
	switch {
	case cached != nil:
		return cached.Files, nil
	case unsound != nil:
		return unsound, nil // so that the verifier can say what is wrong with it
	}
	return nil, err
}

// ask makes the request, unless it is under way or was just made.
func (c *Client) ask(ctx context.Context, r route) answer {
	if err := ctx.Err(); err != nil {
		return answer{err: err}
	}
	done := c.flights.DoChan(r.url, func() (any, error) {
		if a, ok := c.answers.get(r.url); ok && c.now().Sub(a.Fetched) < answerLife {
			return a, nil
		}
		// Others may be waiting too, so one caller's leaving must not end it.
		files, err := r.service.get(context.WithoutCancel(ctx), r)
		if err != nil {
			err = fmt.Errorf("%s: %w", r.service.name, err)
		}
		a := answer{entry{Version: entryVersion, Fetched: c.now(), Files: files}, err}
		if !errors.Is(err, errRateLimited) { // the service's own pause governs that
			c.answers.put(r.url, a)
		}
		return a, nil
	})
	select {
	case result := <-done:
		return result.Val.(answer)
	case <-ctx.Done():
		return answer{err: ctx.Err()}
	}
}
