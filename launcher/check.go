package launcher

import (
	"context"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
)

// Check finds those faults of a job that need no VM, no image and no digest of its inputs,
// for a server that will start it later. It returns the platform that the job would get,
// and a draft of its manifest: that has the limits and the network, but no image or inputs.
func (c *Client) Check(ctx context.Context, job Job) (attest.Platform, *manifest.Manifest, error) {
	if _, err := c.place(ctx, &job); err != nil {
		return "", nil, err
	}
	p, err := c.draft(job)
	if err != nil {
		return "", nil, err
	}
	if err := p.checkLaunch(); err != nil {
		return "", nil, err
	}
	if err := p.checkHardware(); err != nil {
		return "", nil, err
	}
	if err := p.findInputs(); err != nil {
		return "", nil, err
	}
	p.manifest.Image = manifest.Image{}
	return job.Platform, p.manifest, checkWritable(job.OutDir)
}
