package terms

import (
	"regexp"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/document"
)

const tenantSyntax = `[a-z0-9][a-z0-9-]{0,62}`

var tenantName = regexp.MustCompile(`^` + tenantSyntax + `$`)

// readBroker reads KEY or KEY/TENANT. what names the key in a fault.
func readBroker(v document.Value, what string) (key manifest.Bytes32, tenant string) {
	text, ok := v.Text()
	if !ok {
		return key, ""
	}
	text, tenant, named := strings.Cut(text, "/")
	if copy(key[:], v.HexIn(text, what, len(key))); named && !tenantName.MatchString(tenant) {
		v.Faultf("%s is not the name of a tenant", document.Quote(tenant))
	}
	return key, tenant
}

// withoutTenants returns the table to hold a manifest to, which names only brokers' keys.
func (t table) withoutTenants() table {
	keys := table{anything: t.anything, names: t.names, choices: map[string]choice{}}
	for name, c := range t.choices {
		c.values = slices.Clone(c.values)
		for i := range c.values {
			c.values[i], _, _ = strings.Cut(c.values[i], "/")
		}
		keys.choices[name] = c
	}
	return keys
}

// A Source is a secret or a sealing key that must come from one of a broker's Tenants.
// An empty tenant stands for a key that was written alone.
type Source struct {
	Name    string
	Broker  manifest.Bytes32
	Tenants []string
}

// Sources lists what m takes from the brokers that t names.
func (t *Terms) Sources(m *manifest.Manifest) (all []Source) {
	for _, s := range m.Secrets {
		source := Source{Name: s.Name, Broker: s.Broker}
		for _, value := range t.sources.choices[s.Name].values {
			if key, tenant, _ := strings.Cut(value, "/"); key == s.Broker.String() {
				source.Tenants = append(source.Tenants, tenant)
			}
		}
		all = append(all, source)
	}
	for _, in := range m.Inputs {
		source := Source{Name: in.Sealed.Key, Broker: in.Sealed.Broker}
		for _, c := range t.inputs.data {
			if in.IsSealed() && c.key == source.Name && c.broker == source.Broker {
				source.Tenants = append(source.Tenants, c.tenant)
			}
		}
		all = append(all, source)
	}
	return slices.DeleteFunc(all, func(s Source) bool { return s.Tenants == nil })
}

// ListsInputs reports whether t says which inputs a job may have.
func (t *Terms) ListsInputs() bool { return !t.inputs.anything }
