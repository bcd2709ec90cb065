// Package oci reads container images from registries, OCI layouts and the
// archives of `docker save`.
//
// All three take one path here, on which every document and layer is bounded
// and checked against its digest. No digest is reported that was not computed.
package oci

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"hash"
	"io"
	"regexp"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/shared/smallfile"
)

const (
	maxDocument = 4 << 20 // an index, a manifest or a configuration
	maxLayers   = 256
	maxNesting  = 4 // of indexes
)

var validDigest = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)

func digestOf(b []byte) string { return fmt.Sprintf("sha256:%x", sha256.Sum256(b)) }

func checkDigest(what, expected string, actual hash.Hash) error {
	if got := "sha256:" + hex.EncodeToString(actual.Sum(nil)); got != expected {
		return fmt.Errorf("%s does not match its digest: expected %.80s, actual %s", what, expected, got)
	}
	return nil
}

// descriptor points to a blob: by digest or, in an archive without one, by file name.
type descriptor struct {
	Digest       string
	Size         int64
	Platform     *platform
	ArtifactType string
	Annotations  map[string]string

	file     string
	manifest bool // registries serve these at another address
}

// attachment reports whether an index's entry is a signature, an attestation or the
// like. Each tool marks those in its own way.
func (d descriptor) attachment() bool {
	// Some give an image the type of its configuration.
	imageTypes := []string{"", "application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json"}
	cosign, ok := strings.CutPrefix(d.Annotations["kind"], "dev.cosignproject.cosign/")
	return !slices.Contains(imageTypes, d.ArtifactType) ||
		d.Platform != nil && d.Platform.OS == "unknown" || // BuildKit
		d.Annotations["io.containerd.manifest.subject"] != "" || // docker save
		ok && !strings.HasPrefix(cosign, "image")
}

// source is where blobs come from. What it returns is unchecked.
type source interface {
	open(ctx context.Context, d descriptor) (io.ReadCloser, error)
}

func openBlob(ctx context.Context, src source, d descriptor) (io.ReadCloser, error) {
	// A digest becomes part of a path or a URL.
	if d.file == "" && !validDigest.MatchString(d.Digest) {
		return nil, fmt.Errorf("%.80q is not a SHA-256 digest", d.Digest)
	}
	return src.open(ctx, d)
}

// readDocument decodes a JSON blob into doc and returns the blob's digest.
func readDocument[T any](ctx context.Context, src source, what string, d descriptor, doc *T) (string, error) {
	r, err := openBlob(ctx, src, d)
	if err != nil {
		return "", fmt.Errorf("%s: %w", what, err)
	}
	defer func() { _ = r.Close() }()
	sum := sha256.New()
	b, err := io.ReadAll(io.TeeReader(io.LimitReader(r, maxDocument+1), sum))
	if err != nil {
		return "", fmt.Errorf("%s: %w", what, err)
	}
	if len(b) > maxDocument {
		return "", fmt.Errorf("%s is larger than %d bytes", what, maxDocument)
	}
	if d.Digest != "" {
		if err := checkDigest(what, d.Digest, sum); err != nil {
			return "", err
		}
	}
	if err := json.Unmarshal(smallfile.Text(b), doc); err != nil {
		return "", fmt.Errorf("%s is not valid: %w", what, err)
	}
	return digestOf(b), nil
}

type platform struct{ OS, Architecture, Variant string }

// runnable leaves out amd64/v2 and later, which an emulated processor may lack.
func (p platform) runnable() bool {
	return p.OS == "linux" && p.Architecture == "amd64" && (p.Variant == "" || p.Variant == "v1")
}

func (p platform) String() string {
	return strings.TrimSuffix(p.OS+"/"+p.Architecture+"/"+p.Variant, "/")
}

func wrongPlatform(offered ...string) error {
	return fmt.Errorf("it is built for %.200s, not linux/amd64; build or pull it with --platform linux/amd64", strings.Join(offered, ", "))
}

