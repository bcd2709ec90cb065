//go:build linux && amd64

package guest

import (
	"fmt"
	"slices"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// released holds secrets, apart by how they may be delivered.
type released struct {
	// files and headers are by name.
	files, headers map[string][]byte
	// inputKeys opens sealed inputs, by their index in the manifest.
	inputKeys map[int][]byte
	records   []wire.SignedRecord
	heritage  heritage
	// pinned is set if a broker gave a secret for this command alone.
	pinned bool
	// fixedAttributes is set if the owner may not choose the modes and times of files.
	fixedAttributes bool
	// varied is set if a broker lets the owner vary what the workload gets.
	varied bool
}

// receiveSecrets answers one challenge of each broker, and keeps every secret
// that the manifest names. A workload never starts with only some of them.
func (s *session) receiveSecrets() error {
	got := released{files: map[string][]byte{}, headers: map[string][]byte{}, inputKeys: map[int][]byte{}}
	for owing := s.manifest.Brokers(); len(owing) > 0; {
		var challenge wire.Challenge
		if err := s.conn.Receive(&challenge); err != nil {
			return err
		}
		i := slices.Index(owing, challenge.Broker)
		if i < 0 {
			return refuse("the manifest wants no secret from this broker")
		}
		owing = slices.Delete(owing, i, i+1)
		grants, record, err := s.answer(challenge)
		if err != nil {
			return err
		}
		if err := got.keep(s.manifest, challenge.Broker, grants); err != nil {
			return err
		}
		opened, err := record.Open(challenge.Broker)
		if err != nil {
			return err
		}
		s.clock.raise(opened.Time)
		got.heritage.keep(s.manifest, challenge.Broker, opened.Secrets, grants)
		got.pinned = got.pinned || opened.PinnedCommand
		got.varied = got.varied || opened.VariedInput
		got.fixedAttributes = got.fixedAttributes || opened.FixedAttributes
		got.records = append(got.records, record)
	}
	s.released = got
	return nil
}

// keep takes from grants all that m wants of broker, and nothing else.
func (r released) keep(m *manifest.Manifest, broker manifest.Bytes32, grants []wire.Grant) (err error) {
	for _, secret := range m.Secrets {
		if secret.Broker != broker {
			continue
		}
		delivery, values := wire.Delivery(m.Delivery(secret.Name)), r.headers
		if delivery == wire.AsFile {
			values = r.files
		} else {
			r.files[secret.Name] = []byte(manifest.Placeholder(secret.Name))
		}
		if values[secret.Name], err = granted(secret, delivery, grants); err != nil {
			return err
		}
	}
	for i, in := range m.Inputs {
		if in.Sealed.Broker != broker {
			continue
		}
		if r.inputKeys[i], err = granted(manifest.Secret{Name: in.Sealed.Key}, wire.AsInputKey(i), grants); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) answer(challenge wire.Challenge) (grants []wire.Grant, record wire.SignedRecord, err error) {
	evidence, _, err := s.attester(s.public.BindRelease(challenge))
	if err != nil {
		return nil, record, err
	}
	if err := s.conn.Send(&wire.Evidence{Evidence: evidence}); err != nil {
		return nil, record, err
	}
	var release wire.Release
	if err := s.conn.Receive(&release); err != nil {
		return nil, record, err
	}
	// The record goes into the receipt, and the release's signature does not cover it.
	if grants, err = release.Open(s.digest, challenge, s.encryption); err == nil {
		_, err = release.Record.OpenFor(s.digest, challenge, s.public)
	}
	if err != nil {
		return nil, record, refuse(err.Error())
	}
	return grants, release.Record, nil
}

func granted(secret manifest.Secret, delivery wire.Delivery, grants []wire.Grant) ([]byte, error) {
	i := slices.IndexFunc(grants, func(g wire.Grant) bool { return g.Name == secret.Name && g.Delivery == delivery })
	switch {
	case i < 0:
		return nil, refuse(fmt.Sprintf("secret %q was not released for delivery as %q", secret.Name, delivery))
	case secret.Value != manifest.Commitment{} && secret.Value != grants[i].Secret.Commitment():
		return nil, refuse(fmt.Sprintf("secret %q is not the one that the manifest commits to", secret.Name))
	}
	return grants[i].Secret.Value, nil
}
