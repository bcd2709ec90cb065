package manifest

import (
	"fmt"
	"strings"
	"unicode"
)

// An Input is a file or folder in /sandbox. Its two commitments open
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
}

func isSecretName(name string) bool {
	return name != "" && len(name) <= 128 && name[0] != '.' && !strings.ContainsFunc(name, func(r rune) bool {
		return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("_-.", r)
	})
}
