package bundle

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/launcher/bundle/internal/debian"
	"github.com/cloister/cloister/launcher/bundle/internal/slim"
)

// The kernels that a bundle can have.
const (
	// Stock is Debian's cloud kernel, unmodified.
	Stock = "stock"
	// Slim is compiled from Debian's source, and hardened against the host.
	Slim = "slim"
)

// ErrSlimNotBuilt is what Open returns rather than start a long compilation.
var ErrSlimNotBuilt = errors.New(`the slim kernel is not built: "cloister setup --kernel slim" compiles it, which takes several minutes`)

// Slim bundles have a cache of their own, slim/, laid out like the one that it
// lies in. Its own lock keeps a compilation out of the way of stock runs. It
// also holds kernel-HASH/, a compiled kernel, so that a new image or firmware
// does not cost another compilation.
const (
	kernelPrefix = "kernel-"
	configName   = "config"
	sumName      = "sha256"
)

// A compiler is package slim, or a quick stand-in under test.
type compiler struct {
	possible func() error
	build    func(ctx context.Context, dir string, debs []string, stage func(string)) (slim.Kernel, error)
}

func (s selection) kernelKind() string {
	if s.Kernel.Name == slim.SourcePackage {
		return Slim
	}
	return Stock
}

func (s selection) setupCommand() string {
	if s.kernelKind() == Slim {
		return "cloister setup --kernel slim"
	}
	return "cloister setup"
}

// withToolchain adds the packages of the toolchain that are not there already.
func (s selection) withToolchain(packages []debian.Package) []debian.Package {
	for _, p := range s.Toolchain {
		if !slices.Contains(packages, p) {
			packages = append(packages, p)
		}
	}
	return packages
}

func checkKernelKind(kind string) error {
	if kind != Stock && kind != Slim {
		return fmt.Errorf("unknown kernel %.40q: want %s or %s", kind, Stock, Slim)
	}
	return nil
}

// chooseKernel settles Options.Kernel, and turns s to the slim cache if need be.
func (s *store) chooseKernel() error {
	if err := checkKernelKind(cmp.Or(s.Kernel, Stock)); err != nil {
		return err
	}
	// A lock file that cannot be read is reported where it is needed.
	if l, err := readLock(s.Lock); err == nil {
		kind := l.Packages.kernelKind()
		if s.Kernel != "" && s.Kernel != kind {
			return fmt.Errorf("lock file %s is for the %s kernel, not the %s one", s.Lock, kind, s.Kernel)
		}
		s.Kernel = kind
	}
	if s.Kernel == Slim {
		s.Dir = filepath.Join(s.Dir, Slim)
		s.recipe.Modules, s.recipe.SlimKernel = nil, slim.Recipe()
		s.compiler = compiler{slim.Possible, slim.Build}
	}
	return nil
}

// outer returns s with the cache that Options named. Platform firmware is kept
// there for both kernels, so that a copy supplied once serves either.
func (s *store) outer() *store {
	o := *s
	if s.Kernel == Slim {
		o.Dir = filepath.Dir(s.Dir)
	}
	return &o
}

// refuseToCompile keeps Open to what it can do quickly, which is all but compiling.
func (s *store) refuseToCompile() error {
	if s.Kernel != Slim {
		return nil
	}
	want, err := s.asked()
	if err != nil {
		return err
	}
	// The compiled kernel is needed only to make or mend the Debian part.
	if record, ok := s.built(want); ok && s.checkDebian(record, debian.Blob.Check) == nil {
		return nil
	}
	if _, err := s.compiled(want.Packages); err != nil {
		return errors.Join(ErrSlimNotBuilt, s.canBuild())
	}
	return nil
}

func (s selection) kernelInputs() []debian.Package {
	return append([]debian.Package{s.Kernel}, s.Toolchain...)
}

func (s *store) kernelDir(packages selection) string {
	key := s.recipe.SlimKernel
	for _, p := range packages.kernelInputs() {
		key += p.SHA256
	}
	return filepath.Join(s.Dir, kernelPrefix+shortHash([]byte(key)))
}

func (s *store) neededKernels() (dirs []string) {
	for _, plan := range s.needed() {
		dirs = append(dirs, s.kernelDir(plan.Packages))
	}
	return dirs
}

// compiled returns the kernel that this cache has compiled from the packages.
func (s *store) compiled(packages selection) ([]byte, error) {
	dir := s.kernelDir(packages)
	kernel, err := os.ReadFile(filepath.Join(dir, kernelName))
	if err != nil {
		return nil, err
	}
	if sum, _ := os.ReadFile(filepath.Join(dir, sumName)); string(sum) != debian.Sum(kernel).SHA256 {
		return nil, fmt.Errorf("%s has changed", filepath.Join(dir, kernelName))
	}
	return kernel, nil
}

// compile makes sure that the cache has the kernel, if the packages are for a slim one.
func (b *builder) compile(ctx context.Context, packages selection) error {
	if packages.kernelKind() != Slim {
		return nil
	}
	if _, err := b.compiled(packages); err == nil {
		return nil
	}
	if err := b.compiler.possible(); err != nil {
		return err
	}
	var debs []string
	for _, p := range packages.kernelInputs() {
		debs = append(debs, b.archive.Path(p))
	}
	if err := b.archive.Fetch(ctx, packages.kernelInputs(), func(context.Context, debian.Package) error { return nil }); err != nil {
		return err
	}
	work, err := atomicfile.MkdirTemp(b.Dir)
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(work) }()
	root, out := filepath.Join(work, "root"), filepath.Join(work, "out")
	if err := errors.Join(os.Mkdir(root, 0o755), os.Mkdir(out, 0o755)); err != nil {
		return err
	}
	k, err := b.compiler.build(ctx, root, debs, func(what string) { b.Progress(what, 0, 0) })
	if err != nil {
		return err
	}
	for name, data := range map[string][]byte{kernelName: k.Image, configName: k.Config, sumName: []byte(debian.Sum(k.Image).SHA256)} {
		if _, err := put(out, name, data); err != nil {
			return err
		}
	}
	if err := publish(out, b.kernelDir(packages)); err != nil {
		return err
	}
	b.expireFolders(b.Dir, kernelPrefix, append(b.neededKernels(), b.kernelDir(packages))...)
	return nil
}

// slimKernel returns the compiled kernel and its version.
func (b *builder) slimKernel(packages selection) (kernel []byte, version string, err error) {
	if kernel, err = b.compiled(packages); err == nil {
		version, err = slim.Release(kernel)
	}
	return kernel, version, err
}
