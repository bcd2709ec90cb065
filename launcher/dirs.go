package launcher

import (
	"fmt"
	"os"
	"path/filepath"
)

// Dirs says where Cloister keeps its files.
type Dirs struct {
	// Cache holds what can be made again: bundles, disks and collateral.
	// It holds no key, so CI systems may save and share it.
	Cache string
	// State holds this installation's keys.
	State string
}

// DefaultDirs follows XDG_CACHE_HOME and XDG_STATE_HOME, unless CLOISTER_HOME
// names one folder for everything.
func DefaultDirs() (Dirs, error) {
	if home := os.Getenv("CLOISTER_HOME"); home != "" {
		home, err := filepath.Abs(home)
		return Dirs{Cache: filepath.Join(home, "cache"), State: filepath.Join(home, "state")}, err
	}
	cache, err := xdgDir("XDG_CACHE_HOME", ".cache")
	if err != nil {
		return Dirs{}, err
	}
	state, err := xdgDir("XDG_STATE_HOME", ".local/state")
	return Dirs{Cache: cache, State: state}, err
}

// Simulator returns the folder of the root that signs simulated evidence.
func (d Dirs) Simulator() string { return filepath.Join(d.State, "simulator") }

// Collateral returns the folder of certificates and CRLs fetched from vendors.
func (d Dirs) Collateral() string { return filepath.Join(d.Cache, "collateral") }

// Images returns the folder of root disks.
func (d Dirs) Images() string { return filepath.Join(d.Cache, "images") }

func (d Dirs) bundles() string { return filepath.Join(d.Cache, "bundle") }

func (d Dirs) unclaimed() string { return filepath.Join(d.State, "unclaimed") }

func xdgDir(variable, fallback string) (string, error) {
	// The XDG specification says to ignore a relative path.
	if dir := os.Getenv(variable); filepath.IsAbs(dir) {
		return filepath.Join(dir, "cloister"), nil
	}
	home, err := os.UserHomeDir()
	if err != nil {
		return "", fmt.Errorf("%w: set CLOISTER_HOME to a folder for Cloister's files", err)
	}
	return filepath.Join(home, fallback, "cloister"), nil
}
