package launcher

import (
	"context"
	"fmt"
	"slices"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/launcher/bundle"
	"github.com/cloister/cloister/launcher/host"
	"github.com/cloister/cloister/launcher/internal/agent"
)

// Diagnose says what this machine can launch, and what it lacks for the rest. It
// starts no VM and uses no network.
func (c *Client) Diagnose() (host.Diagnosis, error) {
	c, err := c.withDefaults()
	if err != nil {
		return host.Diagnosis{}, err
	}
	d := c.local().Diagnose()
	for i := range d.Capabilities {
		c.diagnoseGuest(&d.Capabilities[i])
	}
	return d, nil
}

// BundleStatus says which of Debian's packages the bundles have, and whether an update is due.
// It covers the stock kernel's, and the slim one's if that has been set up. Only if ask is
// set does it use the network, to read Debian's index.
func (c *Client) BundleStatus(ctx context.Context, ask bool) ([]bundle.Status, error) {
	c, err := c.withDefaults()
	if err != nil {
		return nil, err
	}
	return bundle.Inspect(ctx, bundle.Options{Dir: c.Dirs.bundles(), Progress: c.Progress}, ask)
}

// diagnoseGuest adds what the guest of a platform lacks, unless the machine is the
// wrong one altogether.
func (c *Client) diagnoseGuest(capability *host.Capability) {
	platform := attest.Platform(capability.Name)
	hopeless := func(l host.Lack) bool { return l.Piece == "os" || l.Piece == "cpu" || l.Piece == "bare-metal" }
	if platform.Check() != nil || slices.ContainsFunc(capability.Missing, hopeless) {
		return
	}
	lack := host.Lack{Piece: "program", Problem: agent.Name + " was not found", Cure: "put it beside this program, or set CLOISTER_GUEST to its path"}
	if _, err := c.findAgent(); err == nil {
		// A run builds the stock kernel's bundle by itself, but compiles no kernel.
		if c.KernelFor(platform) != bundle.Slim || c.isCached(platform) {
			return
		}
		lack = host.Lack{
			Piece: "bundle", Problem: fmt.Sprintf("the slim kernel or the firmware for %s is not in the cache", platform),
			Cure: fmt.Sprintf(`run "cloister setup --platform %s --kernel slim"`, platform),
		}
	}
	capability.Available, capability.Note, capability.Missing = false, "", append(capability.Missing, lack)
}

// isCached opens a bundle with no time in which to fetch or build anything.
func (c *Client) isCached(platform attest.Platform) bool {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	quiet := *c
	quiet.Progress, quiet.Warn = nil, nil
	_, err := quiet.Bundle(ctx, platform)
	return err == nil
}
