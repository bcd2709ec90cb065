package audit

import (
	"fmt"
	"slices"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys"
	"github.com/cloister/cloister/policies"
)

// A Broker is one tenant of a key broker. Its tenants share its key, and any of
// them can give a secret any name.
type Broker struct {
	Key    manifest.Bytes32
	Tenant string
}

func (b Broker) String() string { return b.Key.String() + "/" + b.Tenant }

func (a *audit) pins(r *wire.Record) bool {
	return slices.Contains(a.Brokers, Broker{r.Broker, r.Tenant})
}

// records are what the manifest's brokers signed for this very guest. Anyone can
// be a broker, the owner included, so only a pinned one is believed.
type records struct {
	found  map[manifest.Bytes32]*wire.Record
	pinned *wire.Record // the latest
	faults []string
	// named are those whose broker and tenant the policy names.
	named []*wire.Record
}

func (a *audit) readRecords() {
	r, brokers := &a.records, a.manifest.Brokers()
	r.found = make(map[manifest.Bytes32]*wire.Record)
	// Each record is tried under each key, and a hostile receipt chooses both.
	const most = 64
	if len(a.receipt.Releases) != len(brokers) || len(brokers) > most {
		r.faults = []string{fmt.Sprintf("%d records for %d brokers", len(a.receipt.Releases), len(brokers))}
		return
	}
	for _, broker := range brokers {
		for _, signed := range a.receipt.Releases {
			if record, err := wire.SignedRecord(signed).Open(broker); err == nil && record.Manifest == a.digest && record.Guest == a.key {
				r.found[broker] = record
			}
		}
		if record := r.found[broker]; record == nil {
			r.faults = append(r.faults, fmt.Sprintf("none by %s for this guest", broker))
		} else if a.pins(record) && (r.pinned == nil || record.Time.After(r.pinned.Time)) {
			r.pinned = record
		}
	}
}

func (a *audit) judgeRecords() {
	r := a.records
	if len(r.found)+len(r.faults) > 0 {
		a.check("releases", "a signed record by each of the manifest's brokers", fmt.Sprintf("%d signed for this guest", len(r.found)), r.faults,
			"a broker's record is missing or is that of another run", "")
	}
	if len(a.Brokers) == 0 && !a.BrokersVouch {
		return
	}
	ok, faults := "", []string{"none of them released anything to this run"}
	for _, b := range a.Brokers {
		if record := r.found[b.Key]; record != nil {
			faults = []string{fmt.Sprintf("%.12s released to it as the tenant %.64q", b.Key, record.Tenant)}
		}
	}
	if r.pinned != nil {
		ok, faults = fmt.Sprintf("%.12s released at %s", r.pinned.Broker, stamp(r.pinned.Time)), nil
	}
	a.check("broker", fmt.Sprint("a release by one of ", a.Brokers), ok, faults,
		"no pinned broker vouches for this run", "without --broker-key the receipt is judged with its time unvouched")
}

// takeBrokersWord starts the verdict without judging the evidence. A record names the
// guest's key, and judgeRecords refuses unless a pinned broker signed one.
func (a *audit) takeBrokersWord() {
	platform := a.evidence.Platform()
	a.verdict = policies.Verdict{Accepted: true, Platform: platform, Simulated: platform.Simulated(), Claims: a.evidence.Claims(), Policy: "broker"}
	if r := a.records.pinned; r != nil && r.Platform != string(platform) {
		a.check("platform", r.Platform, "", []string{string(platform)}, "the platform is not the one that the broker saw", "")
	}
}

// judgeSources holds each release to the tenant that the policy names. The manifest names
// only a broker's key, which all of its tenants share.
func (a *audit) judgeSources() {
	var faults []string
	sources := a.Policy.Sources(a.manifest)
	for _, source := range sources {
		record := a.records.found[source.Broker]
		if record == nil {
			continue // judgeRecords has refused
		}
		if slices.ContainsFunc(source.Tenants, func(tenant string) bool { return a.isTenant(tenant, record) }) {
			a.records.named = append(a.records.named, record)
		} else {
			faults = append(faults, fmt.Sprintf("%.100q came from the tenant %.64q of %.12s", source.Name, record.Tenant, record.Broker))
		}
	}
	if len(sources) > 0 {
		a.check("tenant", "releases by the policy's own broker and tenant", "the policy's own", faults, "a secret came from another tenant than the policy's",
			`a key alone means the tenant "default": if another is yours, write KEY/TENANT in the policy, or give --broker-key KEY/TENANT`)
	}
	if strings.HasPrefix(a.verdict.Policy, digestPrefix) {
		a.noteOtherPolicies()
	}
}

// isTenant reports whether r is by a tenant of the policy. One that it leaves unnamed is
// whichever the auditor pins, or else the default.
func (a *audit) isTenant(tenant string, r *wire.Record) bool {
	switch {
	case tenant != "":
		return tenant == r.Tenant
	case slices.ContainsFunc(a.Brokers, func(b Broker) bool { return b.Key == r.Broker }):
		return a.pins(r)
	}
	return r.Tenant == keys.DefaultTenant
}

const digestPrefix = "sha256:"

func (a *audit) noteOtherPolicies() {
	local := make(map[manifest.Bytes32]bool)
	for _, s := range a.manifest.Secrets {
		local[s.Broker] = s.Value != manifest.Commitment{}
	}
	var others []string
	for _, broker := range a.manifest.Brokers() {
		if record := a.records.found[broker]; record != nil && !local[broker] {
			for _, s := range record.Secrets {
				if s.Policy != a.verdict.Policy {
					others = append(others, fmt.Sprintf("%.64s for %.100q", strings.TrimPrefix(s.Policy, digestPrefix), s.Name))
				}
			}
		}
	}
	if len(others) > 0 {
		a.note("the broker applied another policy than the one given; by its file's SHA-256, " + few(others))
	}
}
