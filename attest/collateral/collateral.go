// Package collateral supplies a verifier with the certificates, revocation lists
// and TCB documents for its evidence: from a cache, or else
// from AMD's Key Distribution Service (KDS), Intel's Provisioning Certification
// Service (PCS) or a mirror of either.
//
// Nothing here is trusted. The verifier checks every signature and date, and
// only what it finds sound replaces what is cached.
package collateral

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"sync"
	"time"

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
	// briefWait is the wait for a service whose answer the verifier can do without, or
	// that was lately silent. With none, a host could hide a newer list from an empty cache.
	briefWait = 3 * time.Second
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
	// Patient waits for every service, where otherwise a sound answer at hand would serve.
	Patient bool
	// HandOver, if set, starts r.Run in a process that can outlive this one. Without it, or
	// if it fails, a goroutine refreshes the cache, and may not finish before the program ends.
	HandOver func(r Refresh) error
}

// A Client is an attest.Source. It is safe for concurrent use, and callers that
// want the same thing at once share one request.
type Client struct {
	options   Options
	kds, pcs  *service // nil when not to be contacted
	early     bool
	cache     cache
	now       func() time.Time
	briefWait time.Duration

	starting sync.Mutex // held to add to flights
	flights  table[*flight]
	// refreshing has the first URL of each request that is being fetched with no caller waiting.
	refreshing sync.Map
}

// New returns a Client. It touches neither disk nor network.
func New(o Options) (*Client, error) {
	c := &Client{options: o, cache: cache{dir: o.CacheDir}, now: time.Now, briefWait: briefWait}
	var kdsErr, pcsErr error
	o.PCS, c.early = strings.CutSuffix(o.PCS, "?"+earlyUpdate)
	c.kds, kdsErr = newService("AMD's KDS", o.KDS, o.CacheDir)
	c.pcs, pcsErr = newService("Intel's PCS", o.PCS, o.CacheDir)
	if err := errors.Join(kdsErr, pcsErr); err != nil {
		return nil, err
	}
	return c, nil
}

// Fetch implements attest.Source. What is cached and sound is returned at once, and
// refreshed afterwards if it is over a day old. If the last such refresh was cut
// short, or the cache cannot be written, it first waits briefly for the service.
func (c *Client) Fetch(ctx context.Context, r attest.Request, usable func([][]byte) bool) ([][]byte, error) {
	files, err := c.find(ctx, r, func(files [][]byte) bool { return usable(decoded(files)) })
	return decoded(files), err
}

// find returns the files as the service sent them.
func (c *Client) find(ctx context.Context, r attest.Request, usable func([][]byte) bool) ([][]byte, error) {
	routes, err := c.routes(r)
	if err != nil {
		return nil, err
	}
	cached, outdated := c.lookUp(r, routes, usable)
	offline := r.Supplied || routes[0].service == nil
	switch {
	case cached != nil && (offline || c.fresh(r, *cached)):
		return cached.Files, nil
	case cached != nil && !c.options.Patient && c.markPending(routes):
		c.refresh(ctx, r, routes)
		return cached.Files, nil
	case cached != nil:
		r.Optional = true
	case offline && outdated:
		return nil, errors.New("the cached one is not valid at that time, and fetching is off")
	case offline:
		return nil, errors.New("none is cached, and fetching is off")
	}

	var unsound [][]byte
	for _, route := range routes {
		if route.service == nil {
			break
		}
		a, answered := c.await(ctx, r, route)
		if !answered {
			c.refresh(ctx, r, routes)
		}
		if a.err == nil && usable(a.Files) {
			c.cache.store(route.key, a.entry)
			c.clearPending(routes)
			return a.Files, nil
		}
		if a.err == nil {
			unsound = a.Files
		} else if err = cmp.Or(err, a.err); !errors.Is(a.err, errNotFound) {
			err, unsound = a.err, nil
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

func (c *Client) fresh(r attest.Request, e entry) bool {
	// A certificate does not change while it is valid.
	age := c.now().Sub(e.Fetched)
	return r.Kind == attest.KindVCEK || age >= 0 && age < refreshAfter
}

// lookUp returns the latest sound entry, if any, and whether it passed over another.
func (c *Client) lookUp(r attest.Request, routes []route, usable func([][]byte) bool) (cached *entry, outdated bool) {
	for _, route := range routes {
		for e, checked := range c.cache.entries(route.key) {
			if cached != nil && !e.Fetched.After(cached.Fetched) && !c.fresh(r, e) {
				continue
			}
			if !usable(e.Files) {
				outdated = true
				continue
			}
			if cached = &e; checked {
				c.cache.memory.put(route.key, e)
			} else {
				c.cache.store(route.key, e)
			}
			if c.fresh(r, e) {
				break
			}
		}
		// The next route is another edition, which is no reason to pass over this one.
		if cached != nil {
			break
		}
	}
	return cached, outdated
}

// await asks a service, and waits for as long as the answer is worth.
func (c *Client) await(ctx context.Context, r attest.Request, route route) (a answer, answered bool) {
	s := route.service
	silent, f := s.silence.running(), c.start(ctx, route)
	var patience <-chan time.Time
	switch {
	case c.options.Patient:
	case r.Optional && silent:
		patience = time.After(0)
	case r.Optional || silent:
		patience = time.After(c.briefWait - time.Since(f.began))
	}
	select {
	case <-f.done:
	case <-patience:
	case <-ctx.Done():
		if errors.Is(ctx.Err(), context.Canceled) {
			return answer{err: ctx.Err()}, true
		}
	}
	if f.landed() {
		return f.answer, true
	}
	if outage := s.outage(route, errRateLimited); route.paced && outage.RetryAfter > 0 && !s.pause.running() {
		return answer{err: outage}, false // it waits for its turn, which says nothing of the service
	}
	if !silent {
		c.waitedInVain(s, f)
	}
	return answer{err: s.outage(route, errSilent)}, false
}
