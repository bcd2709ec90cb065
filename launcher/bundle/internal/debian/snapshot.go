package debian

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"os"
	"regexp"
	"strings"
)

const (
	snapshotCure  = "check the network and HTTPS_PROXY, or name a copy of that archive in CLOISTER_DEBIAN_SNAPSHOT"
	maxAnswerSize = 1 << 20
)

var sha1Pattern = regexp.MustCompile(`^[0-9a-f]{40}$`)

// fetchDropped gets p from elsewhere than its own path, where the mirror answered gone.
func (a *Archive) fetchDropped(ctx context.Context, p Package, gone error, advance func(int64)) error {
	// A point release moves a security update to the main archive.
	if rest, ok := strings.CutPrefix(p.Path, "pool/updates/"); ok && a.fetch(ctx, "", "pool/"+rest, p.Blob, a.Path(p), advance) == nil {
		return nil
	}
	err := a.fetchSnapshot(ctx, p, advance)
	if err == nil || ctx.Err() != nil {
		return err
	}
	return fmt.Errorf("%s %s %w: %w\nnor could it be had from Debian's snapshot archive: %w", p.Name, p.Version, ErrDropped, gone, err)
}

// fetchSnapshot gets p from the snapshot archive, which keeps every file that Debian has
// published under its SHA-1. That hash only finds the file: p's SHA-256 decides.
func (a *Archive) fetchSnapshot(ctx context.Context, p Package, advance func(int64)) error {
	named := cmp.Or(a.Snapshot, os.Getenv("CLOISTER_DEBIAN_SNAPSHOT"), "https://snapshot.debian.org")
	root, ok := parseURL(named)
	if named == "off" {
		return errors.New("CLOISTER_DEBIAN_SNAPSHOT is off")
	} else if !ok {
		return errors.New(`CLOISTER_DEBIAN_SNAPSHOT must be a URL such as https://snapshot.debian.org, or "off"`)
	}
	snapshot := *a.Mirror
	snapshot.cure = snapshotCure
	hashes, err := a.lookUp(ctx, &snapshot, root, p)
	if err != nil {
		return err
	}
	// Debian's main, security and ports archives may each have built this version.
	err = fmt.Errorf("%s does not list it", root.Host)
	for _, hash := range hashes {
		if err = a.fetchFrom(ctx, &snapshot, below(root, "file/"+hash), p.Path, p.Blob, a.Path(p), advance); err == nil {
			break
		}
	}
	return err
}

// lookUp returns the SHA-1 of each file that has p's name, version and architecture.
func (a *Archive) lookUp(ctx context.Context, snapshot *Mirror, root *url.URL, p Package) (hashes []string, err error) {
	f, err := os.CreateTemp(a.Dir, partialPrefix)
	if err != nil {
		return nil, err
	}
	defer func() { _, _ = f.Close(), os.Remove(f.Name()) }()
	if err := snapshot.download(ctx, below(root, "mr/binary/"+p.Name+"/"+p.Version+"/binfiles"), f, maxAnswerSize, func(int64) {}); err != nil {
		return nil, err
	}
	var answer struct {
		Result []struct{ Architecture, Hash string }
	}
	if err := json.NewDecoder(f).Decode(&answer); err != nil {
		return nil, fmt.Errorf("the answer of %s is not a list of files: %s", root.Host, snapshotCure)
	}
	for _, file := range answer.Result {
		if strings.HasSuffix(p.Path, "_"+file.Architecture+".deb") && sha1Pattern.MatchString(file.Hash) {
			hashes = append(hashes, file.Hash)
		}
	}
	return hashes[:min(len(hashes), attempts)], nil
}
