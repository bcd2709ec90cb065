package manifest

import (
	"errors"
	"fmt"
	"path"
	"strings"
	"unicode/utf8"
)

// validate reports every fault at once, each with its field.
func (m *Manifest) validate() error {
	if m.Version != Version {
		return fmt.Errorf("manifest has version %d, and this program reads version %d", m.Version, Version)
	}
	var f faults
	f.require(m.Image.RootHash != Bytes32{} && m.Image.Blocks > 0, "image", "is missing")
	f.text("image", m.Image.Name, m.Image.Digest)
	f.text("command", m.Command...)
	f.require(len(m.Command) == 0 || m.Arguments == Commitment{}, "command", "is both in the clear and behind a commitment")
	f.require(!m.SkipEntrypoint || m.HasCommand(), "command", "is needed when the entrypoint is skipped")
	f.text("workdir", m.WorkDir)
	f.require(m.WorkDir == "" || path.IsAbs(m.WorkDir) && path.Clean(m.WorkDir) == m.WorkDir,
		"workdir", "must be a clean absolute path")
	for i, v := range m.Env {
		field := fmt.Sprintf("env %q", v.Name)
		f.text(field, v.Name)
		f.require(v.Name != "" && !strings.Contains(v.Name, "="), field, `needs a name without "="`)
		f.require(i == 0 || m.Env[i-1].Name < v.Name, field, "is repeated or out of order")
	}
	m.validateSecrets(&f)
	m.validateNetwork(&f)
	m.validateLimits(&f)
	m.validateRestore(&f)
	f.text("recipients", m.Recipients...)
	for name, value := range m.Labels {
		f.text("labels", name, value)
		f.require(name != "", "labels", "needs a name for each value")
	}
	f.require(!m.Terminal || m.Interactive, "terminal", "requires interactive")
	f.require(m.Owner != Bytes32{}, "owner", "is missing")
	f.require(m.Nonce != Bytes32{}, "nonce", "is missing")
	return errors.Join(f...)
}

type faults []error

func (f *faults) require(ok bool, field, problem string) {
	if !ok {
		*f = append(*f, errors.New(field+" "+problem))
	}
}

// text refuses what JSON would silently replace, and what execve would cut short.
func (f *faults) text(field string, values ...string) {
	for _, v := range values {
		f.require(utf8.ValidString(v) && !strings.ContainsRune(v, 0), field, "must be UTF-8 text with no NUL byte")
	}
}
