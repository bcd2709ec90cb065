package conditions

import (
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
)

// A field added to the manifest is refused until policies can speak of it. This
// test is the reminder to write that condition.
func TestEveryFieldIsCovered(t *testing.T) {
	var visit func(reflect.Type)
	visit = func(typ reflect.Type) {
		switch typ.Kind() {
		case reflect.Slice:
			visit(typ.Elem())
		case reflect.Pointer, reflect.Map:
			if typ.Elem().Kind() != reflect.String {
				t.Errorf("uncovered does not look inside %s", typ)
			}
		case reflect.Struct:
			var names []string
			for field := range typ.Fields() {
				names = append(names, field.Name)
				visit(field.Type)
			}
			if listed := slices.Sorted(slices.Values(covered[typ.Name()])); !slices.Equal(slices.Sorted(slices.Values(names)), listed) {
				t.Errorf("%s has the fields %v, and conditions cover %v", typ, names, listed)
			}
		}
	}
	visit(reflect.TypeFor[manifest.Manifest]())
}

// Forgetting a field stands for the manifest gaining one.
func TestUncoveredFieldIsRefusedOnceSet(t *testing.T) {
	defer func(names []string) { covered["Egress"] = names }(covered["Egress"])
	covered["Egress"] = []string{"Host", "Port"}

	problems := func(m *manifest.Manifest) []string {
		var found []string
		new(Conditions).Judge(m, nil, time.Now(), func(c attest.Check, reason string) {
			if c.Name == "manifest_other" && !c.OK {
				found = append(found, reason)
			}
		})
		return found
	}
	m := &manifest.Manifest{Egress: []manifest.Egress{{Host: "a", Port: 1}, {Host: "b", Port: 1}}}
	if got := problems(m); len(got) != 0 {
		t.Errorf("at its default, the field gives %q", got)
	}
	m.Egress[1].HostVisible = true
	if got, want := problems(m), "the manifest's field Egress.HostVisible is set, and no policy can allow it"; !slices.Equal(got, []string{want}) {
		t.Errorf("got %q, want %q", got, want)
	}
}

// Unicode folds the Kelvin sign to k, but a resolver sees another name.
func TestHostsFoldOnlyInASCII(t *testing.T) {
	if judgeEgress([]manifest.Egress{{Host: "kms.example", Port: 443}}, []manifest.Egress{{Host: "\u212ams.example", Port: 443}}).OK {
		t.Error("a look-alike host is allowed")
	}
}
