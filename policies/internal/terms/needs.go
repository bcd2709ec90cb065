package terms

import (
	"slices"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/internal/rule"
)

// Needs lists what Judge would open, and disclosure does not.
func (t *Terms) Needs(m *manifest.Manifest, disclosure manifest.Disclosure) []manifest.Commitment {
	d := disclose(disclosure)
	var needs []manifest.Commitment
	need := func(c manifest.Commitment, when bool) {
		if _, opened := d.open(c); when && !opened {
			needs = append(needs, c)
		}
	}
	ruled := func(name string) bool {
		return slices.ContainsFunc(t.rules, func(r rule.Rule) bool { return r.Reads("manifest." + name) })
	}
	if _, opened := m.OpenCommand(disclosure); !opened && (!t.command.anything || ruled("command")) {
		needs = append(needs, m.Arguments)
	}
	values, names, digests := ruled("env"), ruled("input_names"), ruled("inputs")
	for _, v := range m.Env {
		c, listed := t.env.choices[v.Name]
		need(v.Value, values || listed && !c.anything)
	}
	for _, in := range m.Inputs {
		// Where the policy lists no input, any name would be refused.
		need(in.Name, names || digests || len(t.inputs.code)+len(t.inputs.data) > 0)
		var c *input
		if name, ok := d.input(in.Name); ok {
			c = t.inputs.find(name)
		}
		need(in.Content, digests || c != nil && c.readsDigest())
	}
	return needs
}
