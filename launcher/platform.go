package launcher

import (
	"cmp"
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

// choosePlatform never picks one that hides nothing from the host.
func (c *Client) choosePlatform(named attest.Platform) attest.Platform {
	if named == "" && c.Runner == nil {
		return host.Hardware()
	}
	return named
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
func (p *plan) checkHardware() (err error) {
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
	if p.source = p.Collateral; p.source == nil {
		p.source, err = collateral.New(collateral.Options{
			CacheDir: p.Dirs.Collateral(),
			KDS:      cmp.Or(os.Getenv("CLOISTER_KDS_URL"), collateral.AMDKDS), PCS: cmp.Or(os.Getenv("CLOISTER_PCS_URL"), collateral.IntelPCS),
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

// choosePolicy predicts from what the bundle recorded when it was built, and not
// from the files that the host is about to boot.
func (p *plan) choosePolicy() error {
	if p.policy = p.job.Policy; p.policy != nil {
		return nil
	}
	predicted, err := p.bundle.Measurement(string(p.job.Platform), p.manifest.Limits.CPUs)
	if err != nil {
		return err
	}
	if p.job.Platform != attest.TPM {
		p.policy, err = policies.Pin(p.job.Platform, predicted)
		return err
	}
	root, err := p.TPMRoot()
	if err == nil {
		p.policy, err = policies.PinTPM(predicted, root)
	}
	return err
}
