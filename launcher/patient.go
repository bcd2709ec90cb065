package launcher

import (
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"time"
)

// patience is how long a guest may be silent while it owes an answer.
const patience = time.Minute

var (
	errGuestGone   = errors.New("the guest stopped unexpectedly")
	errGuestSilent = errors.New("the guest stopped answering")
)

// A patientConn gives up on a guest that neither sends nor accepts a byte for
// too long. A long transfer is no problem as long as it moves.
type patientConn struct {
	net.Conn
	// paused leaves the deadlines to the caller: a workload may be silent at will.
	paused atomic.Bool
}

func (c *patientConn) Read(p []byte) (int, error) {
	c.extend()
	n, err := c.Conn.Read(p)
	return n, classify(err)
}

func (c *patientConn) Write(p []byte) (int, error) {
	c.extend()
	n, err := c.Conn.Write(p)
	return n, classify(err)
}

func (c *patientConn) extend() {
	if !c.paused.Load() {
		_ = c.SetDeadline(time.Now().Add(patience))
	}
}

// classify also hides io.EOF: the agent never ends the connection first.
func classify(err error) error {
	if err == nil {
		return nil
	}
	if cause, ok := errors.AsType[net.Error](err); ok && cause.Timeout() {
		return errGuestSilent
	}
	return fmt.Errorf("%w (%s)", errGuestGone, err.Error())
}
