package audit

import (
	"fmt"
	"slices"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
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
	if len(a.Brokers) == 0 {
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
