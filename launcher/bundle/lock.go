package bundle

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/attest/shared/smallfile"
	"github.com/cloister/cloister/launcher/bundle/internal/debian"
)

const (
	lockVersion = 1
	maxLockSize = 1 << 20
)

// A lock records what a bundle was built from, and what came out. Without
// Agent, Initrd and the initrd's Digests it describes the Debian part alone.
type lock struct {
	Version  int              `json:"version"`
	Recipe   string           `json:"recipe"`
	Releases []debian.Release `json:"releases"`
	Packages selection        `json:"packages"`
	// PlatformFirmware is for the reader. The recipe alone decides what is accepted.
	PlatformFirmware map[string]firmwareRecord `json:"platform_firmware,omitempty"`

	KernelVersion string           `json:"kernel_version"`
	Firmware      debian.Blob      `json:"firmware"`
	Kernel        debian.Blob      `json:"kernel"`
	Modules       debian.Blob      `json:"modules"`
	Image         debian.Blob      `json:"image"`
	ImageRootHash manifest.Bytes32 `json:"image_root_hash"`
	ImageBlocks   uint64           `json:"image_blocks"`

	Agent   debian.Blob     `json:"agent,omitzero"`
	Initrd  debian.Blob     `json:"initrd,omitzero"`
	Digests measure.Digests `json:"digests"`
}

type selection struct {
	Firmware debian.Package   `json:"firmware"`
	Kernel   debian.Package   `json:"kernel"`
	Image    []debian.Package `json:"image"`
	// Toolchain compiles a slim kernel, whose source is then Kernel.
	Toolchain []debian.Package `json:"toolchain,omitempty"`
}

func (s selection) all() []debian.Package { return s.withToolchain(s.unpacked()) }

func (s selection) unpacked() []debian.Package {
	return append([]debian.Package{s.Firmware, s.Kernel}, s.Image...)
}

func (l lock) debianPart() lock {
	l.Agent, l.Initrd = debian.Blob{}, debian.Blob{}
	l.Digests.InitrdSHA256, l.Digests.InitrdSHA384 = "", ""
	return l
}

func (l lock) encode() []byte {
	data, err := json.MarshalIndent(l, "", "  ")
	if err != nil {
		panic(err) // parseLock refuses what would fail
	}
	return append(data, '\n')
}

func readLock(path string) (lock, error) {
	data, err := smallfile.Read(path, maxLockSize)
	if err != nil {
		return lock{}, fmt.Errorf("lock file: %w", err)
	}
	l, err := parseLock(data)
	if err != nil {
		return lock{}, fmt.Errorf("lock file %s: %w", path, err)
	}
	return l, nil
}

func parseLock(data []byte) (l lock, err error) {
	data = smallfile.Text(data)
	var head struct{ Version int }
	if err := json.Unmarshal(data, &head); err != nil {
		return l, fmt.Errorf("not a bundle's lock file: %w", err)
	}
	if head.Version == 0 {
		return l, errors.New("not a bundle's lock file: it has no version")
	} else if head.Version != lockVersion {
		return l, fmt.Errorf("its format is version %d and this Cloister reads version %d: use the Cloister that wrote it", head.Version, lockVersion)
	}
	dec := json.NewDecoder(bytes.NewReader(data))
	dec.DisallowUnknownFields()
	if err := dec.Decode(&l); err != nil {
		return l, err
	}
	if _, err := json.Marshal(l); err != nil { // some dates parse but do not print
		return l, err
	}
	seen := map[string]bool{}
	for _, p := range l.Packages.all() {
		if err := p.Validate(); err != nil {
			return l, err
		}
		if seen[p.Name] {
			return l, fmt.Errorf("package %s is listed twice", p.Name)
		}
		seen[p.Name] = true
	}
	return l, nil
}

// difference says how got, a rebuild, departs from l. It is nil if it does not.
func (l lock) difference(got lock) error {
	for _, f := range []struct {
		name      string
		want, got debian.Blob
	}{
		{"firmware", l.Firmware, got.Firmware}, {"kernel", l.Kernel, got.Kernel}, {"modules", l.Modules, got.Modules},
		{"image", l.Image, got.Image}, {"initrd", l.Initrd, got.Initrd},
	} {
		if f.want.SHA256 != f.got.SHA256 {
			return fmt.Errorf("the rebuilt %s differs from the lock file: expected SHA-256 %.64q, actual %q", f.name, f.want.SHA256, f.got.SHA256)
		}
	}
	got.Releases = l.Releases
	if !bytes.Equal(l.encode(), got.encode()) {
		return errors.New("the lock file's sizes or digests are not those of the files that it names")
	}
	return nil
}
