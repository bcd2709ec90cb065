package receipt

import "github.com/cloister/cloister/attest/manifest"

// DisclosureVersion is the format of a Disclosure. Fields may be added within it.
const DisclosureVersion = 1

// A Disclosure opens the commitments of one receipt and its manifest. Its holder
// may withhold it, or any opening. It is not signed, and need not be trusted.
type Disclosure struct {
	Version  int                 `json:"version"`
	Manifest manifest.Bytes32    `json:"manifest"`
	Openings manifest.Disclosure `json:"openings"`
	// Files lists /out, unless the list was too long. With it a verifier can say
	// which file differs.
	Files []File `json:"files,omitempty"`
}

// A File holds the arguments of one manifest.Tree.Add. Path need not be UTF-8.
type File struct {
	Kind    manifest.Kind `json:"kind"`
	Path    []byte        `json:"path"`
	Content []byte        `json:"content,omitempty"`
}

// A Listing digests a tree, and lists it as far as a fixed amount of memory goes.
// The zero value is ready for use.
type Listing struct {
	tree  manifest.Tree
	files []File
	size  int
}

// Add is manifest.Tree.Add. It keeps content.
func (l *Listing) Add(kind manifest.Kind, path string, content []byte) {
	const most, perFile = 2 << 20, 56
	l.tree.Add(kind, path, content)
	if l.size += perFile + len(path) + len(content); l.size > most {
		l.files = nil
		return
	}
	l.files = append(l.files, File{kind, []byte(path), content})
}

// Sum is manifest.Tree.Sum.
func (l *Listing) Sum() string { return l.tree.Sum() }

// Files returns every entry, or nil if there were too many.
func (l *Listing) Files() []File { return l.files }
