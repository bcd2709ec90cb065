package launcher

import (
	"context"
	"fmt"

	"github.com/cloister/cloister/launcher/bundle"
	"github.com/cloister/cloister/launcher/internal/agent"
	"github.com/cloister/cloister/policies"
)

// InstallRelease makes a release's guest the local bundle. It must be the release
// of this version of Cloister.
func (c *Client) InstallRelease(ctx context.Context, r *bundle.Release) (*bundle.Bundle, error) {
	c, err := c.withDefaults()
	if err != nil {
		return nil, err
	}
	// The publisher's Go may not be this machine's, and it is their bytes that are pinned.
	if err := agent.Adopt(c.agentCache(), r.Version, r.Agent); err != nil {
		return nil, fmt.Errorf("release %s: %w", r.Version, err)
	}
	options, err := c.BundleOptions(ctx, "")
	if err != nil {
		return nil, err
	}
	return r.Install(ctx, options)
}

// DescribeFor is [Client.Describe] with the default image of a release, which need
// not be installed. If r is nil it is Describe.
func (c *Client) DescribeFor(ctx context.Context, r *bundle.Release, job Job) (*policies.Job, error) {
	if r == nil {
		return c.Describe(ctx, job)
	}
	p, err := c.draft(job)
	if err != nil {
		return nil, err
	}
	defer p.held.Release()
	p.bundle = &bundle.Bundle{Image: r.Image}
	if err := p.complete(ctx); err != nil {
		return nil, err
	}
	return p.disclosed(), nil
}
