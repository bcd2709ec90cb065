package conditions

import (
	"fmt"
	"slices"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
	"github.com/cloister/cloister/policies/internal/rule"
)

var envField = field{
	Key:    mapping.Key{Name: "env", About: "The only variables that may be set, each with its values, any or unset", Schema: textTableSchema},
	covers: parts{"Manifest": {"Env"}, "Variable": {"Name", "Value"}},
	read:   func(cs *Conditions, v document.Value) { cs.env = readTable(v, readText) },
	judge:  func(cs *Conditions, j job) finding { return cs.env.judge("environment variable", j.environment()) },
	draft:  draftEnv,
	variables: func(j job) rule.Variables {
		var names []string
		var err error
		values := map[string]string{}
		for _, s := range j.environment() {
			if names, values[s.name] = append(names, s.name), s.value; s.withheld {
				err = errWithheld("a withheld environment value")
			}
		}
		return rule.Variables{"env_names": rule.Of(names), "env": rule.Maybe(values, err)}
	},
	testSchema: new(document.Table(document.TextSchema)),
	readTest: func(j job, v document.Value) {
		j.Env = nil
		for _, e := range v.Entries() {
			value, _ := e.Text()
			j.Env = append(j.Env, manifest.Variable{Name: e.Key, Value: j.disclosure.Commit(value)})
		}
	},
}

func (j job) environment() (settings []setting) {
	for _, v := range j.Env {
		value, ok := j.open(v.Value)
		settings = append(settings, setting{v.Name, value, !ok})
	}
	return settings
}

// draftEnv writes nothing that is derived from a private value, since even a salted digest
// would confirm a guess. A private variable that can choose the code is left for a person to fill in.
func draftEnv(d *draft) (condition, test string) {
	command, _ := d.OpenCommand(d.disclosure)
	for _, s := range d.environment() {
		lead := "\n" + scalar(s.name) + ": "
		switch private := slices.Contains(d.Private, s.name); {
		case private && (commands{lines: [][]string{command}}).loads(s.name):
			condition += "\n# It can choose the code, and its value came from the environment. Write the value." + lead + document.Placeholder
			test += lead + document.Placeholder
		case private:
			condition += lead + "any # its value came from the environment, and is not written here"
			test += lead + "example"
		case s.withheld:
			d.err = fmt.Errorf("the value of %s is withheld", document.Quote(s.name))
			return "", ""
		default:
			condition += lead + scalar(s.value)
			test += lead + scalar(s.value)
		}
	}
	return condition, test
}
