package bundle

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/launcher/bundle/internal/debian"
)

// installed is a platform's firmware in the cache.
type installed struct {
	ovmf
	platform, path string
}

func ovmfName(file debian.Blob) string { return ovmfPrefix + shortHash([]byte(file.SHA256)) }

func (s *store) firmwarePath(o ovmf) string { return filepath.Join(s.Dir, ovmfName(o.File)) }

// firmware returns that of Options.Platform, or nil if it has none of its own.
// The download reads no index: the hashes in the recipe say all that one would.
func (s *store) firmware(ctx context.Context) (*installed, error) {
	o, ok := s.recipe.PlatformFirmware[s.Platform]
	if !ok {
		if s.Firmware != "" {
			return nil, errors.New("firmware can be supplied only for the platform snp, tdx or tpm")
		}
		return nil, nil
	}
	source := s.Firmware
	if source != "" {
		if err := s.checkSupplied(o); err != nil {
			return nil, err
		}
	} else if s.Packages != "" {
		source = o.findIn(s.Packages)
	}
	if err := s.install(ctx, o, source); err != nil {
		return nil, s.withCure(err)
	}
	return &installed{o, s.Platform, s.firmwarePath(o)}, nil
}

func (s *store) checkSupplied(o ovmf) error {
	sum, err := sumFirmware(s.Firmware)
	if err != nil || sum == o.File || sum == o.Package.Blob {
		return err
	}
	if _, err := s.recipe.recognize(s.Platform, &measure.Boot{Firmware: s.Firmware}); err != nil {
		return fmt.Errorf("%w: %s needs %s", err, s.Platform, o)
	}
	return fmt.Errorf("firmware %s is not %s, the one build accepted for %s: expected SHA-256 %s, actual %s", s.Firmware, o, s.Platform, o.File.SHA256, sum.SHA256)
}

// findIn returns a file in dir that is the firmware or its package, or "".
func (o ovmf) findIn(dir string) string {
	path, ok := o.File.Find(dir)
	if !ok {
		path, _ = o.Package.Find(dir)
	}
	return path
}

// install puts o in the cache, from a file or package or else from the mirror.
func (s *store) install(ctx context.Context, o ovmf, source string) error {
	path := s.firmwarePath(o)
	if o.File.Check(path) == nil {
		return nil
	}
	b, release, err := s.newBuilder(ctx)
	if err != nil {
		return err
	}
	defer release()
	damage := o.File.Check(path)
	if damage == nil {
		return nil
	} else if !errors.Is(damage, os.ErrNotExist) {
		s.Warn(fmt.Sprintf("repairing the guest bundle: %v", damage))
	}
	if source == "" {
		source = b.archive.Path(o.Package)
		err := b.archive.Fetch(ctx, []debian.Package{o.Package}, func(context.Context, debian.Package) error { return nil })
		if isUnavailable(err) {
			return fmt.Errorf("firmware for %s: %w\nwith a copy of that package or of its %s, run \"cloister setup --platform %s --firmware FILE\"",
				s.Platform, err, filepath.Base(o.Member), s.Platform)
		} else if err != nil {
			return err
		}
	}
	data, err := o.read(ctx, source)
	if err != nil {
		return err
	}
	return atomicfile.WriteFile(path, data, 0o644)
}

// read returns the firmware, given it or its package.
func (o ovmf) read(ctx context.Context, path string) (data []byte, err error) {
	if o.Package.Check(path) != nil {
		data, err = os.ReadFile(path)
	} else {
		err = debian.Walk(ctx, path, func(h *tar.Header, r io.Reader) (err error) {
			if h.Name == o.Member {
				data, err = io.ReadAll(io.LimitReader(r, o.File.Size+1))
			}
			return err
		})
	}
	if sum := debian.Sum(data); err == nil && sum != o.File {
		err = fmt.Errorf("%s does not hold %s: expected SHA-256 %s, actual %s", path, o, o.File.SHA256, sum.SHA256)
	}
	return data, err
}

// exchangeFirmware treats firmware as Setup treats packages: with a lock it takes
// what the folder has, and without one it saves there what the cache has.
func (s *store) exchangeFirmware(ctx context.Context) error {
	if s.Packages == "" {
		return nil
	}
	for _, o := range s.recipe.PlatformFirmware {
		var err error
		switch saved := o.findIn(s.Packages); {
		case s.Lock != "" && saved != "":
			err = s.install(ctx, o, saved)
		case s.Lock == "" && saved == "":
			if data, missing := o.read(ctx, s.firmwarePath(o)); missing == nil {
				err = atomicfile.WriteFile(filepath.Join(s.Packages, o.Package.Name+"_"+o.Package.Version+".fd"), data, 0o644)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}
