package launcher

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"os"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/collateral"
	"github.com/cloister/cloister/attest/sim"
	"github.com/cloister/cloister/launcher/bundle"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/policies"
)

// ErrNoPlatform is the error of a Job that names no platform, where there is no
// hardware to choose.
var ErrNoPlatform = errors.New("no SEV-SNP or TDX guest can be launched here, and simulation was not asked for")

// place settles job's platform. Its Result is never nil.
func (c *Client) place(ctx context.Context, job *Job) (_ *Result, err error) {
	job.Platform, err = c.platformFor(ctx, job.Platform)
	return newResult(*job), err
}

// choosePlatform never picks one that hides nothing from the host.
func (c *Client) choosePlatform(named attest.Platform) attest.Platform {
	if named == "" && c.Runner == nil {
		return host.Hardware()
	}
	return named
}

// platformFor never picks one that hides nothing from the host, whatever a runner
// offers. It asks a remote runner in any case, so that a wrong address or token is
// reported before any slow step.
func (c *Client) platformFor(ctx context.Context, named attest.Platform) (attest.Platform, error) {
	remote, ok := c.Runner.(host.Remote)
	if !ok {
		return c.choosePlatform(named), nil
	}
	if named.Simulated() || named.PolicyNamesRoot() {
		_, err := remote.Roots(ctx, named)
		return named, err
	}
	offered, err := remote.Hardware(ctx)
	switch {
	case err != nil || named != "":
		return named, err
	case !offered.Confidential():
		return "", fmt.Errorf("the runner answers: %w", ErrNoPlatform)
	}
	return offered, nil
}

// simulatorRoots returns the roots to trust besides the policy's: those of the
// installation that runs the VM. Naming a simulated platform is the consent to a
// remote runner's, unless the policy says whose simulator it wants.
func (p *plan) simulatorRoots(ctx context.Context) ([]*x509.Certificate, error) {
	remote, ok := p.Runner.(host.Remote)
	switch {
	case !p.job.Platform.Simulated():
		return nil, nil
	case ok && len(p.policy.Verifier(nil).SimRoots) == 0:
		return remote.Roots(ctx, p.job.Platform)
	}
	return sim.Roots(p.Dirs.Simulator())
}

// KernelFor returns the kind of kernel that c boots on a platform.
func (c *Client) KernelFor(platform attest.Platform) string {
	fallback := bundle.Stock
	if platform.Confidential() {
		fallback = bundle.Slim
	}
	return cmp.Or(c.Kernel, os.Getenv("CLOISTER_KERNEL"), fallback)
}

// checkHardware makes the checks that only SEV-SNP and TDX need, and gives the
// verifiers a source for the vendor's collateral.
func (p *plan) checkHardware() error {
	platform := p.job.Platform
	if !platform.Confidential() {
		return nil
	}
	if p.job.Policy == nil {
		return fmt.Errorf("%s needs a policy, since only you can say what firmware will do: "+
			`write one with "cloister policy init --platform %[1]s > policy.yaml", and give it with --policy`, platform)
	}
	if p.KernelFor(platform) == bundle.Stock {
		if err := p.job.Policy.CheckStockKernel(platform); err != nil {
			return asRefusal(err, true)
		}
	}
	return p.openCollateral()
}

func (p *plan) openCollateral() (err error) {
	if !p.job.Platform.Confidential() {
		return nil
	}
	if p.source = p.Collateral; p.source == nil {
		p.source, err = collateral.New(collateral.Options{
			CacheDir: p.Dirs.Collateral(), HandOver: p.HandOverRefresh,
			KDS: cmp.Or(os.Getenv("CLOISTER_KDS_URL"), collateral.AMDKDS), PCS: cmp.Or(os.Getenv("CLOISTER_PCS_URL"), collateral.IntelPCS),
		})
	}
	return err
}

// TPMRoot returns the certificate to which this installation's TPMs chain.
func (c *Client) TPMRoot() (*x509.Certificate, error) {
	c, err := c.withDefaults()
	if err != nil {
		return nil, err
	}
	maker, err := sim.OpenTPMMaker(c.Dirs.Simulator())
	if err != nil {
		return nil, err
	}
	return maker.Root, nil
}

// tpmRoot returns the root of the installation that runs the VM.
func (p *plan) tpmRoot(ctx context.Context) (*x509.Certificate, error) {
	remote, ok := p.Runner.(host.Remote)
	if !ok {
		return p.TPMRoot()
	}
	roots, err := remote.Roots(ctx, p.job.Platform)
	if err != nil {
		return nil, err
	} else if len(roots) != 1 {
		return nil, fmt.Errorf("the runner names %d roots for its TPMs, and must have one", len(roots))
	}
	return roots[0], nil
}

// settlePolicy predicts from what the bundle recorded when it was built, and not
// from the files that the host is about to boot.
func (p *plan) settlePolicy(ctx context.Context) error {
	if p.policy = p.job.Policy; p.policy != nil {
		return nil
	}
	predicted, err := p.bundle.Measurement(string(p.job.Platform), p.manifest.Limits.CPUs)
	if err != nil {
		return err
	}
	var root *x509.Certificate
	if p.job.Platform.PolicyNamesRoot() {
		if root, err = p.tpmRoot(ctx); err != nil {
			return err
		}
	}
	p.policy, err = policies.Pin(p.job.Platform, predicted, root)
	return err
}
