package bundle

import (
	"archive/tar"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/klauspost/compress/zstd"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/launcher/bundle/internal/debian"
)

const (
	agentName = "cloister-guest"
	// referenceCPUs is the most that a release lists an SEV-SNP measurement for.
	referenceCPUs = 64
)

// A member is a file in a release's archive, which has them in the order of members.
type member struct {
	name string
	debian.Blob
}

// members lists all that cannot be made from the rest. The initrd can.
func (l lock) members() []member {
	list := []member{{agentName, l.Agent}, {firmwareName, l.Firmware}, {kernelName, l.Kernel}, {modulesName, l.Modules}, {imageName, l.Image}}
	for _, platform := range slices.Sorted(maps.Keys(l.PlatformFirmware)) {
		file := l.PlatformFirmware[platform].File
		if m := (member{ovmfName(file), file}); !slices.Contains(list, m) {
			list = append(list, m)
		}
	}
	return list
}

// Publish sets up a bundle for each of guests, and writes their archives, lock
// files and measurements in dir. It is for "make dist", which then signs the folder.
func Publish(ctx context.Context, dir, version string, date time.Time, guests ...Options) error {
	var stores []*store
	for _, o := range guests {
		s, err := newStore(o)
		if err != nil {
			return err
		}
		stores = append(stores, s)
	}
	return publishRelease(ctx, dir, releaseRecord{Version: version, Date: date}, stores...)
}

func publishRelease(ctx context.Context, dir string, r releaseRecord, stores ...*store) error {
	r.Format, r.Guests = releaseFormat, map[string]guestRecord{}
	for _, s := range stores {
		// Nothing that the publisher's cache has seen may show in a release.
		s.Pinned = s.Lock == ""
		b, err := s.setup(ctx)
		if s.Pinned && errors.Is(err, debian.ErrDropped) {
			return fmt.Errorf("%w\n\"make pins\" pins Debian's current packages", err)
		} else if err != nil {
			return err
		}
		published := b.record
		if s.Pinned {
			published.Releases = s.pins.Releases
		}
		base := "cloister_" + strings.TrimPrefix(r.Version, "v") + "_guest-" + b.KernelKind
		g := guestRecord{Archive: base + ".tar.zst", Lock: base + ".lock", ImageRootHash: b.Image.RootHash, ImageBlocks: b.Image.Blocks}
		if g.References, err = s.references(ctx, b); err != nil {
			return err
		}
		if _, err := put(dir, g.Lock, published.encode()); err != nil {
			return err
		}
		if err := s.writeArchive(filepath.Join(dir, g.Archive), b.record); err != nil {
			return err
		}
		r.Guests[b.KernelKind] = g
	}
	data, err := json.MarshalIndent(r, "", "  ")
	if err == nil {
		_, err = put(dir, releaseName, append(data, '\n'))
	}
	return err
}

// references also puts each platform's firmware in the cache.
func (s *store) references(ctx context.Context, b *Bundle) (list []reference, err error) {
	for _, platform := range attest.Platforms().Names() {
		if _, pinned := s.recipe.PlatformFirmware[platform]; !pinned && !attest.Platform(platform).Simulated() {
			continue
		}
		outer := s.outer()
		outer.Platform = platform
		if b.ovmf, err = outer.firmware(ctx); err != nil {
			return nil, err
		}
		first, last := 0, 0
		if measure.Covers(attest.Platform(platform)).CPUs {
			first, last = 1, referenceCPUs
		}
		for cpus := first; cpus <= last; cpus++ {
			m, err := b.Measurement(platform, max(cpus, 1))
			if err != nil {
				return nil, err
			}
			ref := reference{Platform: platform, CPUs: cpus, Measurement: m.Digest, RTMRs: make([]*attest.Hex, len(m.RTMRs)), PCRs: map[int]attest.Hex{}}
			for i, value := range m.RTMRs {
				if value != nil {
					ref.RTMRs[i] = new(attest.Hex(value))
				}
			}
			for n, value := range m.PCRs {
				ref.PCRs[n] = value
			}
			list = append(list, ref)
		}
	}
	return list, s.outer().exchangeFirmware(ctx)
}

func (s *store) writeArchive(path string, l lock) (err error) {
	f, err := os.Create(path)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	z, err := zstd.NewWriter(f, zstd.WithEncoderConcurrency(1))
	if err != nil {
		return err
	}
	w := tar.NewWriter(z)
	for _, m := range l.members() {
		from := filepath.Join(s.debianDir(l), m.name)
		if m.name == agentName {
			from = s.Agent
		} else if strings.HasPrefix(m.name, ovmfPrefix) {
			from = filepath.Join(s.outer().Dir, m.name)
		}
		if err := m.add(w, from); err != nil {
			return err
		}
	}
	return errors.Join(w.Close(), z.Close())
}

func (m member) add(w *tar.Writer, from string) error {
	f, err := os.Open(from)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	if err := w.WriteHeader(&tar.Header{Name: m.name, Size: m.Size, Mode: 0o644, ModTime: time.Unix(0, 0)}); err != nil {
		return err
	}
	_, err = io.Copy(w, f)
	return err
}
