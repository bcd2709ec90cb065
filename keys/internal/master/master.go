// Package master protects the one key under which a broker's records are
// encrypted, by a file, a passphrase, a TPM or Vault's transit engine.
package master

import (
	"context"
	"errors"
	"path/filepath"
	"strings"
)

// A Key wraps and unwraps a small secret. It is not safe for concurrent use.
type Key interface {
	Wrap(ctx context.Context, secret []byte) ([]byte, error)
	Unwrap(ctx context.Context, wrapped []byte) ([]byte, error)
}

// A Spec names a master key, and holds nothing secret.
type Spec struct {
	// Kind says which wrapped forms the key may open.
	Kind string
	// Text is the spec as it can be saved: any path in it is absolute.
	Text string
	Key
}

// ErrWrongKey means that a key was at hand, and is not the one that wrapped.
var ErrWrongKey = errors.New("it is not a master key of this broker")

// Parse reads KIND:PLACE. It touches nothing, and no error quotes text, which
// may be a passphrase typed by mistake.
func Parse(text string) (Spec, error) {
	kind, place, _ := strings.Cut(text, ":")
	if place == "" {
		kind = ""
	}
	path, err := filepath.Abs(place)
	if err != nil {
		return Spec{}, err
	}
	switch kind {
	case "file":
		return Spec{kind, kind + ":" + path, keyFile(path)}, nil
	case "passphrase":
		return Spec{kind, kind + ":" + path, passphraseIn(path)}, nil
	case "passphrase-env":
		return Spec{"passphrase", text, passphraseFrom(place)}, nil
	case "tpm":
		return Spec{kind, kind + ":" + path, tpm(path)}, nil
	case "vault":
		v, err := newVault(place)
		return Spec{kind, text, v}, err
	}
	return Spec{}, errors.New("a master key is file:PATH, passphrase:PATH, passphrase-env:VARIABLE, tpm:DEVICE or vault:URL")
}
