// Package debian fetches packages from a Debian archive without any of Debian's
// tools. Trust runs from an archive key to InRelease, from there by SHA-256 to
// the package index, and from there to each package. The mirror is not trusted.
package debian

import (
	"bytes"
	"crypto"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/ProtonMail/go-crypto/openpgp"
	"github.com/ProtonMail/go-crypto/openpgp/clearsign"
)

//go:embed keys/*.gpg
var keyFiles embed.FS

// Keys returns Debian's archive, security and release keys for trixie.
func Keys() (openpgp.EntityList, error) {
	names, err := fs.Glob(keyFiles, "keys/*.gpg")
	if err != nil {
		return nil, err
	}
	var keys openpgp.EntityList
	for _, name := range names {
		data, err := keyFiles.ReadFile(name)
		if err != nil {
			return nil, err
		}
		ring, err := openpgp.ReadKeyRing(bytes.NewReader(data))
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		keys = append(keys, ring...)
	}
	return keys, nil
}

// Release is what a verified InRelease file says of a suite.
type Release struct {
	Suite      string    `json:"suite"`
	Date       time.Time `json:"date"`
	ValidUntil time.Time `json:"valid_until,omitzero"`
}

type signedRelease struct {
	Release
	byHash bool
	index  Blob
}

const (
	indexDir       = "main/binary-amd64/"
	indexName      = "Packages.xz"
	maxReleaseSize = 8 << 20
)

// verifyRelease reads an InRelease file. Text outside the signature is ignored.
func verifyRelease(data []byte, keys openpgp.EntityList) (signedRelease, error) {
	block, _ := clearsign.Decode(data)
	if block == nil {
		return signedRelease{}, errors.New("it is not signed")
	}
	signature, _, err := openpgp.VerifyDetachedSignature(keys, bytes.NewReader(block.Bytes), block.ArmoredSignature.Body, nil)
	if err != nil {
		return signedRelease{}, fmt.Errorf("its signature is not Debian's (%w)", err)
	}
	if !slices.Contains([]crypto.Hash{crypto.SHA256, crypto.SHA384, crypto.SHA512}, signature.Hash) {
		return signedRelease{}, fmt.Errorf("its signature uses the weak hash %v", signature.Hash)
	}

	fields := map[string]string{}
	var last string
	for line := range strings.SplitSeq(string(block.Bytes), "\r\n") {
		if name, value, ok := strings.Cut(line, ":"); ok && !strings.HasPrefix(line, " ") {
			last, fields[name] = name, strings.TrimSpace(value)
		} else if last == "SHA256" && strings.HasSuffix(line, " "+indexDir+indexName) {
			fields[last] = line
		}
	}
	r := signedRelease{Release: Release{Suite: fields["Codename"]}, byHash: fields["Acquire-By-Hash"] == "yes"}
	if r.Date, err = time.Parse(time.RFC1123, fields["Date"]); err != nil {
		return signedRelease{}, fmt.Errorf("its date is unreadable: %w", err)
	}
	if until, ok := fields["Valid-Until"]; ok {
		if r.ValidUntil, err = time.Parse(time.RFC1123, until); err != nil {
			return signedRelease{}, fmt.Errorf("its expiry is unreadable: %w", err)
		}
	}
	r.Date, r.ValidUntil = r.Date.UTC(), r.ValidUntil.UTC()
	if entry := strings.Fields(fields["SHA256"]); len(entry) == 3 {
		size, _ := strconv.ParseInt(entry[1], 10, 64) // Validate refuses the result of a failure
		r.index = Blob{Size: size, SHA256: entry[0]}
	}
	if r.index.Validate() != nil {
		return signedRelease{}, fmt.Errorf("it has no SHA-256 for %s", indexDir+indexName)
	}
	return r, nil
}
