package wire

import (
	"crypto/sha256"
	"encoding/json"
	"io"

	"github.com/cloister/cloister/attest/activity"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/attest/receipt"
)

// A ReceiptRequest is what an owner adds to a receipt. With one, the agent adds
// evidence for its key.
type ReceiptRequest = receipt.FromOwner

// An Account is the agent's last word on every run.
type Account struct {
	// Receipt is the signed envelope.
	Receipt json.RawMessage `json:"receipt"`
	// Openings open its commitments, unless they are sealed with the output.
	Openings manifest.Disclosure `json:"openings,omitempty"`
}

// OutcomeSealed stands for any outcome that only the recipients may learn. Its
// code is 0 for success, and otherwise 1.
const OutcomeSealed Outcome = "sealed"

// OutcomeWithheld stands for any outcome at all, where even success is for the
// recipients alone to learn.
const OutcomeWithheld Outcome = "withheld"

// CutShort reports whether the files in /out may be half written.
func (o Outcome) CutShort() bool { return o != Exited && o != Finished }

// Coarse returns all that may be told of e outside sealed output. A timeout is
// no secret from anyone who has a clock.
func (e Exit) Coarse() Exit {
	switch {
	case e.Outcome == TimedOut || e.Outcome == Expired || e.Outcome == Finished && !e.LeftOut:
		return Exit{Outcome: e.Outcome}
	case e.Outcome == Exited && e.Code == 0 && !e.Withheld && !e.LeftOut:
		return Exit{Outcome: OutcomeSealed}
	}
	return Exit{Outcome: OutcomeSealed, Code: 1}
}

// Public returns what a receipt shows of e to any reader.
func (e Exit) Public() receipt.Command {
	c := receipt.Command{
		Outcome: string(e.Outcome), Code: e.Code, LeftOut: e.LeftOut, CPUMicros: e.CPUMicros, PeakMemory: e.PeakMemory,
		Activity: activity.Log{Connections: e.Activity.Connections, Installs: e.Activity.Installs, Dropped: e.Activity.Dropped},
	}
	for _, d := range e.Activity.Denials {
		c.Denied += d.Count
	}
	return c
}

// Listing is Digesting, for a tree whose entries are to be disclosed.
func Listing(list *receipt.Listing, visit Visitor) Visitor {
	return func(e Entry, content io.Reader) error {
		if !e.IsFile() {
			if e.Kind != Skipped {
				list.Add(e.Kind, e.Path, []byte(e.Target))
			}
			return visit(e, nil)
		}
		hash := sha256.New()
		content = io.TeeReader(content, hash)
		if err := visit(e, content); err != nil {
			return err
		}
		if _, err := io.Copy(io.Discard, content); err != nil {
			return err
		}
		list.Add(e.Kind, e.Path, hash.Sum(nil))
		return nil
	}
}
