// Package initrd writes the guest's initial RAM disk: the agent, two device
// nodes and a few kernel modules. It is not compressed, because an emulated CPU
// takes far longer to decompress it than to copy it.
package initrd

import (
	"fmt"
	"maps"
	"slices"
)

const (
	modeDir  = 0o040000
	modeFile = 0o100000
	modeChar = 0o020000
)

// Base returns the part of an initrd that does not depend on the agent. Each
// group of modules is a folder in /modules, which the agent loads if it has the
// need. A group must be in load order, which its names then sort in.
func Base(groups map[string][]Module) ([]byte, error) {
	b := appendEntry(nil, entry{name: "dev", mode: modeDir | 0o755})
	b = appendEntry(b, entry{name: "dev/console", mode: modeChar | 0o600, major: 5, minor: 1})
	b = appendEntry(b, entry{name: "dev/null", mode: modeChar | 0o666, major: 1, minor: 3})
	b = appendEntry(b, entry{name: "modules", mode: modeDir | 0o755})
	for _, group := range slices.Sorted(maps.Keys(groups)) {
		if len(groups[group]) > 100 {
			return nil, fmt.Errorf("%d kernel modules are too many to number with two digits", len(groups[group]))
		}
		b = appendEntry(b, entry{name: "modules/" + group, mode: modeDir | 0o755})
		for i, m := range groups[group] {
			b = appendEntry(b, entry{name: fmt.Sprintf("modules/%s/%02d-%s.ko", group, i, m.Name), mode: modeFile | 0o644, data: m.Data})
		}
	}
	return b, nil
}

// WithAgent completes a [Base] with the agent as /init.
func WithAgent(base, agent []byte) []byte {
	b := appendEntry(slices.Clip(base), entry{name: "init", mode: modeFile | 0o755, data: agent})
	return appendEntry(b, entry{name: "TRAILER!!!"})
}

type entry struct {
	name               string
	mode, major, minor int
	data               []byte
}

// appendEntry writes the "newc" format. Owners and times are zero, and an
// entry's offset serves as its inode number.
func appendEntry(b []byte, e entry) []byte {
	inode, links := len(b)+1, 1
	b = append(b, "070701"...)
	for _, field := range []int{inode, e.mode, 0, 0, links, 0, len(e.data), 0, 0, e.major, e.minor, len(e.name) + 1, 0} {
		b = fmt.Appendf(b, "%08X", field)
	}
	b = pad(append(b, e.name+"\x00"...))
	return pad(append(b, e.data...))
}

func pad(b []byte) []byte { return append(b, make([]byte, -len(b)&3)...) }
