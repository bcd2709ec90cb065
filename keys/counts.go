package keys

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strconv"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

const (
	checkFileReleases = "release_max_per_file"

	filePrefix = sealedPrefix + "file/" // TENANT/NAME/VERSION/ID
	// A record below contentsPrefix lists the files that a sandbox's checkpoints descend from.
	contentsPrefix = sealedPrefix + "contents/" // TENANT/MANIFEST
)

// A SealedFile is one whose key a broker has released.
type SealedFile struct {
	Key     string `json:"key"`
	Version int    `json:"version"`
	// ID is derived from the file's own key, so no other header for it gives another.
	ID manifest.Bytes32 `json:"id"`
	// Header is the SHA-256 of the header that it last came with. It is zero for a
	// checkpoint whose files the broker does not know, which is counted as one file.
	Header   manifest.Bytes32 `json:"header,omitzero"`
	Releases uint64           `json:"releases"`
}

func (b *Broker) fileKeyOf(f SealedFile) string {
	return keyOf(filePrefix, b.caller.tenant, f.Key, strconv.Itoa(f.Version), f.ID.String())
}

// filesOf returns the sealed files that releasing h lets a guest of m read.
func (b *Broker) filesOf(r reader, h held, m *manifest.Manifest) ([]SealedFile, error) {
	f := SealedFile{Key: h.Name, Version: h.Version, Header: h.Header}
	switch {
	case Kind(h.Kind) != SealingKey:
		return nil, nil
	case !h.Inherited:
		f.ID = sha256.Sum256(slices.Concat([]byte("cloister sealed file id v1\x00"), h.value.Value))
		return []SealedFile{f}, nil
	}
	// The share of the checkpoint's key depends on this digest, so a false one gains nothing.
	f.ID = m.Restore.Checkpoint.Manifest
	all, _, err := get[[]SealedFile](r, keyOf(contentsPrefix, b.caller.tenant, f.ID.String()))
	if all = slices.DeleteFunc(all, func(in SealedFile) bool { return in.Key != f.Key || in.Version != f.Version }); len(all) == 0 {
		all = []SealedFile{f}
	}
	return all, err
}

// nextCounts returns each file of a release once, with that release counted, or a
// refusal if one has reached its cap.
func (b *Broker) nextCounts(r reader, secrets []held, m *manifest.Manifest) (counted []SealedFile, _ *Error, err error) {
	seen := make(map[string]bool)
	for _, h := range secrets {
		files, err := b.filesOf(r, h, m)
		if err != nil {
			return nil, nil, err
		}
		for _, f := range files {
			key := b.fileKeyOf(f)
			if seen[key] {
				continue
			}
			stored, _, err := get[SealedFile](r, key)
			if err != nil {
				return nil, nil, err
			}
			if limit := h.judge.policy.MaxReleasesPerFile(); limit > 0 && stored.Releases >= limit {
				return nil, fileSpent(f, limit), nil
			}
			f.Releases = stored.Releases + 1
			counted, seen[key] = append(counted, f), true
		}
	}
	return counted, nil, nil
}

// fileSpent is told in full to any caller, who could count the releases anyway.
func fileSpent(f SealedFile, limit uint64) *Error {
	e := fail(Refused, `secret %q: refused: the sealed file %.12s has had the %d releases that its policy allows: its owner can raise "max_per_file" under "release" in that policy`,
		f.Key, f.ID, limit)
	e.Checks = []attest.Check{{
		Name: checkFileReleases, Expected: fmt.Sprint("at most ", limit), Actual: "one more",
		Hint: fmt.Sprintf(`"cloister keys files %s" shows the counts`, f.Key),
	}}
	return e
}

// saveCounts notes files for the manifest too, if its sandbox can make checkpoints.
func (b *Broker) saveCounts(w writer, files []SealedFile, digest manifest.Bytes32, checkpoints bool) error {
	for _, f := range files {
		if err := put(w, b.fileKeyOf(f), f); err != nil {
			return err
		}
	}
	if len(files) == 0 || !checkpoints {
		return nil
	}
	return put(w, keyOf(contentsPrefix, b.caller.tenant, digest.String()), files)
}

// recount counts a release that the store has lost.
func (b *Broker) recount(w writer, e Entry) error {
	var files []SealedFile
	for i, released := range e.Secrets {
		s, _, err := get[Secret](w.reader, keyOf(secretPrefix, b.caller.tenant, released.Name))
		if err != nil {
			return err
		}
		at := s.find(released.Version)
		if at < 0 || slices.ContainsFunc(e.Secrets[:i], func(r wire.Released) bool { return r.Name == released.Name && r.Version == released.Version }) {
			continue
		}
		s.Versions[at].Releases++
		if err := b.save(w, s); err != nil {
			return err
		}
		for _, f := range e.Files {
			if f.Key != s.Name || f.Version != released.Version {
				continue
			}
			stored, _, err := get[SealedFile](w.reader, b.fileKeyOf(f))
			if err != nil {
				return err
			}
			f.Releases = max(f.Releases, stored.Releases+1)
			files = append(files, f)
		}
	}
	return b.saveCounts(w, files, e.Manifest, true)
}

func (b *Broker) sealedFiles(ctx context.Context, request secretRequest) (all []SealedFile, err error) {
	err = b.view(ctx, func(r reader) error {
		s, err := b.secret(r, request.Name)
		if err != nil {
			return err
		} else if s.Kind != SealingKey {
			return fail(Invalid, "secret %q is not a sealing key", s.Name)
		}
		all, err = list[SealedFile](r, keyOf(filePrefix, b.caller.tenant, s.Name, ""))
		return err
	})
	return all, err
}

// SealedFiles lists the files under a sealing key that have been released.
func (c *Client) SealedFiles(ctx context.Context, name string) ([]SealedFile, error) {
	return call[[]SealedFile](ctx, c, "files", secretRequest{Name: name})
}
