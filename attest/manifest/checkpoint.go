package manifest

import (
	"cmp"
	"slices"
)

// A Restore names the checkpoint whose files a sandbox starts with.
type Restore struct {
	Checkpoint Checkpoint `json:"checkpoint"`
	// Older says that the owner knows of a later checkpoint, and wants this one.
	Older bool `json:"older,omitempty"`
}

// A Checkpoint describes a sandbox's files as they once were. Its key is derived
// from the fields down to Recipients, so one that is described falsely does not open.
type Checkpoint struct {
	// Sandbox is the attested signing key of the guest that made it.
	Sandbox Bytes32 `json:"sandbox"`
	// Manifest is the digest of that guest's, which others may share.
	Manifest Bytes32 `json:"manifest"`
	// Version counts that sandbox's checkpoints, from 1.
	Version uint64 `json:"version"`
	// Lineage is in order. It lacks the secrets that the owner supplied.
	Lineage []Received `json:"lineage,omitempty"`
	// Recipients are those to whom the sandbox's output was sealed.
	Recipients []string `json:"recipients,omitempty"`
	// SHA256 and Size are those of the ciphertext.
	SHA256 Bytes32 `json:"sha256"`
	Size   int64   `json:"size"`
}

// Received is a version of a secret or a sealing key that was released to a
// sandbox, or to one whose files it descends from.
type Received struct {
	Broker  Bytes32 `json:"broker"`
	Name    string  `json:"name"`
	Version int     `json:"version"`
}

// Lineage returns all in order, and once each.
func Lineage(all []Received) []Received {
	return slices.Compact(slices.SortedFunc(slices.Values(all), func(a, b Received) int {
		return cmp.Or(slices.Compare(a.Broker[:], b.Broker[:]), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Version, b.Version))
	}))
}

// From returns the part of c's lineage that one broker released.
func (c Checkpoint) From(broker Bytes32) []Received {
	return slices.DeleteFunc(slices.Clone(c.Lineage), func(r Received) bool { return r.Broker != broker })
}

// Brokers lists, in order, those of c's lineage.
func (c Checkpoint) Brokers() []Bytes32 {
	var brokers []Bytes32
	for _, r := range c.Lineage {
		brokers = append(brokers, r.Broker)
	}
	return slices.Compact(brokers)
}

// Restores reports whether m starts from a checkpoint.
func (m *Manifest) Restores() bool { return m.Restore.Checkpoint.Version != 0 }

func (m *Manifest) validateRestore(f *faults) {
	c := m.Restore.Checkpoint
	if !m.Restores() {
		f.require(!m.Restore.Older && c.Sandbox == Bytes32{} && c.Manifest == Bytes32{} && c.SHA256 == Bytes32{} && c.Size == 0 && len(c.Lineage)+len(c.Recipients) == 0,
			"restore", "needs the checkpoint's version")
		return
	}
	f.require(m.Interactive, "restore", "requires interactive")
	f.require(c.Sandbox != Bytes32{} && c.SHA256 != Bytes32{} && c.Size > 0, "restore", "needs the checkpoint's sandbox, digest and size")
	f.require(slices.Equal(c.Lineage, Lineage(c.Lineage)), "restore", "has a lineage that is repeated or out of order")
	for _, r := range c.Lineage {
		f.require(r.Broker != Bytes32{} && isSecretName(r.Name) && r.Version > 0, "restore", "needs a broker, a name and a version for each secret")
	}
	f.text("restore", c.Recipients...)
	widens := len(m.Recipients) == 0 || slices.ContainsFunc(m.Recipients, func(r string) bool { return !slices.Contains(c.Recipients, r) })
	f.require(len(c.Recipients) == 0 || !widens, "recipients", "must be some or all of those to whom the checkpoint's sandbox was sealed")
}