// choose takes the first entry of an index that is for linux/amd64, or else the
// first that names no platform. It never looks at which blobs are at hand, so
// that one digest means one image everywhere.
func choose(entries []descriptor) (descriptor, error) {
	entries = slices.DeleteFunc(slices.Clone(entries), descriptor.attachment)
	var offered []string
	for _, d := range entries {
		if d.Platform != nil && d.Platform.runnable() {
			return d, nil
		}
		if d.Platform != nil {
			offered = append(offered, d.Platform.String())
		}
	}
	if i := slices.IndexFunc(entries, func(d descriptor) bool { return d.Platform == nil }); i >= 0 {
		return entries[i], nil
	}
	if len(offered) == 0 {
		return descriptor{}, errors.New("its index lists no image")
	}
	return descriptor{}, wrongPlatform(offered...)
}

// document is an index or a manifest, in OCI's dialect or Docker's.
type document struct {
	Manifests []descriptor
	Config    *descriptor
	Layers    []descriptor
	// Architecture belongs to configurations and to Docker's first schema. A
	// manifest with one could double as a configuration: one digest, two images.
	Architecture string
}

// Config is what an image says about how it starts.
type Config struct {
	Env, Entrypoint, Cmd []string
	WorkingDir, User     string
}

// Image is an image whose documents have been checked and whose layers are unread.
type Image struct {
	// Digest is that of the index or manifest at the top, or ID if there is none.
	Digest string
	// ID is the digest of the configuration. Since that lists the digests of the
	// uncompressed layers, it fixes the image however it was packed or carried.
	ID     string
	Config Config
	Layers []Layer
	// MaxSize is the most that the layers may unpack to, given their own size.
	MaxSize int64
}

// load reads the image that digest names.
func load(ctx context.Context, src source, digest string) (*Image, error) {
	d := descriptor{Digest: digest}
	for range maxNesting {
		var doc document
		d.manifest = true
		_, err := readDocument(ctx, src, "the manifest", d, &doc)
		switch {
		case err != nil:
			return nil, err
		case doc.Manifests != nil && (doc.Config != nil || doc.Layers != nil):
			// Other tools would choose by a media type that the digest does not cover.
			return nil, errors.New("the manifest is both an index and an image")
		case doc.Architecture != "" || doc.Manifests == nil && doc.Config == nil:
			return nil, errors.New("the manifest is neither OCI nor Docker schema 2; push the image again with a current tool")
		case doc.Config != nil:
			im, err := assemble(ctx, src, *doc.Config, doc.Layers)
			if err != nil {
				return nil, err
			}
			im.Digest = digest
			return im, nil
		}
		if d, err = choose(doc.Manifests); err != nil {
			return nil, err
		}
	}
	return nil, errors.New("its indexes are nested too deeply")
}

func assemble(ctx context.Context, src source, config descriptor, layers []descriptor) (*Image, error) {
	var doc struct {
		platform
		Config Config
		RootFS struct {
			DiffIDs []string `json:"diff_ids"`
		}
	}
	id, err := readDocument(ctx, src, "the configuration", config, &doc)
	switch {
	case err != nil:
		return nil, err
	case doc.OS == "" && doc.Architecture == "":
		return nil, errors.New("it is not a container image: its configuration names no platform")
	case doc.OS != "linux" || doc.Architecture != "amd64":
		return nil, wrongPlatform(doc.String())
	case len(layers) > maxLayers:
		return nil, fmt.Errorf("it has more than %d layers", maxLayers)
	case len(layers) != len(doc.RootFS.DiffIDs):
		return nil, fmt.Errorf("its manifest lists %d layers and its configuration %d", len(layers), len(doc.RootFS.DiffIDs))
	}

	im := &Image{Digest: id, ID: id, Config: doc.Config}
	var stored int64
	read := &expansion{}
	seen := map[string]bool{} // a layer that is listed again earns no more room
	for i, d := range layers {
		if d.Size < 0 || d.Size > maxSize {
			return nil, fmt.Errorf("layer %d claims %d bytes; the limit is %d", i+1, d.Size, int64(maxSize))
		}
		diffID := doc.RootFS.DiffIDs[i]
		if !seen[diffID] {
			stored += d.Size
		}
		im.Layers = append(im.Layers, Layer{src, d, diffID, seen[diffID], read})
		seen[diffID] = true
	}
	im.MaxSize = unpackLimit(stored)
	return im, nil
}
