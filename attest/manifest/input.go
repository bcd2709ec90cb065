package manifest

import (
	"fmt"
	"slices"
	"strings"
	"unicode"
)

// An Input is a file or folder in /sandbox. Its commitments open
// separately, so a name can be shown without a digest that could be guessed from.
type Input struct {
	// Name commits to a clean relative path.
	Name Commitment `json:"name"`
	// Content commits to the result of Tree.Sum.
	Content Commitment `json:"content"`
	// Executable is set for a single file with an execute bit. Within a
	// folder those bits are part of Content.
	Executable bool `json:"executable,omitempty"`
	// ReadOnly keeps the workload from changing it.
	ReadOnly bool `json:"read_only,omitempty"`
	// Sealed is set for an age file that the agent opens. Content is then that
	// of the ciphertext.
	Sealed Sealing `json:"sealed,omitzero"`
	// Attributes commits to the digest of the permission bits and modification times.
	// If it is unset, or a broker's record says so, the agent gives the input fixed ones.
	Attributes Commitment `json:"attributes,omitzero"`
	// KeptBack commits to the paths in a folder that the job names as secrets and does
	// not send, with a NUL between them. It is only the owner's claim.
	KeptBack Commitment `json:"kept_back,omitzero"`
}

// IsSealed reports whether the agent opens the input with a broker's help.
func (in Input) IsSealed() bool { return in.Sealed != Sealing{} }

// MaxSealedHeader bounds Sealing.Header.
const MaxSealedHeader = 64 << 10

// A Sealing says who can open an input. The broker holds the rest to Header, which
// it authenticates, so a policy may rely on them.
type Sealing struct {
	// Broker is the Ed25519 key that must sign the release of the file's key.
	Broker Bytes32 `json:"broker"`
	// Key is the broker's name for the sealing key.
	Key string `json:"key"`
	// Folder says that the plaintext is a tar to unpack.
	Folder bool `json:"folder,omitempty"`
	// Header is the age header of the file.
	Header string `json:"header"`
}

// Brokers lists, once each, the brokers of the secrets, the sealed inputs and the
// restored checkpoint.
func (m *Manifest) Brokers() []Bytes32 { return m.brokers(true) }

// Custodians lists those of Brokers that give more than the owner's own secrets.
func (m *Manifest) Custodians() []Bytes32 { return m.brokers(false) }

func (m *Manifest) brokers(local bool) []Bytes32 {
	brokers := m.Restore.Checkpoint.Brokers()
	for _, s := range m.Secrets {
		if local || s.Value == (Commitment{}) {
			brokers = append(brokers, s.Broker)
		}
	}
	for _, in := range m.Inputs {
		if in.IsSealed() {
			brokers = append(brokers, in.Sealed.Broker)
		}
	}
	slices.SortFunc(brokers, func(a, b Bytes32) int { return slices.Compare(a[:], b[:]) })
	return slices.Compact(brokers)
}

// A Secret appears as /run/secrets/Name.
type Secret struct {
	Name string `json:"name"`
	// Broker is the Ed25519 key that must sign its release.
	Broker Bytes32 `json:"broker"`
	// Value is set for a secret that the owner supplies.
	Value Commitment `json:"value,omitzero"`
}

func (m *Manifest) validateSecrets(f *faults) {
	for i, s := range m.Secrets {
		field := fmt.Sprintf("secret %q", s.Name)
		f.require(isSecretName(s.Name), field, `needs a name of up to 128 letters, digits, "_", "-" and ".", not starting with "."`)
		f.require(i == 0 || m.Secrets[i-1].Name < s.Name, field, "is repeated or out of order")
		f.require(s.Broker != Bytes32{}, field, "has no broker key")
	}
	for i, in := range m.Inputs {
		if s := in.Sealed; in.IsSealed() {
			field := fmt.Sprintf("sealed input number %d", i+1)
			f.text(field, s.Header)
			f.require(s.Broker != Bytes32{} && isSecretName(s.Key), field, "needs a broker key and the name of a sealing key")
			f.require(s.Header != "" && len(s.Header) <= MaxSealedHeader, field, "needs a header of up to 64K")
			f.require(!s.Folder || !in.Executable, field, "cannot be both a folder and executable")
		}
	}
}

func isSecretName(name string) bool {
	return name != "" && len(name) <= 128 && name[0] != '.' && !strings.ContainsFunc(name, func(r rune) bool {
		return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("_-.", r)
	})
}
