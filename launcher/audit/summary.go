package audit

import (
	"encoding/json"
	"slices"
	"time"

	"github.com/cloister/cloister/attest"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/receipt"
	"github.com/cloister/cloister/guest/wire"
)

// A Summary is what a receipt says, with what was disclosed of it. It never holds
// the value of a variable of the manifest.
type Summary struct {
	// Time is that of the release by a pinned broker if TimeVouched, and else only
	// the owner's claim. Either is from before the workload started.
	Time           time.Time        `json:"time"`
	TimeVouched    bool             `json:"time_vouched"`
	ManifestDigest manifest.Bytes32 `json:"manifest_digest"`
	// Manifest has its Command filled in, if that was disclosed.
	Manifest *manifest.Manifest `json:"manifest"`
	Secrets  []Secret           `json:"secrets,omitempty"`
	// Inputs follows the manifest's list.
	Inputs []File `json:"inputs,omitempty"`
	// Exit is exact if Disclosed. Otherwise it lacks the denials, which Denied
	// counts, and for sealed output is only coarse.
	Exit      wire.Exit `json:"exit"`
	Disclosed bool      `json:"exit_disclosed"`
	Denied    int64     `json:"denied"`
	// Succeeded says that the job ran its course and that no output was left out.
	// Otherwise Failures says why not, or is empty if that is withheld.
	Succeeded bool     `json:"succeeded"`
	Failures  []string `json:"failures,omitempty"`
	// Signals counts those that the owner sent to the workload.
	Signals int64 `json:"signals_from_owner"`
	// Output and Stdout are digests, if they were disclosed. That of stdin is in Later.
	Output string `json:"output,omitempty"`
	Stdout string `json:"stdout,omitempty"`
	// Sealed is the SHA-256 of the age file.
	Sealed manifest.Bytes32 `json:"sealed_sha256,omitzero"`
	Later  []Step           `json:"vouched_by_agent_alone,omitempty"`
}

// A File is an input. What is withheld is empty.
type File struct {
	Name   string `json:"name,omitempty"`
	Digest string `json:"digest,omitempty"`
}

// A Secret is one that a broker's record names.
type Secret struct {
	wire.Released
	Broker manifest.Bytes32 `json:"broker"`
	// Vouched says that Broker is pinned, or is the policy's. Any other may be the owner's own.
	Vouched bool `json:"vouched"`
	// LogIndex is the release's place in Tenant's log.
	Tenant   string `json:"tenant"`
	LogIndex uint64 `json:"log_index"`
}

// A Step is a receipt.Step, with its detail if that was disclosed.
type Step struct {
	Kind   string          `json:"kind"`
	Detail json.RawMessage `json:"detail,omitempty"`
}

// Inspect returns what a receipt says, which anyone could have written. d may be nil.
func Inspect(envelope []byte, d *receipt.Disclosure) (*Summary, *attest.Evidence, error) {
	a, err := open(envelope)
	if err != nil {
		return nil, nil, err
	}
	a.disclose(d)
	a.readRecords()
	a.readSteps()
	return a.summary(), a.evidence, nil
}

func (a *audit) summary() *Summary {
	c := a.receipt.Command
	s := &Summary{
		Time: a.receipt.FromOwner.Time, ManifestDigest: a.digest, Manifest: new(*a.manifest), Denied: c.Denied, Signals: c.Signals, Sealed: a.receipt.Sealed.File,
	}
	s.Manifest.Command, _ = a.manifest.OpenCommand(a.openings)
	if r := a.records.pinned; r != nil {
		s.Time, s.TimeVouched = r.Time, true
	}
	value := func(c manifest.Commitment) string {
		text, _ := a.openings.Open(c)
		return text
	}
	s.Output = value(a.receipt.Output)
	s.Stdout, _ = a.stdout()
	if s.Exit, s.Disclosed = a.exit(); s.Disclosed {
		s.Denied = s.Exit.Public().Denied
	}
	s.Failures, s.Succeeded = a.failures()
	s.Succeeded = s.Succeeded && len(s.Failures) == 0
	// A hostile manifest can repeat the commitment to one large value.
	short := func(c manifest.Commitment) string {
		if len(a.openings[c].Value) > 4096 {
			return ""
		}
		return value(c)
	}
	for _, in := range a.manifest.Inputs {
		s.Inputs = append(s.Inputs, File{short(in.Name), short(in.Content)})
	}
	for _, broker := range a.manifest.Brokers() {
		if r := a.records.found[broker]; r != nil {
			for _, secret := range r.Secrets {
				s.Secrets = append(s.Secrets, Secret{secret, broker, a.pins(r) || slices.Contains(a.records.named, r), r.Tenant, r.LogIndex})
			}
		}
	}
	seen := make(map[manifest.Commitment]bool)
	for _, step := range a.receipt.Later {
		shown := Step{Kind: step.Kind}
		if detail := a.openings[step.Detail].Value; !seen[step.Detail] && json.Valid(detail) {
			shown.Detail = detail
		}
		s.Later, seen[step.Detail] = append(s.Later, shown), true
	}
	return s
}
