package debian

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// A relation is one alternative of a dependency, such as "libc6 (>= 2.38)".
type relation struct{ name, operator, version string }

var relationPattern = regexp.MustCompile(`^\s*([^\s:(]+)(?::\w+)?\s*(?:\(\s*([<=>]+)\s*([^\s)]+)\s*\))?\s*$`)

func parseRelations(text, separator string) []relation {
	var out []relation
	for part := range strings.SplitSeq(text, separator) {
		if m := relationPattern.FindStringSubmatch(part); m != nil {
			out = append(out, relation{m[1], m[2], m[3]})
		}
	}
	return out
}

func (r relation) metBy(e *entry) bool {
	if e.Name == r.name && satisfies(e.Version, r.operator, r.version) {
		return true
	}
	return strings.Contains(e.provides, r.name) && slices.ContainsFunc(parseRelations(e.provides, ","), func(p relation) bool {
		return p.name == r.name && satisfies(p.version, r.operator, r.version)
	})
}

// Resolve returns the wanted packages and all that they depend on, sorted by
// name. Dependencies on the packages in without are taken as met.
//
// It always takes the newest version and does not backtrack, which is enough
// within one stable release. A dependency that it cannot meet is an error.
func (x *Index) Resolve(wanted, without []string) ([]Package, error) {
	chosen := map[string]*entry{}
	var queue []*entry
	for _, name := range wanted {
		e := x.newest[name]
		if e == nil {
			return nil, fmt.Errorf("the archive has no package %s", name)
		}
		chosen[name], queue = e, append(queue, e)
	}
	for i := 0; i < len(queue); i++ {
		for dependency := range strings.SplitSeq(queue[i].depends, ",") {
			alternatives := parseRelations(dependency, "|")
			if strings.TrimSpace(dependency) == "" || slices.ContainsFunc(alternatives, func(r relation) bool {
				return slices.Contains(without, r.name) || slices.ContainsFunc(queue, r.metBy)
			}) {
				continue
			}
			e := x.choose(alternatives)
			if e == nil {
				return nil, fmt.Errorf("%s needs %q, which the archive does not have", queue[i].Name, strings.TrimSpace(dependency))
			}
			chosen[e.Name], queue = e, append(queue, e)
		}
	}
	var packages []Package
	for _, name := range slices.Sorted(maps.Keys(chosen)) {
		if err := chosen[name].Validate(); err != nil {
			return nil, err
		}
		packages = append(packages, chosen[name].Package)
	}
	return packages, nil
}

// choose meets the first alternative that it can: by the package of that name,
// or else by the provider whose name sorts first.
func (x *Index) choose(alternatives []relation) *entry {
	for _, r := range alternatives {
		if e := x.newest[r.name]; e != nil && r.metBy(e) {
			return e
		}
		var provider *entry
		for _, e := range x.newest {
			if r.metBy(e) && (provider == nil || e.Name < provider.Name) {
				provider = e
			}
		}
		if provider != nil {
			return provider
		}
	}
	return nil
}

// Lookup returns the newest package of that name, whatever it depends on.
func (x *Index) Lookup(name string) (Package, error) {
	e := x.newest[name]
	if e == nil {
		return Package{}, fmt.Errorf("the archive has no package %s", name)
	}
	return e.Package, e.Validate()
}

// Target returns the one package that a metapackage stands for.
func (x *Index) Target(meta string) (Package, error) {
	if _, err := x.Lookup(meta); err != nil {
		return Package{}, err
	}
	depends := parseRelations(x.newest[meta].depends, ",")
	if len(depends) != 1 {
		return Package{}, fmt.Errorf("%s names %d packages, not one", meta, len(depends))
	}
	e := x.choose(depends)
	if e == nil {
		return Package{}, fmt.Errorf("%s needs %q, which the archive does not have", meta, depends[0].name)
	}
	return e.Package, e.Validate()
}
