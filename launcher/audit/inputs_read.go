package audit

import (
	"fmt"
	"io"
	"path"
	"path/filepath"
	"runtime"
	"slices"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/launcher/internal/pick"
)

// An Input is a file or folder, as it was given to the run: a sealed one unopened.
type Input struct {
	Path string
	// Name is the path that it had below /sandbox.
	Name string
}

const hasExecuteBits = runtime.GOOS != "windows"

type source struct {
	pick.Source
	name string
}

// sources returns inputs, less those that only name a file of another.
func sources(inputs []Input) []*source {
	var all []*source
	for _, in := range inputs {
		all = append(all, &source{pick.Source{Path: in.Path}, in.Name})
	}
	return slices.DeleteFunc(slices.Clone(all), func(file *source) bool {
		return slices.ContainsFunc(all, func(dir *source) bool { return dir.Include(dir.name, file.Path, file.name) })
	})
}

// A reading is what one walk of an input finds.
type reading struct {
	tree       manifest.Tree
	executable bool
	// beyond lists what lies too deep for any run to be given it, and so is not covered.
	beyond []string
}

func (r *reading) visitor() wire.Visitor {
	return wire.Digesting(&r.tree, func(e wire.Entry, _ io.Reader) error {
		r.executable = r.executable || e.Path == "." && e.Kind == manifest.Executable
		if e.Kind == wire.Skipped && e.Target == wire.TooLong {
			r.beyond = append(r.beyond, e.Path)
		}
		return nil
	})
}

// compare returns the ways in which in is not what the run used.
func (a *audit) compare(in *source, want used) (faults []string, err error) {
	for _, at := range want.keptBack {
		in.Secrets = append(in.Secrets, filepath.Join(in.Path, at))
	}
	r := new(reading)
	omitted, err := in.Walk(r.visitor())
	if err == nil && r.tree.Sum() != want.digest && omitted != nil {
		// The run may have been given the whole folder.
		if whole := new(reading); wire.Walk(in.Path, whole.visitor()) == nil && whole.tree.Sum() == want.digest {
			r, omitted = whole, nil
		}
	}
	if err != nil {
		return nil, err
	}
	for _, line := range in.Explain(omitted, nil) {
		a.note("as in the run, " + line)
	}
	// An owner who may choose the data, and not the code, could else drop any of it.
	for _, o := range omitted {
		if o.Reason == pick.Secret && a.Policy.Restricts() && !a.Policy.PinsInput(in.name) {
			faults = append(faults, fmt.Sprintf("%.200q was kept back from the run as a secret: if it is one, move it out of the folder", path.Join(in.name, o.Path)))
		}
	}
	for _, at := range r.beyond {
		faults = append(faults, fmt.Sprintf("%.200q is extra: its path is too long or too deep for a run", path.Join(in.name, at)))
	}
	if r.tree.Sum() != want.digest {
		faults = append(faults, fmt.Sprintf("%q is changed", in.name))
	} else if want.executable != nil && r.executable != *want.executable && hasExecuteBits {
		faults = append(faults, fmt.Sprintf("%q has another execute bit", in.name))
	}
	return faults, nil
}
