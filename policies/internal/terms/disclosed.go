package terms

import "github.com/cloister/cloister/attest/manifest"

// maxName is Linux's bound on a path.
const maxName = 4096

// disclosed opens each commitment once. A hostile manifest can repeat the
// commitment to one large value thousands of times.
type disclosed struct {
	from   manifest.Disclosure
	opened map[manifest.Commitment]opened
}

type opened struct {
	value string
	ok    bool
}

func disclose(d manifest.Disclosure) disclosed {
	return disclosed{d, map[manifest.Commitment]opened{}}
}

func (d disclosed) open(c manifest.Commitment) (string, bool) {
	o, done := d.opened[c]
	if !done {
		o.value, o.ok = d.from.Open(c)
		d.opened[c] = o
	}
	return o.value, o.ok
}

// input opens an input's name or digest. One too long to be either counts as withheld.
func (d disclosed) input(c manifest.Commitment) (string, bool) {
	if value, ok := d.open(c); ok && len(value) <= maxName {
		return value, true
	}
	return "", false
}
