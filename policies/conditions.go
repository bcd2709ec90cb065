package policies

import (
	"strings"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/policies/internal/conditions"
)

// IsCondition reports whether c is the check of a condition under a policy's "manifest" key.
func IsCondition(c attest.Check) bool { return strings.HasPrefix(c.Name, conditions.CheckPrefix) }

// Restricts reports whether p has conditions on the manifest. A nil p has none.
func (p *Policy) Restricts() bool { return p != nil && p.conditions != nil }

// PinsInput reports whether p lists the digests that the input of that name may have.
func (p *Policy) PinsInput(name string) bool { return p.Restricts() && p.conditions.PinsInput(name) }

// ListsInputs reports whether p says which inputs a job may have.
func (p *Policy) ListsInputs() bool { return p.conditions != nil && p.conditions.ListsInputs() }

// PinsCommand reports whether p lists the commands that a job may have.
func (p *Policy) PinsCommand() bool { return p.conditions != nil && p.conditions.PinsCommand() }

// VariesInput reports whether p has conditions on the manifest, and yet leaves the
// job's owner a choice that reaches the workload. How such a job ends can answer the
// owner's questions about the data.
func (p *Policy) VariesInput() bool { return p.conditions != nil && p.conditions.Varies() }

// Needs lists the commitments that p must see opened to judge job, and that job
// does not open yet. Opening an input's name may add its digest to the list.
func (p *Policy) Needs(job Job) []manifest.Commitment {
	if p.conditions == nil || job.Manifest == nil {
		return nil
	}
	return p.conditions.Needs(job.Manifest, job.Disclosure)
}

// Sources lists the secrets and sealing keys that m takes from the brokers that p names,
// with the tenants that may release each. A manifest names no tenant, so Appraise cannot
// judge those: the caller must compare them with the brokers' records.
func (p *Policy) Sources(m *manifest.Manifest) []conditions.Source {
	if p.conditions == nil {
		return nil
	}
	return p.conditions.Sources(m)
}
