package conditions

import (
	"fmt"
	"slices"
	"time"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/internal/rule"
)

// A job is a manifest with the hidden values that its owner has disclosed.
type job struct {
	*manifest.Manifest
	disclosure manifest.Disclosure
	// opened caches openings, nil for a withheld one. A hostile manifest can repeat
	// the commitment to one large value thousands of times.
	opened map[manifest.Commitment]*string
	// now is the time at which the age of packages is judged.
	now time.Time
}

func newJob(m *manifest.Manifest, d manifest.Disclosure) job {
	return job{Manifest: m, disclosure: d, opened: map[manifest.Commitment]*string{}}
}

func (j job) open(c manifest.Commitment) (string, bool) {
	if _, done := j.opened[c]; !done {
		j.opened[c] = nil
		if value, ok := j.disclosure.Open(c); ok {
			j.opened[c] = &value
		}
	}
	if value := j.opened[c]; value != nil {
		return *value, true
	}
	return "", false
}

// openInput opens an input's name or digest. One too long to be either counts as withheld.
func (j job) openInput(c manifest.Commitment) (string, bool) {
	const maxPath = 4096 // Linux's limit
	if value, ok := j.open(c); ok && len(value) <= maxPath {
		return value, true
	}
	return "", false
}

// errWithheld is the error of a rule's variable whose value was not disclosed.
func errWithheld(what string) error { return fmt.Errorf("%s is %w", what, rule.ErrWithheld) }

// Needs lists the commitments that Judge would open, and that disclosure does not.
func (cs *Conditions) Needs(m *manifest.Manifest, disclosure manifest.Disclosure) (needs []manifest.Commitment) {
	j := newJob(m, disclosure)
	need := func(c manifest.Commitment, when bool) {
		if _, opened := j.open(c); when && !opened {
			needs = append(needs, c)
		}
	}
	ruleReads := func(name string) bool {
		return slices.ContainsFunc(cs.rules, func(r rule.Rule) bool { return r.Reads("manifest." + name) })
	}
	if _, opened := m.OpenCommand(disclosure); !opened && (!cs.command.anything || ruleReads("command")) {
		needs = append(needs, m.Arguments)
	}
	values, names, digests := ruleReads("env"), ruleReads("input_names"), ruleReads("inputs")
	for _, v := range m.Env {
		c, listed := cs.env.choices[v.Name]
		need(v.Value, values || listed && !c.anything)
	}
	for _, in := range m.Inputs {
		// Where the policy lists no input, any name would be refused.
		need(in.Name, names || digests || len(cs.inputs.code)+len(cs.inputs.data) > 0)
		var c *input
		if name, ok := j.openInput(in.Name); ok {
			c = cs.inputs.find(name)
		}
		need(in.Content, digests || c != nil && c.readsDigest())
	}
	return needs
}
