// Package seal writes and reads sealed files. Each is an age file, with one more
// stanza that says which broker and key can open it. docs/how-to/sealing.md has the format.
package seal

import (
	"errors"
	"fmt"
	"net/url"
	"strconv"
	"strings"

	"filippo.io/age"

	"github.com/cloister/cloister/attest/manifest"
)

// A KeyID names one version of a broker's sealing key.
type KeyID struct {
	Broker  manifest.Bytes32
	Name    string
	Version int
}

// words are ASCII with no space or colon, as an age stanza needs.
func (id KeyID) words() []string {
	return []string{id.Broker.String(), url.QueryEscape(id.Name), strconv.Itoa(id.Version)}
}

func parseKeyID(words []string) (id KeyID, ok bool) {
	var errName, errVersion error
	id.Name, errName = url.QueryUnescape(words[1])
	id.Version, errVersion = strconv.Atoi(words[2])
	return id, errors.Join(id.Broker.UnmarshalText([]byte(words[0])), errName, errVersion) == nil && id.Name != "" && id.Version > 0
}

// A Key is the public half of a sealing key, which is all that sealing needs.
type Key struct {
	KeyID
	Recipient *age.X25519Recipient
}

const keyPrefix = "cloister-seal-v1"

// String returns the one line that ParseKey reads.
func (k Key) String() string {
	return fmt.Sprintf("%s:%s:%s", keyPrefix, strings.Join(k.words(), ":"), k.Recipient)
}

// ParseKey reads a public key. Its error does not quote text, which may be a private one.
func ParseKey(text string) (Key, error) {
	words := strings.Split(strings.TrimSpace(text), ":")
	if len(words) == 5 && words[0] == keyPrefix {
		id, ok := parseKeyID(words[1:])
		if recipient, err := age.ParseX25519Recipient(words[4]); ok && err == nil {
			return Key{id, recipient}, nil
		}
	}
	return Key{}, errors.New(`not a public sealing key, which is one line that starts with "` + keyPrefix + `:"`)
}
