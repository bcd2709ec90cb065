package remote

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/shared/atomicfile"
)

// simulatorFiles are those that package sim keeps, less its lock.
var simulatorFiles = []string{"authority.json", "roots.pem", "tpm-maker.json"}

var errShared = errors.New("a shared identity and its tenants are changed in the runner's folder that they were exported from")

// Export writes into dir what the runners of a Fleet have in common, for their Shared:
// the identity, the tenants, and from the first call with simulate on, a simulator
// that is theirs alone. No token is among it. A server that reads dir follows a later
// Export's tenants.
func (h Home) Export(dir string, simulate bool) error {
	key, err := h.identity()
	if err != nil {
		return err
	} else if _, err := h.register(); err != nil {
		return err
	}
	if other, err := (Home{Dir: dir}).identity(); err == nil && !other.Equal(key) {
		return fmt.Errorf("%s has the identity of another runner, which would be lost", dir)
	}
	// Whatever else is there would be handed to the runners too.
	entries, _ := os.ReadDir(dir) // MkdirAll says what is wrong
	for _, e := range entries {
		if name := e.Name(); name != identityFile && name != tenantsFile && !slices.Contains(simulatorFiles, name) {
			return fmt.Errorf("%s holds %q, and must be empty or an earlier export", dir, name)
		}
	}
	sources, simulator := []string{h.path(identityFile), h.path(tenantsFile)}, h.path("simulator")
	if _, err := os.Stat(simulator); simulate || err == nil {
		for _, platform := range attest.Platforms().Plain() {
			if _, err := Roots(simulator, platform); err != nil {
				return err
			}
		}
		for _, name := range simulatorFiles {
			sources = append(sources, filepath.Join(simulator, name))
		}
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	for _, source := range sources {
		data, err := os.ReadFile(source)
		if err == nil {
			err = atomicfile.WriteFile(filepath.Join(dir, filepath.Base(source)), data, 0o600)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// checkShared keeps each runner from making roots of its own, which no policy would name.
func (h Home) checkShared(platforms []attest.Platform) error {
	if h.Shared == "" || !slices.ContainsFunc(platforms, func(p attest.Platform) bool { return !p.Confidential() }) {
		return nil
	}
	for _, name := range simulatorFiles {
		if _, err := os.Stat(filepath.Join(h.Shared, name)); errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf(`%s lacks %s, which a platform without a TEE needs: "cloister serve export --simulate" adds it`, h.Shared, name)
		}
	}
	return nil
}
