package conditions

import (
	"regexp"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/document"
	"github.com/cloister/cloister/policies/internal/mapping"
	"github.com/cloister/cloister/policies/internal/rule"
)

const (
	// localSecret is the source of a secret whose value the job's owner chose.
	localSecret  = "local"
	tenantSyntax = `[a-z0-9][a-z0-9-]{0,62}`
)

var (
	tenantName   = regexp.MustCompile(`^` + tenantSyntax + `$`)
	brokerSchema = document.Named("broker", document.Either(mapping.Hex, document.Matching(`^[0-9a-fA-F]{64}/`+tenantSyntax+`$`)))
	sourceSchema = document.Either(document.Words(localSecret), brokerSchema)
)

var secretsField = field{
	Key: mapping.Key{
		Name: "secrets", About: "Each secret, with the key of the broker that releases it, or KEY/TENANT, or local",
		Schema: mapping.OrAny(document.Table(choiceSchema(sourceSchema))),
	},
	covers: parts{"Manifest": {"Secrets"}, "Secret": {"Name", "Broker", "Value"}},
	read: func(cs *Conditions, v document.Value) {
		cs.tenants = readTable(v, readSecretSource)
		cs.secrets = cs.tenants.withoutTenants()
	},
	judge: func(cs *Conditions, j job) finding {
		var settings []setting
		for _, s := range j.Secrets {
			settings = append(settings, setting{name: s.Name, value: sourceOf(s)})
		}
		return cs.secrets.judge("secret", settings)
	},
	draft: func(d *draft) (condition, test string) {
		for _, s := range d.Secrets {
			line := "\n" + scalar(s.Name) + ": " + sourceOf(s)
			if condition, test = condition+line, test+line; sourceOf(s) != localSecret {
				condition += d.tenantSuffix(s.Broker)
			}
		}
		return condition, test
	},
	variables: func(j job) rule.Variables {
		sources := map[string]string{}
		for _, s := range j.Secrets {
			sources[s.Name] = sourceOf(s)
		}
		return rule.Variables{"secrets": rule.Of(sources)}
	},
	testSchema: new(document.Table(sourceSchema)),
	readTest: func(j job, v document.Value) {
		j.Secrets = nil
		for _, e := range v.Entries() {
			s := manifest.Secret{Name: e.Key}
			if e.Is(localSecret) {
				s.Value = j.disclosure.Commit("")
			} else {
				s.Broker, _ = readBroker(e.Value, secretsBroker)
			}
			j.Secrets = append(j.Secrets, s)
		}
	},
}

func sourceOf(s manifest.Secret) string {
	if s.Value != (manifest.Commitment{}) {
		return localSecret
	}
	return s.Broker.String()
}

const secretsBroker = `a broker's key (write "local" for a secret that the job's owner supplies)`

func readSecretSource(v document.Value) (string, bool) {
	if v.Is(localSecret) {
		return localSecret, true
	}
	key, tenant := readBroker(v, secretsBroker)
	return strings.TrimSuffix(key.String()+"/"+tenant, "/"), true
}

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

func (d *draft) tenantSuffix(broker manifest.Bytes32) string {
	if tenant, named := d.Tenants[broker]; named {
		return "/" + tenant
	}
	return ""
}

// withoutTenants returns t with each KEY/TENANT cut to its KEY.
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

// Sources lists what m takes from the brokers that cs names.
func (cs *Conditions) Sources(m *manifest.Manifest) (all []Source) {
	for _, s := range m.Secrets {
		source := Source{Name: s.Name, Broker: s.Broker}
		for _, value := range cs.tenants.choices[s.Name].values {
			if key, tenant, _ := strings.Cut(value, "/"); key == s.Broker.String() {
				source.Tenants = append(source.Tenants, tenant)
			}
		}
		all = append(all, source)
	}
	for _, in := range m.Inputs {
		source := Source{Name: in.Sealed.Key, Broker: in.Sealed.Broker}
		for _, c := range cs.inputs.data {
			if in.IsSealed() && c.key == source.Name && c.broker == source.Broker {
				source.Tenants = append(source.Tenants, c.tenant)
			}
		}
		all = append(all, source)
	}
	return slices.DeleteFunc(all, func(s Source) bool { return s.Tenants == nil })
}

// AssumeBroker returns a broker from which cs allows a secret, or else otherwise.
func (cs *Conditions) AssumeBroker(secret string, otherwise manifest.Bytes32) manifest.Bytes32 {
	for _, source := range cs.secrets.choices[secret].values {
		var key manifest.Bytes32
		if key.UnmarshalText([]byte(source)) == nil {
			return key
		}
	}
	return otherwise
}
