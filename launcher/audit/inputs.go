package audit

import (
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// An Input is a file or folder, as it was given to the run: a sealed one unopened.
type Input struct {
	Path string
	// Name is the path that it had below /sandbox.
	Name string
}

const hasExecuteBits = runtime.GOOS != "windows"

// digest also lists what lies too deep for any run to be given it, and so is not covered.
func (in Input) digest() (digest string, executable bool, beyond []string, err error) {
	var tree manifest.Tree
	err = wire.Walk(in.Path, wire.Digesting(&tree, func(e wire.Entry, _ io.Reader) error {
		executable = executable || e.Path == "." && e.Kind == manifest.Executable
		if e.Kind == wire.Skipped && !isContentless(filepath.Join(in.Path, e.Path)) {
			beyond = append(beyond, path.Join(in.Name, e.Path))
		}
		return nil
	}))
	return tree.Sum(), executable, beyond, err
}

func isContentless(name string) bool {
	info, err := os.Lstat(name)
	return err == nil && info.Mode()&(fs.ModeSocket|fs.ModeNamedPipe|fs.ModeDevice) != 0
}

const sandboxDir = "/sandbox/"

// inputName takes one too long to be a name as withheld.
func (a *audit) inputName(in manifest.Input) (string, bool) {
	opening, ok := a.openings[in.Name]
	if !ok || len(opening.Value) > 4096 {
		return "", false
	}
	return string(opening.Value), true
}

// A used input is one that the run was given.
type used struct {
	digest string
	// executable is nil if the receipt does not say.
	executable *bool
}

// usedInputs returns those of the manifest, or of a pooled run, by name.
func (a *audit) usedInputs() (all map[string]used, faults []string, shown bool) {
	all = make(map[string]used)
	for _, in := range a.manifest.Inputs {
		name, named := a.inputName(in)
		digest, opened := a.openings.Open(in.Content)
		if !named || !opened {
			return nil, nil, false
		} else if all[name] = (used{digest, &in.Executable}); in.IsSealed() {
			all[name] = used{digest: digest}
		}
	}
	puts, pooled := a.pooledInputs()
	if pooled && !allShown(a.steps) {
		return nil, nil, false
	}
	for _, put := range puts {
		name := strings.TrimPrefix(put.Path, sandboxDir)
		if _, again := all[name]; again || put.Incomplete {
			faults = append(faults, fmt.Sprintf("%.200q was not copied in once and whole", name))
		}
		all[name] = used{digest: put.Tree}
	}
	return all, faults, true
}

func (a *audit) judgeInputs() error {
	const check = "inputs"
	if len(a.Inputs) == 0 {
		return nil
	}
	unseen, faults, shown := a.usedInputs()
	if !shown {
		a.withheld(check, "the inputs' names and digests", askForDisclosure)
		return nil
	}
	for _, in := range a.Inputs {
		digest, executable, beyond, err := in.digest()
		if err != nil {
			return fmt.Errorf("input %q: %w", in.Path, err)
		}
		for _, name := range beyond {
			faults = append(faults, fmt.Sprintf("%.200q is extra: its path is too long or too deep for a run", name))
		}
		want, ok := unseen[in.Name]
		delete(unseen, in.Name)
		switch {
		case slices.ContainsFunc(a.Inputs, func(other Input) bool { return other.Name != in.Name && overlap(other.Name, in.Name) }):
			// No manifest's inputs overlap, but a pooled run's copies could.
			faults = append(faults, fmt.Sprintf("%q overlaps another input", in.Name))
		case !ok:
			faults = append(faults, fmt.Sprintf("%q is extra", in.Name))
		case digest != want.digest:
			faults = append(faults, fmt.Sprintf("%q is changed", in.Name))
		case want.executable != nil && executable != *want.executable && hasExecuteBits:
			faults = append(faults, fmt.Sprintf("%q has another execute bit", in.Name))
		}
	}
	for _, name := range slices.Sorted(maps.Keys(unseen)) {
		faults = append(faults, fmt.Sprintf("%.200q is missing", name))
	}
	a.check(check, "the run's inputs, and no other", "every input is the same", faults,
		"the inputs are not those of the run", "give every input with --in, as PATH:NAME if it had another name in the run")
	return nil
}
