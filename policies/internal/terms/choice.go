package terms

import (
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/document"
)

// A choice is what one value may be.
type choice struct {
	anything bool
	unset    bool
	values   []string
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

// judge is for a field whose empty value means unset.
func (c choice) judge(name, value string) Finding {
	actual := value
	if value == "" {
		actual = "unset"
	}
	return Finding{Name: name, OK: c.allows(value, value != ""), Expected: c.String(), Actual: actual, Problem: name + " is not in the policy"}
}

func readText(v document.Value) (string, bool) {
	s, _ := v.Text()
	return s, true
}

func readRootHash(v document.Value) (string, bool) {
	s, ok := v.Text()
	if !ok {
		return "", true
	}
	if strings.HasPrefix(s, "sha256:") || strings.Trim(strings.ToLower(s), "0123456789abcdefx: \n") != "" {
		v.Faultf(`%s is not a root hash; a name or an OCI digest is only the owner's claim, so give what "cloister image hash" prints for it`, document.Quote(s))
		return "", true
	}
	return fmt.Sprintf("%x", v.Hex("a root hash", 32)), true
}

func readKey(v document.Value) (string, bool) {
	return fmt.Sprintf("%x", v.Hex("an Ed25519 public key", 32)), true
}

func readSwitch(v document.Value) (string, bool) {
	on := v.Bool()
	return switchText(on), on
}

func switchText(on bool) string {
	if on {
		return "true"
	}
	return ""
}

func readWorkdir(v document.Value) (string, bool) {
	s, ok := v.Text()
	if ok && !path.IsAbs(s) {
		v.Faultf("want an absolute path such as /sandbox, got %s", document.Quote(s))
	}
	return path.Clean(s), true
}

// localSecret is the source of a secret whose value the job's owner chose.
const localSecret = "local"

func readSecretSource(v document.Value) (string, bool) {
	if v.Is(localSecret) {
		return localSecret, true
	}
	key, tenant := readBroker(v, `a broker's key (write "local" for a secret that the job's owner supplies)`)
	return strings.TrimSuffix(key.String()+"/"+tenant, "/"), true
}

// A table is a choice for each of several names, and allows no other name.
type table struct {
	anything bool
	names    []string
	choices  map[string]choice
}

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

// A setting is one named value of a manifest.
type setting struct {
	name, value string
	withheld    bool
}

func (t table) judge(key, noun string, settings []setting) Finding {
	f := Finding{Name: key, OK: true, Expected: list(t.names)}
	var names []string
	for _, s := range settings {
		names = append(names, s.name)
	}
	f.Actual = list(names)
	if t.anything {
		f.Expected = "any"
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

// unless fails f if there are problems, each of which completes a sentence
// that starts with noun.
func (f Finding) unless(noun string, problems []string) Finding {
	if len(problems) > 0 {
		f.OK, f.Problem, f.Actual = false, noun+" "+problems[0], joinFew(problems, "; ")
	}
	return f
}

func environment(m *manifest.Manifest, d disclosed) []setting {
	var settings []setting
	for _, v := range m.Env {
		value, ok := d.open(v.Value)
		settings = append(settings, setting{v.Name, value, !ok})
	}
	return settings
}

func secretSources(m *manifest.Manifest) []setting {
	var settings []setting
	for _, s := range m.Secrets {
		source := s.Broker.String()
		if s.Value != (manifest.Commitment{}) {
			source = localSecret
		}
		settings = append(settings, setting{name: s.Name, value: source})
	}
	return settings
}

func labels(m *manifest.Manifest) []setting {
	var settings []setting
	for name, value := range m.Labels {
		settings = append(settings, setting{name: name, value: value})
	}
	slices.SortFunc(settings, func(a, b setting) int { return strings.Compare(a.name, b.name) })
	return settings
}

// list shows words on one line, quoting those that need it.
func list(words []string) string {
	if len(words) == 0 {
		return "none"
	}
	return joinFew(quoted(words), ", ")
}

func quoted(words []string) []string {
	shown := make([]string, len(words))
	for i, w := range words {
		if shown[i] = document.Quote(w); shown[i] == `"`+w+`"` && w != "" && !strings.ContainsAny(w, " ,") {
			shown[i] = w
		}
	}
	return shown
}

// joinFew keeps a hostile manifest from filling a log.
func joinFew(items []string, separator string) string {
	const limit = 20
	if len(items) > limit {
		items = append(items[:limit:limit], "and "+strconv.Itoa(len(items)-limit)+" more")
	}
	return strings.Join(items, separator)
}
