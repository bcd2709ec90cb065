//go:build linux && amd64

package guest

import (
	"crypto/ed25519"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/cloister/cloister/attest/activity"
	"github.com/cloister/cloister/attest/manifest"
	"github.com/cloister/cloister/guest/internal/confine"
	"github.com/cloister/cloister/guest/wire"
)

// A session is a connection that has proved to be the owner's.
type session struct {
	*agent
	secure                *tls.Conn // under conn
	conn                  *wire.Conn
	job                   wire.Job
	manifest              *manifest.Manifest
	digest                manifest.Bytes32
	books                 books
	output                outputMeter
	released              released
	activity              activity.Recorder
	stdin, stdout, stderr *stream
	// whole is, for one command of a sandbox, the session that has the limits and the log.
	whole *session
	alone bool // a sandbox's command that leaves nothing in the background

	// multiplexed says that conn no longer carries plain frames.
	multiplexed atomic.Bool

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
	if err := conn.Send(&wire.Hello{Version: wire.OwnerVersion, Keys: a.public, Evidence: evidence}); err != nil {
		return nil, err
	}

	s := &session{agent: a, secure: secure, conn: conn, digest: digest}
	if err := conn.Receive(&s.job); err != nil {
		return nil, err
	}
	// A kernel that fails prints registers and names, and those may be a workload's.
	if a.console {
		return nil, refuse("this guest has a console, so it accepts no manifest")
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
	a.clock.raise(s.job.Time)
	if s.job.Mode == wire.Resume {
		return s, nil
	}
	return s, s.checkRecipients()
}

// A resumer is what a session leaves running for its owner's later connections.
type resumer interface{ resume(*session) error }

// run is the guest's side of release, execute and account. It returns nil if
// nothing is left to come back to.
func (s *session) run() (resumer, error) {
	if s.job.Mode == wire.Resume {
		return nil, refuse("this guest has no run to return to")
	}
	if s.job.Mode == wire.Sandbox && !s.manifest.Interactive {
		return nil, refuse("the manifest does not allow further commands")
	}
	if s.job.Mode != wire.Sandbox && s.manifest.Restores() {
		return nil, refuse("only a sandbox starts from a checkpoint")
	}
	spec, closeNetwork, err := s.prepare()
	if err != nil {
		return nil, err
	}
	if s.job.Mode == wire.Sandbox {
		return s.openSandbox(spec, closeNetwork)
	}
	if err := s.conn.Receive(new(wire.Begin)); err != nil {
		return nil, err
	}
	if s.job.Mode == wire.Detach {
		return s.detach(spec, closeNetwork)
	}
	exit, err := s.execute(spec, confine.Start)
	if exit, err = s.conclude(exit, err, closeNetwork); err != nil {
		return nil, err
	}
	if s.manifest.Interactive {
		detail, _ := json.Marshal(step{Stdin: s.stdin.digest()}) // a step has nothing that could fail to encode
		s.books.note("stdin", string(detail))
	}
	return nil, s.account(exit)
}

// conclude takes the end of the workload's last process.
func (s *session) conclude(exit wire.Exit, err error, closeNetwork func()) (wire.Exit, error) {
	if closeNetwork(); err == nil {
		exit, err = s.settle(exit)
	}
	return exit, s.discreet(err)
}

// prepare gets all that the workload is to find.
func (s *session) prepare() (spec confine.Spec, closeNetwork func(), err error) {
	if err := s.receiveSecrets(); err != nil {
		return spec, nil, err
	}
	image, err := s.mountImage(s.manifest.Image)
	if err != nil {
		return spec, nil, err
	}
	if s.job.Mode == wire.Sandbox && !s.manifest.HasCommand() {
		image.Cmd = []string{""} // never run: this sandbox starts with no command
	}
	if spec, err = s.workload(image); err != nil {
		return spec, nil, err
	}
	if err := s.buildRoot(spec); err != nil {
		return spec, nil, fmt.Errorf("build the file system: %w", err)
	}
	if err := s.receiveInputs(sandboxDir, spec.UID, spec.GID); err != nil {
		return spec, nil, err
	}
	if closeNetwork, err = s.openNetwork(&spec); err != nil {
		return spec, nil, fmt.Errorf("open the network: %w", err)
	}
	if err := s.lockRoot(&spec); err != nil {
		return spec, nil, fmt.Errorf("lock the file system: %w", err)
	}
	return spec, closeNetwork, nil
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
	told := &wire.Failure{Message: err.Error()}
	if cause, ok := errors.AsType[*wire.Failure](err); ok {
		told.Refused, told.Outcome = cause.Refused, cause.Outcome
	}
	return told
}
