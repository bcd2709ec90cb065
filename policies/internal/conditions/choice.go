package conditions

import (
	"cmp"
	"slices"
	"strings"

	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
)

// A choice is what one value may be.
type choice struct {
	anything bool
	unset    bool
	values   []string
}

func choiceSchema(value document.Schema) document.Schema {
	return mapping.OrAny(document.Some(document.Either(document.Words("unset"), value)))
}

// readChoice reads "any", or values among which "unset" may stand. With the key
// absent, only "unset" is allowed. read returns false for a value that means unset.
func readChoice(v document.Value, read func(document.Value) (string, bool)) choice {
	c := choice{unset: !v.Present()}
	for _, item := range v.Some() {
		if item.Is("any") {
			if v.IsList() {
				item.Faultf(`"any" stands alone, without brackets; put it in quotes if you mean the text`)
			}
			c.anything = true
		} else if item.Is("unset") {
			c.unset = true
		} else if value, set := read(item); set {
			c.values = append(c.values, value)
		} else {
			c.unset = true
		}
	}
	return c
}

func (c choice) allows(value string, set bool) bool {
	return c.anything || !set && c.unset || set && slices.Contains(c.values, value)
}

func (c choice) String() string {
	if c.anything {
		return "any"
	}
	values := slices.Clone(c.values)
	if c.unset {
		values = append(values, "unset")
	}
	return strings.Join(values, " or ")
}
func (c choice) varies() bool {
	return c.anything || len(c.values) > 1 || c.unset && len(c.values) > 0
}

// judge is for a field whose empty value means unset.
func (c choice) judge(value string) finding {
	return finding{OK: c.allows(value, value != ""), Expected: c.String(), Actual: cmp.Or(value, "unset")}
}

func readText(v document.Value) (string, bool) {
	s, _ := v.Text()
	return s, true
}

// readEach reads a list of a test's job, with the reader of a choice's values.
func readEach(v document.Value, read func(document.Value) (string, bool)) (all []string) {
	for _, item := range v.List() {
		value, _ := read(item)
		all = append(all, value)
	}
	return all
}

// A table is a choice for each of several names, and allows no other name.
type table struct {
	anything bool
	names    []string
	choices  map[string]choice
}

var textTableSchema = mapping.OrAny(document.Table(document.Some(document.TextSchema)))

func readTable(v document.Value, read func(document.Value) (string, bool)) table {
	t := table{anything: v.Is("any"), choices: map[string]choice{}}
	if t.anything {
		return t
	}
	for _, e := range v.Entries() {
		t.names = append(t.names, e.Key)
		t.choices[e.Key] = readChoice(e.Value, read)
	}
	return t
}
func (t table) varies() bool {
	return t.anything || slices.ContainsFunc(t.names, func(name string) bool { return t.choices[name].varies() })
}

// A setting is one named value of a manifest.
type setting struct {
	name, value string
	withheld    bool
}

func (t table) judge(noun string, settings []setting) finding {
	f := finding{Expected: list(t.names)}
	var names []string
	for _, s := range settings {
		names = append(names, s.name)
	}
	f.Actual = list(names)
	if t.anything {
		f.OK, f.Expected = true, "any"
		return f
	}
	var problems []string
	withheld := 0
	for _, s := range settings {
		switch c, listed := t.choices[s.name]; {
		case !listed:
			problems = append(problems, document.Quote(s.name)+" is not in the policy")
		case c.anything:
		case s.withheld:
			withheld++
			problems = append(problems, document.Quote(s.name)+" is withheld, and the policy restricts its value")
		case !c.allows(s.value, true):
			problems = append(problems, document.Quote(s.name)+" is not as the policy allows")
		}
	}
	for _, name := range t.names {
		if !t.choices[name].allows("", false) && !slices.Contains(names, name) {
			problems = append(problems, document.Quote(name)+" is missing")
		}
	}
	f.Withheld = withheld > 0 && withheld == len(problems)
	return f.unless(noun, problems)
}
