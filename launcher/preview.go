package launcher

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/launcher/bundle"
	"github.com/cloister/cloister/policies"
)

// PreviewOptions say more about a job than Run would need to be told.
type PreviewOptions struct {
	// Sandbox says that the job is for Start.
	Sandbox bool
	// Absent names inputs, by their paths below /sandbox, whose files may be missing.
	// One that is missing is taken to be the data that the policy wants.
	Absent []string
}

// UnknownBroker can stand for a Secret's broker in Preview, which then leaves out
// the check of that broker's key. It releases nothing.
var UnknownBroker keys.Releaser = unknownBroker{}

type unknownBroker struct{ keys.Releaser }

func (unknownBroker) Key() manifest.Bytes32 { return manifest.Bytes32{0: 0xff, 31: 0xff} }

func (unknownBroker) Challenge(context.Context) (none wire.Challenge, _ error) {
	return none, errors.New("the broker is not known")
}

// Preview judges the manifest that job would run under by job's Policy, and lists the
// checks that only a run can make. It starts no VM and asks no broker, and the values
// of local secrets make no difference. It does need the image.
func (c *Client) Preview(ctx context.Context, job Job, o PreviewOptions) (*policies.Preview, error) {
	if job.Policy == nil {
		return nil, errors.New("a preview needs a policy")
	}
	c = new(*c)
	c.Kernel = c.KernelFor(cmp.Or(job.Platform, attest.SNP))
	plan := policies.Plan{Platform: job.Platform, StockKernel: c.Kernel == bundle.Stock, UnknownBroker: UnknownBroker.Key()}
	var err error
	if job.Inputs, plan.Absent, err = splitAbsent(job.Inputs, o.Absent); err != nil {
		return nil, err
	}
	// Only the default image is wanted of the bundle, and that needs no firmware and no compiler.
	job.Platform = ""
	described, err := c.Describe(ctx, job)
	if errors.Is(err, bundle.ErrSlimNotBuilt) {
		c.Kernel, c.Warn = bundle.Stock, nil // all has been said once
		described, err = c.Describe(ctx, job)
	}
	if err != nil {
		return nil, err
	}
	if plan.Job = *described; o.Sandbox {
		plan.Job.Manifest.Interactive = true
	}
	return new(job.Policy.Preview(plan)), nil
}

func splitAbsent(inputs []Input, names []string) (here []Input, absent []policies.AbsentInput, err error) {
	unused := slices.Clone(names)
	for _, in := range inputs {
		_, err := os.Stat(in.Path)
		missing := errors.Is(err, fs.ErrNotExist)
		if missing && in.Name == "" {
			in.Name = strings.TrimSuffix(filepath.Base(in.Path), ".age") // as if it were sealed
		}
		name, err := in.SandboxName()
		if err != nil {
			return nil, nil, err
		}
		isIt := func(given string) bool { return given == name || given == filepath.Base(in.Path) }
		if unused = slices.DeleteFunc(unused, isIt); missing && slices.ContainsFunc(names, isIt) {
			absent = append(absent, policies.AbsentInput{Name: name, ReadOnly: in.ReadOnly})
		} else {
			here = append(here, in)
		}
	}
	if len(unused) > 0 {
		return nil, nil, fmt.Errorf("--absent %q: the job has no input of that name", unused[0])
	}
	return here, absent, nil
}
