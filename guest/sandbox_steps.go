//go:build linux && amd64

package guest

import (
	"bytes"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// A longer command is recorded by its digest, and a longer path refused.
const maxStepText = 4096

// A step is the detail of one receipt.Step.
type step struct {
	Args []string `json:"args,omitempty"`
	// ArgsDigest stands for long Args, and EnvDigest for the variables. Each is
	// that of the items, with a NUL after each.
	ArgsDigest string `json:"args_digest,omitempty"`
	EnvDigest  string `json:"env_digest,omitempty"`
	Terminal   bool   `json:"terminal,omitempty"`
	// Entrypoint marks a pooled run's command, which waited for every copy before it.
	Entrypoint bool `json:"entrypoint,omitempty"`
	// Path is a command's working directory, or what was copied.
	Path string `json:"path,omitempty"`
	Port uint16 `json:"port,omitempty"`
	// Version is a checkpoint's.
	Version uint64 `json:"version,omitempty"`

	// The rest is empty for a step that failed.
	Outcome   wire.Outcome `json:"outcome,omitempty"`
	Code      uint8        `json:"code,omitempty"`
	CPUMicros int64        `json:"cpu_us,omitempty"`
	Stdin     string       `json:"stdin,omitempty"`
	Stdout    string       `json:"stdout,omitempty"`
	Stderr    string       `json:"stderr,omitempty"`
	Tree      string       `json:"tree,omitempty"`
	// Attributes is the digest of the modes and times of what was copied in.
	Attributes string `json:"attributes,omitempty"`
	// Incomplete marks a copy that broke off. Tree is then of the entries that were whole.
	Incomplete bool `json:"incomplete,omitempty"`
	// SHA256 is that of a checkpoint's ciphertext.
	SHA256 manifest.Bytes32 `json:"sha256,omitzero"`
}

func commandStep(e wire.Exec) *step {
	digest := func(items string) string { return fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(items+"\x00"))) }
	s := &step{Args: e.Args, Terminal: e.Terminal, Entrypoint: e.Entrypoint, Path: e.Dir}
	if args := strings.Join(e.Args, "\x00"); len(args) > maxStepText {
		s.Args, s.ArgsDigest = nil, digest(args)
	}
	if len(e.Env) > 0 {
		s.EnvDigest = digest(string(bytes.Join(e.Env, []byte{0})))
	}
	return s
}

// record puts s in the books before it happens, so that nothing happens that the
// receipt lacks. amend writes it again, once its ending has been filled in.
func (b *sandbox) record(kind string, s *step) (amend func(), err error) {
	if len(s.Path) > maxStepText {
		return nil, errors.New("the path is too long")
	}
	detail, _ := json.Marshal(s) // a step has nothing that could fail to encode
	books := &b.first.books

	b.mu.Lock()
	defer b.mu.Unlock()
	if err := books.room(); err != nil {
		return nil, err
	}
	at := len(books.later)
	books.note(kind, string(detail))
	return func() {
		whole, _ := json.Marshal(s)
		b.mu.Lock()
		defer b.mu.Unlock()
		books.later[at].detail = string(whole)
		books.laterSize += base64.StdEncoding.EncodedLen(len(whole) - len(detail))
	}, nil
}
