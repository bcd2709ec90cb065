package main

import (
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/cloister/cloister/launcher/bundle/internal/debian"
	"github.com/cloister/cloister/launcher/bundle/internal/rootfs"
	"github.com/cloister/cloister/launcher/internal/agent"
)

const (
	containerUser       = 65532
	containerHome       = "/var/lib/cloister"
	containerLockEnding = "_image.lock"
)

var (
	containerPackages = []string{"base-files", "ca-certificates", "qemu-system-x86", "swtpm"}
	// Only maintainer scripts use these, and none is run.
	containerWithout = []string{"adduser", "debconf", "debianutils", "dpkg", "init-system-helpers", "openssl", "awk"}
)

// A containerLock is enough to make the same image again.
type containerLock struct {
	Version  int              `json:"version"`
	Packages []debian.Package `json:"packages"`
}

func readJSON[T any](path string) (value T, err error) {
	data, err := os.ReadFile(path)
	if err == nil {
		if err = json.Unmarshal(data, &value); err != nil {
			err = fmt.Errorf("%s: %w", path, err)
		}
	}
	return value, err
}

func writeJSON[T any](r *release, ending string, value T) error {
	data, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	return r.write(ending, append(data, '\n'))
}

func (r *release) writeContainer(ctx context.Context, p programs, s sharedFiles) error {
	r.say("Making the container image")
	archive, err := debian.NewArchive(filepath.Join(r.cache, "container"), debian.ChooseMirror(""), r.progress)
	if err != nil {
		return err
	}
	defer archive.Mirror.Close()
	packages, err := r.chooseContainer(ctx, archive)
	if err != nil {
		return err
	}
	trees, discard, err := rootfs.Unpack(ctx, archive, r.work, packages)
	defer discard()
	if err != nil {
		return err
	}
	if r.packages != "" && r.from == "" {
		if err := archive.Export(r.packages, packages); err != nil {
			return err
		}
	}
	system, err := rootfs.Assemble(trees)
	if err != nil {
		return err
	}
	own := withFolders(append(installedPrograms(p, native, s), containerFiles(packages)...))
	image, err := r.assemble(system.WriteTar, func(w io.Writer) error { return r.writeTar(w, own) })
	if err != nil {
		return err
	}
	return errors.Join(r.writeLayout(image), writeJSON(r, containerLockEnding, containerLock{1, packages}))
}

func (r *release) chooseContainer(ctx context.Context, archive *debian.Archive) ([]debian.Package, error) {
	if path, err := r.earlier(containerLockEnding); err != nil {
		return nil, err
	} else if path != "" {
		return r.lockedPackages(archive, path)
	}
	index, err := archive.Index(ctx, []string{"trixie", "trixie-security"})
	if err != nil {
		return nil, err
	}
	// The release's own QEMU is too old for TDX.
	backports, err := archive.Index(ctx, []string{"trixie-backports"})
	if err != nil {
		return nil, err
	}
	index.Take(backports, "qemu-", "seabios")
	packages, err := index.Resolve(containerPackages, containerWithout)
	if err == nil {
		archive.Prune(packages, index.Files)
	}
	return packages, err
}

func (r *release) lockedPackages(archive *debian.Archive, path string) ([]debian.Package, error) {
	lock, err := readJSON[containerLock](path)
	if err != nil {
		return nil, err
	} else if lock.Version != 1 {
		return nil, fmt.Errorf("%s is not a lock file of version 1", path)
	}
	for _, p := range lock.Packages {
		if err := p.Validate(); err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
	}
	if r.packages != "" {
		unsigned, err := archive.Import(r.packages, lock.Packages, nil)
		if len(unsigned) > 0 {
			err = fmt.Errorf("no signed index in %s lists %s", r.packages, strings.Join(unsigned, ", "))
		}
		return lock.Packages, err
	}
	return lock.Packages, nil
}

func containerFiles(packages []debian.Package) []file {
	// Scanners learn from this which of Debian's advisories apply.
	var status []byte
	for _, p := range packages {
		status = fmt.Appendf(status, "Package: %s\nStatus: install ok installed\nArchitecture: %s\nSource: %s\nVersion: %s\n\n", p.Name, architecture(p), source(p), p.Version)
	}
	return []file{
		{name: "var/lib/dpkg/status", data: status},
		{name: "etc/passwd", data: fmt.Appendf(nil, "root:x:0:0:root:/root:/nonexistent\ncloister:x:%d:%[1]d:cloister:%s:/nonexistent\n", containerUser, containerHome)},
		{name: "etc/group", data: fmt.Appendf(nil, "root:x:0:\ncloister:x:%d:\n", containerUser)},
		{name: containerHome[1:] + "/", owner: containerUser},
	}
}

func architecture(p debian.Package) string {
	return strings.TrimSuffix(p.Path[strings.LastIndex(p.Path, "_")+1:], ".deb")
}

// source is the name of the source package, after which the pool names its folders.
func source(p debian.Package) string { return path.Base(path.Dir(p.Path)) }

func (r *release) assemble(layers ...func(io.Writer) error) (v1.Image, error) {
	image, err := mutate.ConfigFile(mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON), &v1.ConfigFile{
		Architecture: "amd64", OS: "linux", Created: v1.Time{Time: r.date}, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{
			Entrypoint: []string{"/usr/bin/cloister"}, User: fmt.Sprintf("%d:%[1]d", containerUser), WorkingDir: containerHome,
			Env: []string{"PATH=/usr/sbin:/usr/bin", "HOME=" + containerHome, "CLOISTER_HOME=" + containerHome},
			Labels: map[string]string{
				"org.opencontainers.image.title": "cloister", "org.opencontainers.image.version": r.version, "org.opencontainers.image.source": "https://" + agent.Module,
			},
		},
	})
	if err != nil {
		return nil, err
	}
	for i, write := range layers {
		data, err := gzipped(gzip.BestSpeed, write)
		path := filepath.Join(r.work, fmt.Sprint("layer", i))
		if err := errors.Join(err, os.WriteFile(path, data, 0o644)); err != nil {
			return nil, err
		}
		layer, err := tarball.LayerFromFile(path, tarball.WithMediaType(types.OCILayer))
		if err != nil {
			return nil, err
		}
		if image, err = mutate.Append(image, mutate.Addendum{Layer: layer, History: v1.History{Created: v1.Time{Time: r.date}}}); err != nil {
			return nil, err
		}
	}
	return image, nil
}

func (r *release) writeLayout(image v1.Image) error {
	dir, tag := filepath.Join(r.work, "oci"), strings.ReplaceAll(r.version[1:], "+", "_")
	oci, err := layout.Write(dir, empty.Index)
	if err != nil {
		return err
	}
	err = oci.AppendImage(image, layout.WithPlatform(v1.Platform{OS: "linux", Architecture: "amd64"}),
		layout.WithAnnotations(map[string]string{"org.opencontainers.image.ref.name": tag, "io.containerd.image.name": "localhost/cloister:" + tag}))
	if err != nil {
		return err
	}
	var files []file
	err = fs.WalkDir(os.DirFS(dir), ".", func(name string, e fs.DirEntry, err error) error {
		if err == nil && !e.IsDir() {
			files = append(files, file{name: name, path: filepath.Join(dir, name)})
		}
		return err
	})
	if err != nil {
		return err
	}
	f, err := os.Create(filepath.Join(r.out, r.name("_image.tar")))
	if err != nil {
		return err
	}
	return errors.Join(r.writeTar(f, withFolders(files)), f.Close())
}
