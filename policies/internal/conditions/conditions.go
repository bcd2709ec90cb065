// Package conditions reads, judges and drafts a policy's conditions on a manifest.
// They are closed: whatever they do not allow must be absent or at its default.
//
// To add one, write its field, list it in fields, and decide what it means for the
// analyses in risks.go.
package conditions

import (
	"cmp"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
	"github.com/cloister/cloister/policies/internal/rule"
)

// Conditions are the values under a policy's "manifest" key.
type Conditions struct {
	image, skipEntrypoint, workdir, writable, owner choice
	interactive, terminal, restore                  bool

	command     commands
	env, labels table
	// secrets holds only brokers' keys, as a manifest does. tenants has the same entries as KEY/TENANT.
	secrets, tenants table
	inputs           inputs
	egress           []manifest.Egress
	network          network
	packages         packages
	recipients       recipients
	limits           limits
	rules            []rule.Rule
}

// fields is in the order of a verdict's checks.
var fields = []field{
	imageField, commandField, skipEntrypointField, workdirField, envField, inputsField, secretsField, egressField, networkField,
	packagesField, recipientsField, interactiveField, terminalField, restoreField, limitsField, writableField, labelsField, ownerField,
}

// A field is one key under "manifest".
type field struct {
	mapping.Key
	// covers names the parts of a manifest that judge decides on.
	covers parts
	// read is also called for an absent value, which must allow only the default.
	read  func(*Conditions, document.Value)
	judge func(*Conditions, job) finding
	// draft returns the YAML that allows the job alone, and the YAML that describes the
	// job in a test. Each is a value for mapping.Entry, or empty to leave the key out.
	draft func(*draft) (condition, test string)
	// variables are what a rule can read, under "manifest.".
	variables func(job) rule.Variables
	// readTest sets this part of the job in one of the policy's tests. testSchema
	// allows what it reads, and is nil if Schema does.
	readTest   func(job, document.Value)
	testSchema *document.Schema
}

// keys returns the keys of the conditions, and those of a test's job.
func keys() (conditions, test mapping.Keys) {
	for _, f := range fields {
		conditions = append(conditions, f.Key)
		test = append(test, mapping.Key{Name: f.Name, Schema: *cmp.Or(f.testSchema, &f.Schema)})
	}
	return append(conditions, rule.Key), test
}

var conditionKeys, testKeys = keys()

// Schemas returns the schemas of what Read and ReadTest read.
func Schemas() (conditions, test document.Schema) { return conditionKeys.Schema(), testKeys.Schema() }

// Read reads conditions.
func Read(v document.Value) *Conditions {
	cs, values := new(Conditions), conditionKeys.Read(v)
	for _, f := range fields {
		f.read(cs, values.Get(f.Name))
	}
	cs.rules = rule.Read(values.Get(rule.Key.Name), func() rule.Variables { return variables(newJob(new(manifest.Manifest), nil)) })
	return cs
}

// ReadTest reads the job of one of a policy's tests, which has the keys of the conditions
// with one value each. A key replaces that part of base. Openings are added to d.
func ReadTest(v document.Value, base manifest.Manifest, d manifest.Disclosure) manifest.Manifest {
	values := testKeys.Read(v)
	for _, f := range fields {
		if value := values.Get(f.Name); value.Present() {
			f.readTest(newJob(&base, d), value)
		}
	}
	return base
}

// CheckPrefix starts the name of each check that Judge makes.
const CheckPrefix = "manifest_"

const checkOther = "other"

// CheckNames lists the checks that Judge can make.
func CheckNames() (names []string) {
	for _, f := range fields {
		names = append(names, CheckPrefix+f.Name)
	}
	return append(names, CheckPrefix+rule.Check, CheckPrefix+checkOther)
}

// Judge passes each condition's check to add, with the reason to give if it failed. No check
// holds the value of an environment variable or the digest of a data input, because checks are logged.
func (cs *Conditions) Judge(m *manifest.Manifest, d manifest.Disclosure, now time.Time, add func(attest.Check, string)) {
	const hint = `change the job, or ask the policy's author to allow this under "manifest"`
	report := func(name string, f finding) {
		add(attest.Check{Name: CheckPrefix + name, OK: f.OK, Undecided: f.Withheld, Expected: f.Expected, Actual: f.Actual, Hint: hint},
			cmp.Or(f.Problem, name+" is not in the policy"))
	}
	j := newJob(m, d)
	j.now = now
	for _, f := range fields {
		report(f.Name, f.judge(cs, j))
	}
	if f := judgeUncovered(m); !f.OK {
		report(checkOther, f)
	}
	if len(cs.rules) > 0 {
		rule.Judge(cs.rules, variables(j), func(c attest.Check, reason string) {
			c.Name, c.Hint = CheckPrefix+c.Name, hint
			add(c, reason)
		})
	}
}

// variables shows a job to rules. A collection with one withheld member is
// unknown as a whole, so that leaving something out never helps a rule to pass.
func variables(j job) rule.Variables {
	all := rule.Variables{}
	for _, f := range fields {
		for name, v := range f.variables(j) {
			all["manifest."+name] = v
		}
	}
	return all
}
