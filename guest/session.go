//go:build linux && amd64

package guest

import (
	"crypto/ed25519"
	"crypto/tls"
	"errors"
	"fmt"
	"sync"

	"github.com/cloister/cloister/attest/activity"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/wire"
)

// A session is a connection that has proved to be the owner's.
type session struct {
	*agent
	conn           *wire.Conn
	job            wire.Job
	manifest       *manifest.Manifest
	digest         manifest.Bytes32
	released       released
	activity       activity.Recorder
	stdout, stderr *stream

	mu    sync.Mutex // guards ended, and is held while a StdinTaken is sent
	ended bool
}

// admit attests to whoever has connected. It returns a session only for the
// manifest whose digest is in the guest's own evidence, and only to its owner.
func (a *agent) admit(secure *tls.Conn, conn *wire.Conn) (*session, error) {
	if err := secure.Handshake(); err != nil {
		return nil, err
	}
	state := secure.ConnectionState()
	reportData, err := a.public.BindChannel(state)
	if err != nil {
		return nil, err
	}
	evidence, digest, err := a.attester(reportData)
	if err != nil {
		return nil, err
	}
	if err := conn.Send(&wire.Hello{Keys: a.public, Evidence: evidence}); err != nil {
		return nil, err
	}

	s := &session{agent: a, conn: conn, digest: digest}
	if err := conn.Receive(&s.job); err != nil {
		return nil, err
	}
	if manifest.Digest(s.job.Manifest) != digest {
		return nil, refuse("this guest was launched for another manifest")
	}
	if s.manifest, err = manifest.Parse(s.job.Manifest); err != nil {
		return nil, err
	}
	if !ed25519.PublicKey(s.manifest.Owner[:]).Equal(state.PeerCertificates[0].PublicKey) {
		return nil, refuse("this connection does not hold the manifest's owner key")
	}
	return s, s.checkRecipients()
}

// run is the guest's side of release, execute and account.
func (s *session) run() error {
	if err := s.receiveSecrets(); err != nil {
		return err
	}
	image, err := mountImage(s.manifest.Image)
	if err != nil {
		return err
	}
	spec, err := s.workload(image)
	if err != nil {
		return err
	}
	if err := s.buildRoot(spec); err != nil {
		return fmt.Errorf("build the file system: %w", err)
	}
	if err := s.receiveInputs(sandboxDir, spec.UID, spec.GID); err != nil {
		return err
	}
	closeNetwork, err := s.openNetwork(&spec)
	if err != nil {
		return fmt.Errorf("open the network: %w", err)
	}
	if err := s.lockRoot(&spec); err != nil {
		return fmt.Errorf("lock the file system: %w", err)
	}
	exit, err := s.execute(spec)
	closeNetwork()
	if err != nil {
		return err
	}
	return s.account(exit)
}

// open returns the value behind one of the manifest's commitments.
func (s *session) open(c manifest.Commitment, what string) (string, error) {
	value, ok := s.job.Disclosure.Open(c)
	if !ok {
		return "", refuse(what + " is not the one that the manifest commits to")
	}
	return value, nil
}

func refuse(reason string) error { return &wire.Failure{Message: reason, Refused: true} }

func failure(err error) *wire.Failure {
	cause, ok := errors.AsType[*wire.Failure](err)
	return &wire.Failure{Message: err.Error(), Refused: ok && cause.Refused}
}
