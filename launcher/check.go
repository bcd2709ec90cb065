package launcher

import (
	"context"
	"os"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
)

// Check finds those faults of a job that need no VM, no image and no reading of its inputs,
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
	for _, in := range job.Inputs {
		if _, err := os.Stat(in.Path); err != nil {
			return "", nil, inputError(in, err)
		}
	}
	if _, err := inputNames(job.Inputs); err != nil {
		return "", nil, err
	}
	p.manifest.Image = manifest.Image{}
	return job.Platform, p.manifest, checkWritable(job.OutDir)
}
