package keys

import (
	"context"
	"crypto/sha256"
	"fmt"

	"filippo.io/age"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
	"github.com/cloister/cloister/keys/seal"
)

const actionUnseal = "unseal"

// newSealingKey returns the stored form of the age identity in given, or of a new one.
func newSealingKey(given []byte) ([]byte, error) {
	if given == nil {
		key, err := age.GenerateX25519Identity()
		if err != nil {
			return nil, err
		}
		return []byte(key.String()), nil
	}
	identities, err := seal.ParseIdentities(given)
	if err != nil {
		return nil, fail(Invalid, "a sealing key: %v", err)
	}
	key, ok := identities[0].(*age.X25519Identity)
	if !ok || len(identities) > 1 {
		return nil, fail(Invalid, `a sealing key is one X25519 identity, which starts with "AGE-SECRET-KEY-1"`)
	}
	return []byte(key.String()), nil
}

func (b *Broker) sealingKey(r reader, s Secret, version int) (*age.X25519Identity, error) {
	if s.Kind != SealingKey {
		return nil, fail(Invalid, "secret %q is not a sealing key", s.Name)
	} else if s.find(version) < 0 {
		return nil, fail(NotFound, "sealing key %q has no version %d: it was removed, or lost when the broker went back to an older store, so what was sealed under it cannot be opened", s.Name, version)
	}
	value, err := need[manifest.Opening](r, b.valueKey(s.Name, version))
	if err != nil {
		return nil, err
	}
	key, err := age.ParseX25519Identity(string(value.Value))
	if err != nil {
		return nil, fmt.Errorf("the stored sealing key %q is malformed", s.Name)
	}
	return key, nil
}

func (b *Broker) publicKey(ctx context.Context, request secretRequest) (text string, err error) {
	err = b.view(ctx, func(r reader) error {
		s, err := b.secret(r, request.Name)
		if err != nil {
			return err
		} else if s.Version == 0 {
			return s.noCurrent()
		} else if err := b.refuseRetired(r, s.Name, s.Version); err != nil {
			return err
		}
		key, err := b.sealingKey(r, s, s.Version)
		if err == nil {
			text = seal.Key{KeyID: seal.KeyID{Broker: b.Key(), Name: s.Name, Version: s.Version}, Recipient: key.Recipient()}.String()
		}
		return err
	})
	return text, err
}

func (b *Broker) readHeader(text string) (*seal.Header, error) {
	h, err := seal.ParseHeader([]byte(text))
	if err != nil {
		return nil, fail(Invalid, "a sealed file: %v", err)
	} else if h.Key.Broker != b.Key() {
		return nil, fail(Invalid, "the file was sealed for the broker %s, and this is %s", h.Key.Broker, b.Key())
	}
	return h, nil
}

// fileKey returns the key of the one file that h starts, and how to log that. It
// authenticates h, and so its label.
func (b *Broker) fileKey(r reader, s Secret, h *seal.Header) ([]byte, wire.Released, error) {
	released := s.released()
	released.Version, released.Header = h.Key.Version, sha256.Sum256([]byte(h.Text))
	key, err := b.sealingKey(r, s, h.Key.Version)
	if err != nil {
		return nil, released, err
	}
	fileKey, err := h.FileKey(key)
	if err != nil {
		return nil, released, fail(Refused, "refused: the file was not sealed under version %d of the key %q, or its header was changed", h.Key.Version, s.Name)
	}
	return fileKey, released, nil
}

// inputKey is fileKey for an input. A policy judges what the manifest says of the
// file, so that must be what the file says of itself.
func (b *Broker) inputKey(r reader, s Secret, sealed manifest.Sealing) ([]byte, wire.Released, error) {
	h, err := b.readHeader(sealed.Header)
	if err == nil && (h.Key.Name != sealed.Key || h.Folder != sealed.Folder || h.Text != sealed.Header) {
		err = fail(Refused, "refused: the manifest does not describe a sealed input as its header does")
	}
	if err != nil {
		return nil, s.released(), err
	}
	return b.fileKey(r, s, h)
}

// unseal gives a file's key to one who could change the policy anyway, and logs that.
func (b *Broker) unseal(ctx context.Context, header string) (key []byte, err error) {
	h, err := b.readHeader(header)
	if err != nil {
		return nil, err
	}
	if _, err := b.change(ctx, actionUnseal, func(w writer, e *Entry) error {
		s, err := b.secret(w.reader, h.Key.Name)
		if err != nil {
			return err
		}
		e.Secrets = make([]wire.Released, 1)
		key, e.Secrets[0], err = b.fileKey(w.reader, s, h)
		return err
	}); err != nil {
		return nil, err
	}
	return key, nil
}
