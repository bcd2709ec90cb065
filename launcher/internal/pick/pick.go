// Package pick decides which of the user's files go into a guest or an image. Whatever
// sends a folder or computes its digest walks it through here, so that they all agree.
package pick

import (
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// A Source is a file, which is taken as it is, or a folder.
type Source struct {
	Path string
	// Secrets are files and folders of this machine, which are left out under any name.
	Secrets []string
	// Named are paths below Path that the user asked for, and that go in as they are.
	Named []string
	// Docker also applies the .dockerignore files of Path and of the working directory.
	Docker bool
}

// A Reason says why something is left out.
type Reason string

// The reasons.
const (
	Secret      Reason = "it holds a secret, or is given another way"
	Credentials Reason = "a file of that name often holds secrets"
	// GitCredentials is for a file that goes in without them.
	GitCredentials Reason = "goes in without its credentials"
	Ignored        Reason = "an ignore file lists it"
)

// An Omission is a file or folder that is left out, by its path below the Source.
type Omission struct {
	Path   string
	Reason Reason
}

// Walk is wire.Walk, less the omissions that it returns.
func (s Source) Walk(visit wire.Visitor) ([]Omission, error) {
	w := walker{Source: s, visit: visit}
	for _, name := range s.Secrets {
		if info, err := os.Stat(name); err == nil { // what is not there cannot be sent
			w.secrets = append(w.secrets, info)
		}
	}
	abs, err := filepath.Abs(s.Path)
	if err == nil {
		w.ignores, err = s.readIgnores(abs)
	}
	if err != nil {
		return nil, err
	}
	w.top = filepath.Base(abs)
	err = wire.WalkSome(s.Path, w.keep, w.pass)
	return w.omitted, err
}

type walker struct {
	Source
	visit   wire.Visitor
	top     string // the folder's own name
	secrets []fs.FileInfo
	ignores ignores
	omitted []Omission
	// pending are the ignored folders above the current entry. They go in only if it does.
	pending []wire.Entry
}

func (w *walker) keep(at string, info fs.FileInfo) bool {
	var reason Reason
	switch {
	case slices.ContainsFunc(w.Named, func(named string) bool { return isBelow(named, at) }):
		return true
	case w.ignores.match(at) && (!info.IsDir() || !w.ignores.mayExceptBelow(at)):
		reason = Ignored
	case !info.IsDir() && holdsCredentials(path.Join(w.top, at)):
		reason = Credentials
	case slices.ContainsFunc(w.secrets, func(secret fs.FileInfo) bool { return os.SameFile(secret, info) }):
		reason = Secret
	default:
		return true
	}
	w.omitted = append(w.omitted, Omission{at, reason})
	return false
}

func (w *walker) pass(e wire.Entry, content io.Reader) error {
	w.pending = slices.DeleteFunc(w.pending, func(dir wire.Entry) bool { return !isBelow(e.Path, dir.Path) })
	if e.Kind == manifest.Folder && w.ignores.match(e.Path) {
		w.pending = append(w.pending, e)
		return nil
	}
	for ; len(w.pending) > 0; w.pending = w.pending[1:] {
		if err := w.visit(w.pending[0], nil); err != nil {
			return err
		}
	}
	if e.IsFile() && e.Path != "." && isGitConfig(path.Join(w.top, e.Path)) && !slices.Contains(w.Named, e.Path) {
		config, err := io.ReadAll(content)
		if err != nil {
			return err
		}
		clean := withoutCredentials(string(config))
		if e.Size, content = int64(len(clean)), strings.NewReader(clean); clean != string(config) {
			w.omitted = append(w.omitted, Omission{e.Path, GitCredentials})
		}
	}
	return w.visit(e, content)
}

func isBelow(name, dir string) bool { return strings.HasPrefix(name+"/", dir+"/") }

// Explain words omissions for the user. naming, if not nil, says how to ask for one by name.
func (s Source) Explain(omitted []Omission, naming func(at string) string) (lines []string) {
	const most = 10
	var ignored []string
	for _, o := range omitted {
		name := fmt.Sprintf("%.200q", filepath.Join(s.Path, o.Path))
		line := name + " is left out: " + string(o.Reason)
		if o.Reason == Ignored {
			ignored = append(ignored, name)
			continue
		} else if o.Reason == GitCredentials {
			line = name + " " + string(o.Reason)
		}
		if naming != nil && o.Reason != Secret {
			line += "; " + naming(o.Path) + " takes it as it is"
		}
		lines = append(lines, line)
	}
	if len(lines) > most {
		lines = append(lines[:most], fmt.Sprintf("%d more files of %q are left out as secrets", len(lines)-most, s.Path))
	}
	if len(ignored) > 3 {
		ignored = append(ignored[:3], fmt.Sprintf("and %d more", len(ignored)-3))
	}
	if len(ignored) > 0 {
		lines = append(lines, "left out, as an ignore file says: "+strings.Join(ignored, ", "))
	}
	return lines
}

// Include adds file to Named, if it lies in s and a guest is to have it at that same place.
// top and name are the paths of s and of file in the guest.
func (s *Source) Include(top, file, name string) bool {
	at, below := strings.CutPrefix(name, top+"/")
	if !below {
		return false
	}
	given, err := os.Lstat(file)
	found, absent := os.Lstat(filepath.Join(s.Path, at))
	if err != nil || absent != nil || given.IsDir() || !os.SameFile(given, found) {
		return false
	}
	s.Named = append(s.Named, at)
	return true
}
