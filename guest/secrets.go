//go:build linux && amd64

package guest

import (
	"fmt"
	"slices"

	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// released holds secrets by name, apart by how they may be delivered.
type released struct {
	files, headers map[string][]byte
	records        []wire.SignedRecord
}

// receiveSecrets answers one challenge of each broker, and keeps every secret
// that the manifest names. A workload never starts with only some of them.
func (s *session) receiveSecrets() error {
	owed := make(map[manifest.Bytes32][]manifest.Secret)
	for _, secret := range s.manifest.Secrets {
		owed[secret.Broker] = append(owed[secret.Broker], secret)
	}
	files, headers := make(map[string][]byte), make(map[string][]byte)
	for len(owed) > 0 {
		var challenge wire.Challenge
		if err := s.conn.Receive(&challenge); err != nil {
			return err
		}
		wanted, ok := owed[challenge.Broker]
		if !ok {
			return refuse("the manifest wants no secret from this broker")
		}
		delete(owed, challenge.Broker)
		grants, err := s.answer(challenge)
		if err != nil {
			return err
		}
		for _, secret := range wanted {
			delivery, values := wire.Delivery(s.manifest.Delivery(secret.Name)), headers
			if delivery == wire.AsFile {
				values = files
			}
			if values[secret.Name], err = granted(secret, delivery, grants); err != nil {
				return err
			}
		}
	}
	s.released.files, s.released.headers = files, headers
	return nil
}

func (s *session) answer(challenge wire.Challenge) ([]wire.Grant, error) {
	evidence, _, err := s.attester(s.public.BindRelease(challenge))
	if err != nil {
		return nil, err
	}
	if err := s.conn.Send(&wire.Evidence{Evidence: evidence}); err != nil {
		return nil, err
	}
	var release wire.Release
	if err := s.conn.Receive(&release); err != nil {
		return nil, err
	}
	grants, err := release.Open(s.digest, challenge, s.encryption)
	if err != nil {
		return nil, refuse(err.Error())
	}
	s.released.records = append(s.released.records, release.Record)
	return grants, nil
}

func granted(secret manifest.Secret, delivery wire.Delivery, grants []wire.Grant) ([]byte, error) {
	i := slices.IndexFunc(grants, func(g wire.Grant) bool { return g.Name == secret.Name })
	switch {
	case i < 0:
		return nil, refuse(fmt.Sprintf("secret %q was not released", secret.Name))
	case grants[i].Delivery != delivery:
		return nil, refuse(fmt.Sprintf("secret %q was not released for delivery as %q", secret.Name, delivery))
	case secret.Value != manifest.Commitment{} && secret.Value != grants[i].Secret.Commitment():
		return nil, refuse(fmt.Sprintf("secret %q is not the one that the manifest commits to", secret.Name))
	}
	return grants[i].Secret.Value, nil
}
