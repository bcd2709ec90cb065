package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/pflag"

	"github.com/cloister/cloister/launcher/bundle"
)

// releaseFlags name a signed release, and who must have signed it.
type releaseFlags struct {
	dir, key string
	flags    *pflag.FlagSet
}

func (f *releaseFlags) add(flags *pflag.FlagSet, use string) {
	f.flags = flags
	flags.StringVar(&f.dir, "release", "", use+" the signed release in `DIR`")
	flags.StringVar(&f.key, "release-key", "", "its publisher's `KEY`, which you got by another way: an SSH public key's file, or its SHA256: fingerprint")
}

// open returns nil if no release is named.
func (f *releaseFlags) open(kernel string) (*bundle.Release, error) {
	switch err := refuseEmptyFlags(f.flags, "release", "release-key"); {
	case err != nil || f.dir == "" && f.key == "":
		return nil, err
	case f.dir == "":
		return nil, errors.New("--release-key needs --release")
	case f.key == "":
		return nil, withHint(errors.New("--release needs --release-key"), "get the key from the publisher, and not from where the release came: whoever changed one could change both")
	}
	r, err := bundle.OpenRelease(f.dir, f.key, kernel)
	if err != nil {
		return nil, err
	}
	say(describeRelease(r))
	return r, nil
}

// asRefusedRelease gives status to the error of a release that failed its checks.
func asRefusedRelease(err error, status int) error {
	if errors.Is(err, bundle.ErrReleaseRefused) {
		return &exitError{status, err}
	}
	return err
}

func describeRelease(r *bundle.Release) string {
	return fmt.Sprintf("release %s of %s with the %s kernel, signed by %s", r.Version, r.Date.Format(time.DateOnly), r.Kernel, r.Signer)
}
