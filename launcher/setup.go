package launcher

import (
	"cmp"
	"context"
	"os"
	"path/filepath"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher/bundle"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/launcher/internal/agent"
)

// Version returns the version of Cloister in this program, or "(devel)".
func Version() string { return agent.Version() }

// Bundle returns the local guest bundle for a platform, and builds it if there is none.
func (c *Client) Bundle(ctx context.Context, platform attest.Platform) (*bundle.Bundle, error) {
	options, err := c.BundleOptions(ctx, platform)
	if err != nil {
		return nil, err
	}
	return bundle.Open(ctx, options)
}

// CachedBundle is Bundle, but it builds and fetches nothing.
func (c *Client) CachedBundle(platform attest.Platform) (*bundle.Bundle, error) {
	c, err := c.withDefaults()
	if err != nil {
		return nil, err
	}
	a, err := c.findAgent()
	if err != nil {
		return nil, err
	}
	return bundle.Cached(c.bundleOptions(a, platform))
}

// BundleOptions returns the options that Bundle uses, for [bundle.Setup]. A program
// that Go fetched, or a test, builds its agent here on first use.
func (c *Client) BundleOptions(ctx context.Context, platform attest.Platform) (bundle.Options, error) {
	c, err := c.withDefaults()
	if err != nil {
		return bundle.Options{}, err
	}
	a, err := c.findAgent()
	if err != nil {
		return bundle.Options{}, err
	}
	return c.bundleOptions(a, platform), a.Ensure(ctx, c.Progress, c.Warn)
}

func (c *Client) bundleOptions(a *agent.Agent, platform attest.Platform) bundle.Options {
	return bundle.Options{
		Dir: c.Dirs.bundles(), Agent: a.Path, Platform: string(platform), Kernel: c.KernelFor(platform), Progress: c.Progress, Warn: c.Warn,
		CheckAgent: func(sha256 string) error { return a.Check(sha256, c.Warn) },
	}
}

func (c *Client) findAgent() (*agent.Agent, error) {
	return agent.Find(cmp.Or(c.Agent, os.Getenv("CLOISTER_GUEST")), c.agentCache())
}

func (c *Client) agentCache() string { return filepath.Join(c.Dirs.Cache, "agent") }

// Local returns the runner that c uses if it has no Runner, for a server to offer.
func (c *Client) Local() (*host.Local, error) {
	c, err := c.withDefaults()
	return c.local(), err
}

// withDefaults returns a copy of c whose Dirs, Progress and Warn are set.
func (c *Client) withDefaults() (_ *Client, err error) {
	c = new(*c)
	if c.Progress == nil {
		c.Progress = func(string, int64, int64) {}
	}
	if c.Warn == nil {
		c.Warn = func(string) {}
	}
	if c.Dirs.Cache == "" || c.Dirs.State == "" {
		var defaults Dirs
		defaults, err = DefaultDirs()
		c.Dirs = Dirs{Cache: cmp.Or(c.Dirs.Cache, defaults.Cache), State: cmp.Or(c.Dirs.State, defaults.State)}
	}
	return c, err
}
