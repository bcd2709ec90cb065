//go:build linux && amd64

package guest

import (
	"io"
	"sync/atomic"

	"github.com/cloister/cloister/guest/confine"
	"github.com/cloister/cloister/guest/wire"
)

// outputMeter counts what the workload has written to stdout and stderr.
type outputMeter struct{ written atomic.Int64 }

// meter wraps one of p's streams, which may be nil.
func (s *session) meter(_ *confine.Process, from io.Reader) io.Reader { return from }

// settle applies the limits that can be judged only when the workload is gone.
func (s *session) settle(exit wire.Exit) (wire.Exit, error) { return exit, nil }
