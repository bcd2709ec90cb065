package policies

import (
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/internal/terms"
)

// A Source is a secret or a sealing key, with its Name, its Broker and the Tenants that
// may release it. An empty tenant stands for a key that was written alone.
type Source = terms.Source

// Sources lists what m takes from the brokers that p names. A manifest names no tenant,
// so Appraise cannot judge those: the caller must hold the brokers' records to them.
func (p *Policy) Sources(m *manifest.Manifest) []Source {
	if p.terms == nil {
		return nil
	}
	return p.terms.Sources(m)
}

// ListsInputs reports whether p says which inputs a job may have.
func (p *Policy) ListsInputs() bool { return p.terms != nil && p.terms.ListsInputs() }

// nameTenants writes each tenant after its broker's key, in the conditions of a draft.
func nameTenants(conditions map[string]string, tenants map[manifest.Bytes32]string) {
	for key, tenant := range tenants {
		for _, name := range []string{"secrets", "inputs"} {
			if text := conditions[name]; text != "" {
				conditions[name] = strings.ReplaceAll(text, ": "+key.String(), ": "+key.String()+"/"+tenant)
			}
		}
	}
}
