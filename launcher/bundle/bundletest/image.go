// Package bundletest gives tests the real bundle, and makes images from Debian's
// packages for those that need more than the default image has.
package bundletest

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/cloister/cloister/attest/shared/atomicfile"
	"github.com/cloister/cloister/launcher/bundle/internal/debian"
	"github.com/cloister/cloister/launcher/bundle/internal/rootfs"
	"github.com/cloister/cloister/launcher/internal/cache"
)

var (
	base = []string{"base-files", "busybox", "ca-certificates", "coreutils", "dash", "grep", "libc-bin", "sed"}
	// Only maintainer scripts use these, and none is run.
	without = []string{"adduser", "debconf", "debianutils", "dpkg", "init-system-helpers"}
)

// The paths stand in for the links that update-alternatives would make.
const config = `{"architecture":"amd64","os":"linux","config":{"Cmd":["sh"],"Env":["LANG=C.UTF-8",
"PATH=/usr/local/bin:/usr/lib/postgresql/17/bin:/usr/bin:/usr/sbin",
"LD_LIBRARY_PATH=/usr/lib/x86_64-linux-gnu/blas:/usr/lib/x86_64-linux-gnu/lapack"]},
"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}`

// Image returns the path of an OCI folder that holds a shell, the packages and
// all that they depend on. It is made once, in dir, which processes may share.
func Image(ctx context.Context, dir, mirror string, packages ...string) (string, error) {
	packages = slices.Sorted(slices.Values(slices.Concat(base, packages)))
	folder := filepath.Join(dir, fmt.Sprintf("image-%.8x", sha256.Sum256(fmt.Append(nil, packages, without, config))))
	if _, err := os.Stat(folder); err == nil {
		return folder, nil
	}
	archive, err := debian.NewArchive(filepath.Join(dir, "packages"), mirror, func(string, int64, int64) {})
	if err != nil {
		return "", err
	}
	defer archive.Mirror.Close()
	unlock, err := cache.Lock(ctx, filepath.Join(dir, "lock"), func() {})
	if err != nil {
		return "", err
	}
	defer unlock()
	if _, err := os.Stat(folder); err == nil {
		return folder, nil
	}
	work, err := atomicfile.MkdirTemp(dir)
	if err != nil {
		return "", err
	}
	defer func() { _ = os.RemoveAll(work) }()
	if err := build(ctx, archive, work, packages); err != nil {
		return "", err
	}
	return folder, os.Rename(filepath.Join(work, "oci"), folder)
}

func build(ctx context.Context, archive *debian.Archive, work string, names []string) error {
	index, err := archive.Index(ctx, []string{"trixie", "trixie-security"})
	if err != nil {
		return err
	}
	packages, err := index.Resolve(names, without)
	if err != nil {
		return err
	}
	trees, discard, err := rootfs.Unpack(ctx, archive, work, packages)
	defer discard()
	if err != nil {
		return err
	}
	tree, err := rootfs.Assemble(trees)
	if err != nil {
		return err
	}
	if err := tree.AddCaches(ctx, filepath.Join(work, "caches")); err != nil {
		return err
	}
	return writeLayout(filepath.Join(work, "oci"), tree)
}

func writeLayout(dir string, tree rootfs.Tree) error {
	blobs := filepath.Join(dir, "blobs", "sha256")
	if err := os.MkdirAll(blobs, 0o755); err != nil {
		return err
	}
	f, err := os.CreateTemp(blobs, "layer")
	if err != nil {
		return err
	}
	if err := errors.Join(tree.WriteTar(f), f.Close()); err != nil {
		return err
	}
	layer, err := debian.SumFile(f.Name())
	if err != nil {
		return err
	}
	errs := []error{os.Rename(f.Name(), filepath.Join(blobs, layer.SHA256))}
	describe := func(kind string, b debian.Blob) string {
		return fmt.Sprintf(`{"mediaType":"application/vnd.oci.image.%s","digest":"sha256:%s","size":%d}`, kind, b.SHA256, b.Size)
	}
	put := func(kind string, data []byte) string {
		b := debian.Sum(data)
		errs = append(errs, os.WriteFile(filepath.Join(blobs, b.SHA256), data, 0o644))
		return describe(kind, b)
	}
	manifest := put("manifest.v1+json", fmt.Appendf(nil, `{"schemaVersion":2,"config":%s,"layers":[%s]}`,
		put("config.v1+json", fmt.Appendf(nil, config, layer.SHA256)), describe("layer.v1.tar", layer)))
	return errors.Join(append(errs,
		os.WriteFile(filepath.Join(dir, "oci-layout"), []byte(`{"imageLayoutVersion":"1.0.0"}`), 0o644),
		os.WriteFile(filepath.Join(dir, "index.json"), fmt.Appendf(nil, `{"schemaVersion":2,"manifests":[%s]}`, manifest), 0o644),
	)...)
}
