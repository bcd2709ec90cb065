package main

import (
	"errors"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/launcher/audit"
	"github.com/cloister/cloister/launcher/bundle"
)

// A receipt does not say which kernel its guest had.
var kernelKinds = []string{bundle.Slim, bundle.Stock}

// guests returns those of the release, or nil if none is named.
func (f *releaseFlags) guests() (guests []audit.Guest, err error) {
	for _, kernel := range kernelKinds {
		var r *bundle.Release
		if r, err = f.open(kernel); r != nil {
			guests = append(guests, r.Measurement)
		}
	}
	if guests != nil {
		return guests, nil
	}
	return nil, err
}

// localGuests returns the bundles in the cache, for simulated platforms or for all.
func localGuests(anyPlatform bool) (guests []audit.Guest) {
	for _, kernel := range kernelKinds {
		guests = append(guests, func(platform string, cpus int) (measure.Measurement, error) {
			if !anyPlatform && !attest.Platform(platform).Simulated() {
				return measure.Measurement{}, errors.New("--simulate is for simulated runs")
			}
			client := newClient()
			client.Kernel = kernel
			b, err := client.CachedBundle(attest.Platform(platform))
			if err != nil {
				return measure.Measurement{}, err
			}
			return b.Measurement(platform, cpus)
		})
	}
	return guests
}
