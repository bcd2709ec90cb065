// Package slim compiles the hardened guest kernel from Debian's source package.
//
// The compiler and every other tool come from Debian's packages too, and run in
// a user namespace whose root holds nothing else. So the same packages give the
// same bytes on any machine, and no privilege is needed.
package slim

import (
	"bytes"
	"context"
	_ "embed"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"

	"github.com/cloister/cloister/launcher/bundle/internal/debian"
)

var (
	//go:embed config
	config []byte
	//go:embed acpi-fence.patch
	patch []byte
)

// environment replaces all that the kernel would record of its builder.
var environment = []string{
	"PATH=/usr/bin", "LC_ALL=C", "TZ=UTC",
	"KBUILD_BUILD_TIMESTAMP=Thu Jan  1 00:00:00 UTC 1970",
	"KBUILD_BUILD_USER=cloister", "KBUILD_BUILD_HOST=cloister", "KBUILD_BUILD_VERSION=1",
}

// The steps run in /build. A patch that no longer fits exactly is an error.
const (
	unpackStep    = "tar -xf /usr/src/" + SourcePackage + ".tar.xz --strip-components=1 --no-same-owner"
	patchStep     = "patch -p1 --fuzz=0 --forward --batch --input=/acpi-fence.patch"
	configureStep = "make KCONFIG_ALLCONFIG=/config allnoconfig"
	compileStep   = "make -j%d bzImage"
)

// Recipe identifies all that decides the kernel's bytes, apart from the packages.
func Recipe() string {
	return debian.Sum(fmt.Appendf(nil, "%q", [][]string{
		{string(config), string(patch), unpackStep, patchStep, configureStep, compileStep}, environment, Tools, unused,
	})).SHA256
}

// A Kernel is the result of a build.
type Kernel struct {
	// Image is the bzImage, and Config the complete configuration behind it.
	Image, Config []byte
}

// Build compiles the kernel in dir, an empty folder that the caller removes.
// The debs are the files of the source package and the toolchain. Build calls
// stage as each part of the work begins.
func Build(ctx context.Context, dir string, debs []string, stage func(string)) (k Kernel, err error) {
	stage("Unpacking the kernel's source and toolchain")
	if err := install(ctx, dir, debs, map[string][]byte{"config": config, "acpi-fence.patch": patch}); err != nil {
		return k, err
	}
	for _, step := range []string{unpackStep, patchStep, configureStep} {
		if err := run(ctx, dir, step); err != nil {
			return k, err
		}
	}
	if k.Config, err = result(dir, ".config"); err != nil {
		return k, err
	}
	if err := checkConfig(config, k.Config); err != nil {
		return k, err
	}

	stage("Compiling the kernel, which takes several minutes")
	if err := run(ctx, dir, fmt.Sprintf(compileStep, runtime.GOMAXPROCS(0))); err != nil {
		return k, err
	}
	k.Image, err = result(dir, "arch/x86/boot/bzImage")
	return k, err
}

// result reads a file of the build, and follows no link that leads out of dir.
func result(dir, name string) ([]byte, error) {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	defer func() { _ = root.Close() }()
	return root.ReadFile(filepath.Join("build", name))
}

// Release returns what "uname -r" prints under a bzImage.
func Release(image []byte) (string, error) {
	const setupAt, magicAt, versionAt = 0x200, 0x202, 0x20e // from the x86 boot protocol
	if len(image) < versionAt+2 || string(image[magicAt:magicAt+4]) != "HdrS" {
		return "", errors.New("the kernel is not a bzImage")
	}
	at := min(setupAt+int(binary.LittleEndian.Uint16(image[versionAt:])), len(image))
	release, _, ok := bytes.Cut(image[at:min(at+65, len(image))], []byte(" "))
	if !ok || at == setupAt {
		return "", errors.New("the kernel's header has no version")
	}
	return string(release), nil
}
