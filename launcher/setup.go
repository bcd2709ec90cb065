package launcher

import (
	"cmp"
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher/bundle"
	"github.com/cloister/cloister/launcher/host"
)

const agentName = "cloister-guest"

// Bundle returns the local guest bundle for a platform, and builds it if there is none.
func (c *Client) Bundle(ctx context.Context, platform attest.Platform) (*bundle.Bundle, error) {
	options, err := c.BundleOptions(platform)
	if err != nil {
		return nil, err
	}
	return bundle.Open(ctx, options)
}

// BundleOptions returns the options that Bundle uses, for [bundle.Setup].
func (c *Client) BundleOptions(platform attest.Platform) (bundle.Options, error) {
	c, err := c.withDefaults()
	if err != nil {
		return bundle.Options{}, err
	}
	agent, err := c.findAgent()
	return bundle.Options{
		Dir: filepath.Join(c.Dirs.Cache, "bundle"), Agent: agent, Platform: string(platform), Kernel: c.KernelFor(platform), Progress: c.Progress, Warn: c.Warn,
	}, err
}

// Local returns the runner that c uses if it has no Runner, for a server to offer.
func (c *Client) Local() (*host.Local, error) {
	c, err := c.withDefaults()
	return c.local(), err
}

func (c *Client) findAgent() (string, error) {
	if path := cmp.Or(c.Agent, os.Getenv("CLOISTER_GUEST")); path != "" {
		return path, nil
	}
	if self, err := os.Executable(); err == nil {
		beside := filepath.Join(filepath.Dir(self), agentName)
		if _, err := os.Stat(beside); err == nil {
			return beside, nil
		}
	}
	if path, err := exec.LookPath(agentName); err == nil {
		return path, nil
	}
	return "", errors.New(`the guest agent, ` + agentName + `, is neither beside this program nor on the PATH: ` +
		`"make build" puts it in bin/, and CLOISTER_GUEST can name it`)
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
