package wire

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"hash"
	"time"

	"github.com/cloister/cloister/attest/manifest"
)

// Attributes digests the modes and times of a tree, which manifest.Tree leaves out.
// The zero value is ready for use.
type Attributes struct{ entries hash.Hash }

// Add records the tree's next entry.
func (a *Attributes) Add(e Entry) {
	if a.entries == nil {
		a.entries = sha256.New()
	}
	if e.Kind != Skipped {
		a.entries.Write(appendAttributes(nil, e))
	}
}

// Sum returns "attributes-sha256:HEX". It is empty before the first Add.
func (a *Attributes) Sum() string {
	if a.entries == nil {
		return ""
	}
	return fmt.Sprintf("attributes-sha256:%x", a.entries.Sum(nil))
}

func appendAttributes(to []byte, e Entry) []byte {
	to = binary.BigEndian.AppendUint16(to, uint16(e.Mode))
	to = binary.BigEndian.AppendUint64(to, uint64(e.ModTime.Unix()))
	return binary.BigEndian.AppendUint32(to, uint32(e.ModTime.Nanosecond()))
}

// Fixed returns e with a mode and a time that follow from its kind alone.
func (e Entry) Fixed() Entry {
	// Not 1970: a zip file cannot hold a time before 1980.
	e.ModTime = time.Date(2000, time.January, 1, 0, 0, 0, 0, time.UTC)
	switch e.Kind {
	case manifest.File:
		e.Mode = 0o644
	case manifest.Executable, manifest.Folder:
		e.Mode = 0o755
	default:
		e.Mode = 0
	}
	return e
}
