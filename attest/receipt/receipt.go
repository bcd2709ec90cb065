// Package receipt is the format of a run's proof: an in-toto statement in a DSSE
// envelope, signed by the agent's attested key. The agent links it.
//
// [Open] shows only that some key signed a receipt. Package launcher/audit says
// whether that key was a guest's, and whether to believe the guest.
package receipt

import (
	"crypto/sha512"
	"encoding/json"
	"time"

	"github.com/cloister/cloister/attest/activity"
	"github.com/cloister/cloister/attest/manifest"
)

// A Receipt is the statement's predicate. The agent vouches for all of it but
// FromOwner. Whatever could be guessed from a plain digest is a commitment, which
// a [Disclosure] opens.
type Receipt struct {
	// Platform is the one on the guest's measured command line.
	Platform  string `json:"platform"`
	Simulated bool   `json:"simulated"`
	// Manifest is in its canonical encoding, whose digest Evidence binds.
	Manifest json.RawMessage `json:"manifest"`
	// Evidence is a report or quote over ReportData, taken before the workload
	// ran. It is absent if the owner asked for no receipt.
	Evidence []byte `json:"evidence,omitempty"`
	// Releases has the signed record of each of the manifest's brokers.
	Releases []Release `json:"releases,omitempty"`
	Command  Command   `json:"command"`
	// Later lists, in order, what an interactive manifest's owner did afterwards.
	// No hardware binds it and no broker judged it.
	Later []Step `json:"vouched_by_agent_alone,omitempty"`
	// Output commits to the digest of /out. It is zero if that was discarded.
	Output manifest.Commitment `json:"output,omitzero"`
	// Sealed is set if the manifest has recipients.
	Sealed    Sealed    `json:"sealed,omitzero"`
	FromOwner FromOwner `json:"unvouched_from_owner,omitzero"`
}

// A Release is a broker's record as it was signed.
type Release struct {
	Payload   []byte `json:"payload"`
	Signature []byte `json:"signature"`
}

// A Command says how the manifest's command ended. Where output is sealed, it has only a
// coarse outcome and the commitments.
type Command struct {
	Outcome string `json:"outcome"`
	Code    uint8  `json:"code"`
	// LeftOut says that /out had entries which could not be carried.
	LeftOut    bool  `json:"left_out,omitempty"`
	CPUMicros  int64 `json:"cpu_us,omitempty"`
	PeakMemory int64 `json:"peak_memory,omitempty"`
	// Activity lacks the denials, whose text is the workload's. Denied counts them.
	Activity activity.Log `json:"activity,omitzero"`
	Denied   int64        `json:"denied,omitempty"`
	// Signals counts those that the owner sent, which no manifest shows.
	Signals int64 `json:"signals_from_owner,omitempty"`
	// Stdout and Stderr commit to the streams' digests, and Log to the JSON of
	// the exact ending, with the whole activity log.
	Stdout manifest.Commitment `json:"stdout"`
	Stderr manifest.Commitment `json:"stderr"`
	Log    manifest.Commitment `json:"log"`
}

// A Step is one thing that an owner did in a running guest, such as "exec".
type Step struct {
	Kind string `json:"kind"`
	// Detail commits to JSON that says what was asked and what came of it.
	Detail manifest.Commitment `json:"detail"`
}

// Sealed holds SHA-256 digests of sealed output. None confirms a guess, since each
// covers random bytes.
type Sealed struct {
	// File is that of the age file. The receipt inside that file has none.
	File manifest.Bytes32 `json:"file,omitzero"`
	// Account is that of the account.json in it.
	Account manifest.Bytes32 `json:"account"`
	// Archive is that of the decrypted stream, up to the last byte of account.json.
	Archive manifest.Bytes32 `json:"archive,omitzero"`
}

// FromOwner is what the owner handed to the agent. The signature keeps it from
// being changed afterwards, and says nothing of its truth.
type FromOwner struct {
	// Time is when the owner says that it verified the guest.
	Time time.Time `json:"time"`
	// Collateral is the certificates, lists and documents that it used.
	Collateral [][]byte `json:"collateral,omitempty"`
}

// ReportData is what a receipt's evidence must carry for key to be the guest's.
func ReportData(key manifest.Bytes32) [64]byte {
	return sha512.Sum512(append([]byte("cloister receipt v1\x00"), key[:]...))
}
