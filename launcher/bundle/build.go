package bundle

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/cloister/cloister/attest/measure"
	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/launcher/bundle/internal/debian"
	"github.com/cloister/cloister/launcher/bundle/internal/initrd"
	"github.com/cloister/cloister/launcher/bundle/internal/rootfs"
	"github.com/cloister/cloister/launcher/image"
)

// build makes the Debian part from the packages that plan names, and puts it in
// the cache unless accept, which may be nil, refuses its record.
func (b *builder) build(ctx context.Context, plan lock, accept func(lock) error) (lock, error) {
	if err := b.canBuild(); err != nil {
		return lock{}, err
	}
	if err := b.compile(ctx, plan.Packages); err != nil {
		return lock{}, err
	}
	work, err := atomicfile.MkdirTemp(b.Dir)
	if err != nil {
		return lock{}, err
	}
	defer func() { _ = os.RemoveAll(work) }()
	out := filepath.Join(work, "out")
	if err := os.Mkdir(out, 0o755); err != nil {
		return lock{}, err
	}

	trees, discard, err := rootfs.Unpack(ctx, b.archive, work, plan.Packages.unpacked())
	defer discard()
	if err != nil {
		return lock{}, err
	}
	l := lock{Version: plan.Version, Recipe: plan.Recipe, Releases: plan.Releases, Packages: plan.Packages, PlatformFirmware: b.recipe.firmwareRecords()}
	if err := b.buildBoot(out, &l, trees[0], trees[1]); err != nil {
		return lock{}, err
	}
	if err := b.buildImage(ctx, out, filepath.Join(work, "scratch"), &l, trees[2:]); err != nil {
		return lock{}, err
	}
	if accept != nil {
		if err := accept(l); err != nil {
			return lock{}, err
		}
	}
	// Only a damaged record hides a folder from those who look for its packages.
	if _, err := os.Stat(b.debianDir(l)); err == nil && accept == nil {
		if damage := b.checkDebian(l, debian.Blob.Check); damage != nil {
			b.Warn(fmt.Sprintf("repairing the guest bundle: %v", damage))
		}
	}
	if _, err := put(out, recordName, l.encode()); err != nil {
		return lock{}, err
	}
	return l, publish(out, b.debianDir(l))
}

func put(dir, name string, data []byte) (debian.Blob, error) {
	return debian.Sum(data), atomicfile.WriteFile(filepath.Join(dir, name), data, 0o644)
}

func (b *builder) buildBoot(out string, l *lock, firmwareFiles, kernelFiles rootfs.Tree) error {
	firmware, err := firmwareFiles.Read(b.recipe.FirmwareFile)
	if err != nil {
		return err
	}
	if l.Firmware, err = put(out, firmwareName, firmware); err != nil {
		return err
	}

	var kernel []byte
	if l.Packages.kernelKind() == Slim {
		kernel, l.KernelVersion, err = b.slimKernel(l.Packages)
	} else {
		l.KernelVersion = strings.TrimPrefix(l.Packages.Kernel.Name, "linux-image-")
		kernel, err = kernelFiles.Read("boot/vmlinuz-" + l.KernelVersion)
	}
	if err != nil {
		return err
	}
	var major, minor int
	if _, err := fmt.Sscanf(l.KernelVersion, "%d.%d", &major, &minor); err != nil || major < 6 || major == 6 && minor < 12 {
		return fmt.Errorf("%s is not Linux 6.12 or later", l.Packages.Kernel.Name)
	}
	if l.Kernel, err = put(out, kernelName, kernel); err != nil {
		return err
	}

	modules := make(map[string][]initrd.Module)
	for group, wanted := range b.recipe.Modules {
		if modules[group], err = initrd.Modules(wanted, kernelFiles.Paths(), kernelFiles.Read); err != nil {
			return err
		}
	}
	base, err := initrd.Base(modules)
	if err != nil {
		return err
	}
	if l.Modules, err = put(out, modulesName, base); err != nil {
		return err
	}
	l.Digests, err = measure.Hash(measure.Boot{Firmware: filepath.Join(out, firmwareName), Kernel: filepath.Join(out, kernelName)})
	return err
}

func (b *builder) buildImage(ctx context.Context, out, scratch string, l *lock, packages []rootfs.Tree) error {
	tree, err := rootfs.Assemble(packages)
	if err != nil {
		return err
	}
	b.Progress("Compiling Python's modules", 0, 0)
	if err := tree.AddCaches(ctx, scratch); err != nil {
		return err
	}

	b.Progress("Writing the default image", 0, 0)
	r, w := io.Pipe()
	written := make(chan struct{})
	go func() {
		defer close(written)
		w.CloseWithError(tree.WriteTar(w))
	}()
	disk, err := image.Build(ctx, filepath.Join(out, imageName), b.recipe.Config, r)
	r.CloseWithError(err)
	<-written
	if err != nil {
		return fmt.Errorf("default image: %w", err)
	}
	l.ImageRootHash, l.ImageBlocks = disk.RootHash, disk.Blocks
	l.Image, err = debian.SumFile(disk.Path)
	return err
}

// addAgent completes a Debian part with an initrd. It makes the initrd even if
// the cache has one, which costs little more than checking it.
func (b *builder) addAgent(l lock, a *agent, exact *lock) (*Bundle, error) {
	modules := filepath.Join(b.debianDir(l), modulesName)
	base, err := os.ReadFile(modules)
	if err != nil {
		return nil, err
	}
	if debian.Sum(base) != l.Modules {
		return nil, fmt.Errorf("%s has changed", modules)
	}
	temp, err := atomicfile.MkdirTemp(b.Dir)
	if err != nil {
		return nil, err
	}
	defer func() { _ = os.RemoveAll(temp) }()
	if l.Initrd, err = put(temp, initrdName, initrd.WithAgent(base, a.data)); err != nil {
		return nil, err
	}
	d, err := measure.Hash(measure.Boot{Initrd: filepath.Join(temp, initrdName)})
	if err != nil {
		return nil, err
	}
	l.Agent, l.Digests.InitrdSHA256, l.Digests.InitrdSHA384 = a.Blob, d.InitrdSHA256, d.InitrdSHA384
	if exact != nil {
		if err := exact.difference(l); err != nil {
			return nil, err
		}
	}
	lockFile, err := put(temp, lockName, l.encode())
	if err != nil {
		return nil, err
	}

	dir := b.agentDir(l, a.Blob)
	if _, err := os.Stat(dir); err == nil {
		if damage := cmp.Or(l.Initrd.Check(filepath.Join(dir, initrdName)), lockFile.Check(filepath.Join(dir, lockName))); damage != nil {
			b.Warn(fmt.Sprintf("repairing the guest bundle: %v", damage))
		}
	}
	if err := publish(temp, dir); err != nil {
		return nil, err
	}
	b.noteStamp(dir, a.stamp)
	return b.load(dir)
}
