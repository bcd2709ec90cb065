package slim

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path"

	"github.com/cloister/cloister/launcher/bundle/internal/debian"
)

// SourcePackage holds the kernel's source, with Debian's patches applied.
const SourcePackage = "linux-source-6.12"

// Tools, with what they depend on, are all that the build can run or read.
var Tools = []string{
	"base-files", "bash", "bc", "bison", "busybox-static", "coreutils", "dash", "diffutils", "findutils", "flex", "gcc", "grep",
	"libc6-dev", "libelf-dev", "make", "mawk", "patch", "perl-base", "sed", "tar", "xz-utils", "zstd",
}

// unused are dependencies that only maintainer scripts and sanitizers use.
var unused = []string{
	"debconf", "debianutils", "dpkg",
	"libasan8", "libhwasan0", "liblsan0", "libtsan2", "libubsan1",
}

// Choose returns the newest source package and toolchain in x.
func Choose(x *debian.Index) (source debian.Package, toolchain []debian.Package, err error) {
	if source, err = x.Lookup(SourcePackage); err != nil {
		return source, nil, err
	}
	toolchain, err = x.Resolve(Tools, unused)
	return source, toolchain, err
}

// install makes a root file system in dir from .deb files and a few others. It
// runs none of the packages' scripts, and makes the one link that would be missed.
func install(ctx context.Context, dir string, debs []string, files map[string][]byte) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer func() { _ = root.Close() }()
	for _, deb := range debs {
		if err := debian.Walk(ctx, deb, func(h *tar.Header, r io.Reader) error { return extract(root, h, r) }); err != nil {
			return fmt.Errorf("unpack %s: %w", path.Base(deb), err)
		}
	}
	for name, data := range files {
		if err := root.WriteFile(name, data, 0o644); err != nil {
			return err
		}
	}
	return errors.Join(root.Symlink("mawk", "usr/bin/awk"), root.Mkdir("build", 0o755))
}

// extract keeps no owner, time or set-id bit. The root keeps every name, and
// every link that it follows, inside.
func extract(root *os.Root, h *tar.Header, r io.Reader) error {
	switch h.Typeflag {
	case tar.TypeDir:
		return root.MkdirAll(h.Name, 0o755)
	case tar.TypeSymlink:
		return root.Symlink(h.Linkname, h.Name)
	case tar.TypeLink:
		return root.Link(h.Linkname, h.Name)
	case tar.TypeReg:
		f, err := root.OpenFile(h.Name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644|os.FileMode(h.Mode)&0o111)
		if err != nil {
			return err
		}
		_, err = io.Copy(f, r)
		return errors.Join(err, f.Close())
	}
	return fmt.Errorf("unexpected kind of file %q", h.Typeflag)
}
