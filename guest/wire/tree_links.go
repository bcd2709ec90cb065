package wire

import (
	"path"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
)

// Links finds the links that lead out of a tree. The zero value is ready for use.
type Links struct {
	// targets holds each link's target, and "" for each folder.
	targets map[string]string
	links   []Entry
}

// Add takes note of the tree's next entry.
func (l *Links) Add(e Entry) {
	if l.targets == nil {
		l.targets = map[string]string{}
	}
	switch e.Kind {
	case manifest.Folder:
		l.targets[e.Path] = ""
	case manifest.Link:
		l.targets[e.Path] = e.Target
		l.links = append(l.links, e)
	}
}

// Leaving returns the links for which Leaves is true, in the tree's order.
func (l *Links) Leaving() []Entry {
	return slices.DeleteFunc(slices.Clone(l.links), func(e Entry) bool { return !l.Leaves(e) })
}

// Leaves reports whether link can lead outside, other than by ending in or below
// another link that does. Without all such links, no path leaves the tree.
//
// A target is followed as far as its last "..". A name before that which Add has not
// seen could be anything, so it counts as leaving: ask at the tree's end to be exact.
func (l *Links) Leaves(link Entry) bool {
	at, rest := path.Dir(link.Path), strings.Split(link.Target, "/")
	for steps := 0; slices.Contains(rest, ".."); steps++ {
		next := path.Join(at, rest[0])
		target, seen := l.targets[next]
		switch rest = rest[1:]; {
		case !seen && next != ".", path.IsAbs(target), steps > 2*maxDepth, len(rest) > maxPath:
			return true
		case target == "":
			at = next
		default:
			rest = append(strings.Split(target, "/"), rest...)
		}
	}
	return path.IsAbs(link.Target)
}
