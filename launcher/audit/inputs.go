package audit

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
)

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
	// keptBack are the paths in a folder that the run's owner says it left out as secrets.
	keptBack []string
}

// usedInputs returns those of the manifest, or of a pooled run, by name.
func (a *audit) usedInputs() (all map[string]used, faults []string, shown bool) {
	all = make(map[string]used)
	for _, in := range a.manifest.Inputs {
		name, named := a.inputName(in)
		digest, opened := a.openings.Open(in.Content)
		if !named || !opened {
			return nil, nil, false
		}
		u := used{digest: digest}
		if !in.IsSealed() {
			u.executable = &in.Executable
		}
		if paths := a.openings[in.KeptBack].Value; len(paths) > 0 && len(paths) <= 64<<10 {
			u.keptBack = strings.Split(string(paths), "\x00")
		}
		all[name] = u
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
	given := sources(a.Inputs)
	for _, in := range given {
		want, ok := unseen[in.name]
		delete(unseen, in.name)
		switch {
		case slices.ContainsFunc(given, func(other *source) bool { return other.name != in.name && overlap(other.name, in.name) }):
			// No manifest's inputs overlap, but a pooled run's copies could.
			faults = append(faults, fmt.Sprintf("%q overlaps another input", in.name))
		case !ok:
			if _, err := os.Stat(in.Path); err != nil {
				return fmt.Errorf("input %q: %w", in.Path, err)
			}
			faults = append(faults, fmt.Sprintf("%q is extra", in.name))
		default:
			more, err := a.compare(in, want)
			if err != nil {
				return fmt.Errorf("input %q: %w", in.Path, err)
			}
			faults = append(faults, more...)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(unseen)) {
		faults = append(faults, fmt.Sprintf("%.200q is missing", name))
	}
	a.check(check, "the run's inputs, and no other", "every input is the same", faults,
		"the inputs are not those of the run", "give every input with --in, as PATH:NAME if it had another name in the run")
	return nil
}

// noteAttributes is for a run that was made without the policy that now judges it.
func (a *audit) noteAttributes() {
	chosen := slices.ContainsFunc(a.manifest.Inputs, func(in manifest.Input) bool { return in.Attributes != manifest.Commitment{} })
	for _, r := range a.records.found {
		chosen = chosen && (r == nil || !r.FixedAttributes)
	}
	if chosen && a.Policy.Restricts() {
		a.note("the job's owner chose the times and permission bits of the inputs, which a run under this policy would have fixed")
	}
}
