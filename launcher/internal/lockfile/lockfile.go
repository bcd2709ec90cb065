// Package lockfile reads pip's requirements files and npm's package-lock.json.
package lockfile

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/shared/smallfile"
)

const maxSize = 32 << 20

// Pins maps the names of packages to the digests that their files may have.
type Pins map[string][]string

// Sorted returns p as a manifest holds it.
func (p Pins) Sorted() []manifest.Pin {
	var pins []manifest.Pin
	for _, name := range slices.Sorted(maps.Keys(p)) {
		pins = append(pins, manifest.Pin{Name: name, Digests: slices.Compact(slices.Sorted(slices.Values(p[name])))})
	}
	return pins
}

// Read reads a lock file of either kind, which it tells by the content or a final .json.
func Read(path string) (e manifest.Ecosystem, pins Pins, err error) {
	text, err := readText(path)
	if err != nil {
		return "", nil, err
	}
	if strings.HasPrefix(strings.TrimSpace(text), "{") || strings.HasSuffix(path, ".json") {
		e = manifest.NPM
		if pins, err = readNPM(text); err != nil {
			err = fmt.Errorf("%s: %w", path, err)
		}
	} else {
		r := &Requirements{Pins: Pins{}}
		if e, pins, err = manifest.Pip, r.Pins, r.read(path, text, false, nil); err == nil {
			err = r.Unlocked
		}
	}
	// An empty lock would be no lock.
	if err == nil && len(pins) == 0 {
		err = fmt.Errorf("%s locks no package", path)
	}
	return e, pins, err
}

// readText also takes the UTF-16 that PowerShell's ">" writes.
func readText(path string) (string, error) {
	data, err := smallfile.ReadText(path, maxSize)
	if err != nil {
		return "", err
	} else if slices.Contains(data, 0) {
		return "", fmt.Errorf("%s is not text: save it as UTF-8", path)
	}
	// A comment may be in any encoding.
	return strings.ToValidUTF8(smallfile.UnixLines(data), string(utf8.RuneError)), nil
}
