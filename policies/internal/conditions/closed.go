package conditions

import (
	"reflect"
	"slices"

	"github.com/cloister/cloister/attest/manifest"
)

// parts lists fields of package manifest's structs, by the struct's name.
type parts map[string][]string

// covered holds every part of a manifest that some condition decides on. Any other must be
// zero, so a part that the manifest gains later is refused until it has a condition.
var covered = func() parts {
	// Encode accepts one Version, and Nonce influences nothing.
	all := parts{"Manifest": {"Version", "Nonce"}}
	for _, f := range fields {
		for name, more := range f.covers {
			all[name] = append(all[name], more...)
		}
	}
	return all
}()

func judgeUncovered(m *manifest.Manifest) finding {
	return finding{Expected: "unset"}.unless("the manifest's field", uncovered(reflect.ValueOf(*m)))
}

// uncovered returns a problem for each field within v that is set and not covered.
func uncovered(v reflect.Value) (problems []string) {
	switch v.Kind() {
	case reflect.Slice:
		for i := range v.Len() {
			problems = append(problems, uncovered(v.Index(i))...)
		}
	case reflect.Struct:
		for i := range v.NumField() {
			if name := v.Type().Field(i).Name; slices.Contains(covered[v.Type().Name()], name) {
				problems = append(problems, uncovered(v.Field(i))...)
			} else if !v.Field(i).IsZero() {
				problems = append(problems, v.Type().Name()+"."+name+" is set, and no policy can allow it")
			}
		}
	}
	return problems
}
