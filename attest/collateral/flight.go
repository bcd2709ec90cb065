package collateral

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/cloister/cloister/attest"
)

const (
	// answerLife is how long an answer, sound or not, serves further callers, and
	// outageLife how long a failure does.
	answerLife = time.Minute
	outageLife = 5 * time.Second
	// pendingLife is how long a refresh may take before it counts as cut short.
	pendingLife = time.Minute
)

// An answer is what a service last said, sound or not.
type answer struct {
	entry
	err error
}

// A flight is one request, which all who want its answer share.
type flight struct {
	began time.Time
	done  chan struct{}
	// These are set when done is closed.
	answer
	expires time.Time
}

func (f *flight) landed() bool {
	select {
	case <-f.done:
		return true
	default:
		return false
	}
}

// start makes the request, unless it is under way or was just made.
func (c *Client) start(ctx context.Context, r route) *flight {
	c.starting.Lock()
	defer c.starting.Unlock()
	if f, ok := c.flights.get(r.url); ok && (!f.landed() || c.now().Before(f.expires)) {
		return f
	}
	f := &flight{began: time.Now(), done: make(chan struct{})}
	c.flights.put(r.url, f)
	go func() {
		defer close(f.done)
		// Others may be waiting too, so one caller's leaving must not end it.
		files, err := r.service.get(context.WithoutCancel(ctx), r)
		life := answerLife
		switch {
		case errors.Is(err, errNotFound):
			err = fmt.Errorf("%s: %w", r.service.name, err)
		case errors.Is(err, errRateLimited): // the service's own pause governs that
			if err, life = r.service.outage(r, err), 0; r.service.pause.running() {
				c.waitedInVain(r.service, f)
			}
		case err != nil:
			c.waitedInVain(r.service, f)
			err, life = r.service.outage(r, err), outageLife
		}
		f.answer = answer{entry{Version: entryVersion, Fetched: c.now(), Files: files}, err}
		f.expires = f.Fetched.Add(life)
	}()
	return f
}

// waitedInVain spares later callers the wait for s. A quick failure costs nothing to repeat.
func (c *Client) waitedInVain(s *service, f *flight) {
	if time.Since(f.began) >= c.briefWait {
		s.silence.extend(silenceLife)
	}
}

// A Refresh is a fetch that no verifier waits for. It can be passed on as JSON. Its
// addresses may hold a password.
type Refresh struct {
	CacheDir, KDS, PCS string
	Request            attest.Request
}

// Run fetches into the cache, where the next verification finds and checks the answer.
func (r Refresh) Run(ctx context.Context) error {
	c, err := New(Options{CacheDir: r.CacheDir, KDS: r.KDS, PCS: r.PCS})
	if err != nil {
		return err
	}
	routes, err := c.routes(r.Request)
	if err != nil {
		return err
	}
	return c.fetchUnchecked(ctx, routes)
}

// markPending reports whether a refresh that nobody waits for will reach the cache. Where each
// ends with its program or its container, an old list would otherwise serve until it expired.
func (c *Client) markPending(routes []route) bool {
	if c.cache.dir == "" {
		return true
	}
	path := cachePath(c.cache.dir, routes[0].url, ".pending")
	if info, err := os.Stat(path); err == nil {
		return time.Since(info.ModTime()).Abs() < pendingLife
	}
	return os.WriteFile(path, nil, 0o600) == nil
}

func (c *Client) clearPending(routes []route) {
	if c.cache.dir != "" {
		_ = os.Remove(cachePath(c.cache.dir, routes[0].url, ".pending")) // there may be none
	}
}

// refresh has r fetched, and does not wait.
func (c *Client) refresh(ctx context.Context, r attest.Request, routes []route) {
	url := routes[0].url
	if o := c.options; o.HandOver != nil && o.CacheDir != "" {
		// A script that verifies in a loop must not start processes as fast.
		handed := newTimer(o.CacheDir, url, ".refresh")
		if handed.running() {
			return
		}
		if handed.extend(outageLife); o.HandOver(Refresh{o.CacheDir, o.KDS, o.PCS, r}) == nil {
			return
		}
	}
	if _, busy := c.refreshing.LoadOrStore(url, true); !busy {
		go func() {
			defer c.refreshing.Delete(url)
			_ = c.fetchUnchecked(ctx, routes) // a later verification tries again
		}()
	}
}

func (c *Client) fetchUnchecked(ctx context.Context, routes []route) (err error) {
	defer c.clearPending(routes)
	for _, route := range routes {
		if route.service == nil {
			break
		}
		f := c.start(ctx, route)
		<-f.done
		if err = f.err; err == nil {
			c.cache.write(unchecked+route.key, f.entry)
		}
		if !errors.Is(err, errNotFound) {
			break
		}
	}
	return err
}
