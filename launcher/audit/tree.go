package audit

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/receipt"
	"github.com/cloister/cloister/guest/wire"
)

func sum(files []receipt.File) string {
	var tree manifest.Tree
	for _, f := range files {
		tree.Add(f.Kind, string(f.Path), f.Content)
	}
	return tree.Sum()
}

// listing returns the list of /out, or nil if none that was given has its digest.
func (a *audit) listing() []receipt.File {
	want, _ := a.openings.Open(a.receipt.Output)
	for _, files := range a.listings {
		// The digest of a single file does not cover what follows it in a list.
		if len(files) > 0 && files[0].Kind == manifest.Folder && sum(files) == want {
			return files
		}
	}
	return nil
}

// compareTree holds dir to the digest of /out. Given a listing that has that
// digest it names what differs, and allows for how a run saves files: those of a
// workload that was killed end in ".partial".
func (a *audit) compareTree(dir string, partial bool) (faults []string, err error) {
	want, _ := a.openings.Open(a.receipt.Output)
	listing, unseen := a.listing(), make(map[string]receipt.File)
	for _, f := range listing {
		if name := string(f.Path); partial && f.Kind != manifest.Folder {
			unseen[wire.PartialName(name)] = f
		} else {
			unseen[name] = f
		}
	}
	var tree manifest.Tree
	err = wire.Walk(dir, func(e wire.Entry, content io.Reader) error {
		got := []byte(e.Target)
		if content != nil {
			hash := sha256.New()
			if _, err := io.Copy(hash, content); err != nil {
				return err
			}
			got = hash.Sum(nil)
		}
		tree.Add(e.Kind, e.Path, got)
		if fault := differs(e, got, unseen); listing != nil && fault != "" {
			faults = append(faults, fmt.Sprintf("%.200q %s", e.Path, fault))
		}
		return nil
	})
	if listing == nil && tree.Sum() != want {
		return []string{"a file is changed, missing or extra; the disclosure has no list by which to say which"}, err
	}
	var dropped []string
	for _, name := range slices.Sorted(maps.Keys(unseen)) {
		if f := unseen[name]; f.Kind == manifest.Link && leadsOutside(f) {
			dropped = append(dropped, fmt.Sprintf("%.200q was left out: it is a link that could lead outside", "/out/"+string(f.Path)))
		} else {
			faults = append(faults, fmt.Sprintf("%.200q is missing", name))
		}
	}
	if len(faults) == 0 {
		a.leftOut = append(a.leftOut, dropped...)
	}
	return faults, err
}

// differs takes e's entry out of unseen, and says what is wrong with e.
func differs(e wire.Entry, content []byte, unseen map[string]receipt.File) string {
	want, listed := unseen[e.Path]
	delete(unseen, e.Path)
	bothFiles := e.IsFile() && wire.Entry{Kind: want.Kind}.IsFile()
	switch {
	case !listed:
		return "is extra"
	case !bytes.Equal(content, want.Content) || e.Kind != want.Kind && !bothFiles:
		return "is changed"
	case e.Kind != want.Kind && hasExecuteBits:
		return "has another execute bit"
	}
	return ""
}

// leadsOutside reports whether a link is one that no run saves.
func leadsOutside(link receipt.File) bool {
	target, named := string(link.Content), false
	for part := range strings.SplitSeq(target, "/") {
		if part == ".." && named {
			return true
		}
		named = named || part != ".." && part != "." && part != ""
	}
	joined := path.Join(path.Dir(string(link.Path)), target)
	return path.IsAbs(target) || filepath.Separator != '/' || joined != "." && !wire.IsLocal(joined)
}
