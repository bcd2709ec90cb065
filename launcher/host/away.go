package host

import (
	"context"
	"crypto/x509"
	"errors"

	"github.com/cloister/cloister/attest"
)

// A Remote is a Runner with a machine and an installation of its own. What it
// says of them is only its word.
type Remote interface {
	Runner
	// Hardware returns the confidential platform that it can launch, or "".
	Hardware(ctx context.Context) (attest.Platform, error)
	// Roots returns the roots of its evidence on a platform that has no TEE.
	Roots(ctx context.Context, platform attest.Platform) ([]*x509.Certificate, error)
}

// ErrRunnerGone ends a connection that a Remote cut off, or that could not be
// made again in time. The guest is not to blame.
var ErrRunnerGone = errors.New("the connection to the runner ended")
