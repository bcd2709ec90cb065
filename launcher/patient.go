package launcher

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync/atomic"
	"time"

	"github.com/cloister/cloister/launcher/host"
)

// patience is how long a guest may be silent while it owes an answer.
const patience = time.Minute

// maxTurns is how many times a request waits so long while its guest answers others.
const maxTurns = 10

var (
	errGuestGone   = errors.New("the guest stopped unexpectedly")
	errGuestSilent = errors.New("the guest stopped answering")
)

// A patientConn gives up on a guest that neither sends nor accepts a byte for
// too long. A long transfer is no problem as long as it moves.
type patientConn struct {
	net.Conn
	// paused leaves the deadlines to the caller: a workload may run for as long as it likes.
	paused atomic.Bool
	// plain also leaves errors as they are, for bytes that are not the agent's.
	plain atomic.Bool
	// reads counts the starts and the ends of Read, and so is odd during one.
	reads atomic.Uint64
	// failure is the first error of a Read or a Write, other than silence.
	failure atomic.Pointer[error]
	// explain, if set, is asked why the other end has gone.
	explain func() error
	// shared, if set, is a VM that may have many others to answer first.
	shared host.VM
}

func (c *patientConn) Read(p []byte) (int, error) {
	for turn := 1; ; turn++ {
		c.extend()
		began := time.Now()
		c.reads.Add(1)
		n, err := c.Conn.Read(p)
		c.reads.Add(1)
		err = c.classify(err)
		if n > 0 || !errors.Is(err, errGuestSilent) || c.paused.Load() || time.Since(began) < patience/2 || turn == maxTurns || !isSpeaking(c.shared) {
			return n, err
		}
	}
}

// isSpeaking reports whether, by its host's word, vm sends anything in the next few seconds.
func isSpeaking(vm host.VM) bool {
	meter, ok := vm.(host.Meter)
	if !ok {
		return false
	}
	const glance = 5 * time.Second
	ctx, cancel := context.WithTimeout(context.Background(), 4*glance)
	defer cancel()
	before, err := meter.Usage(ctx)
	time.Sleep(glance)
	after, later := meter.Usage(ctx)
	return err == nil && later == nil && after.BytesOut > before.BytesOut
}

func (c *patientConn) Write(p []byte) (int, error) {
	c.extend()
	n, err := c.Conn.Write(p)
	return n, c.classify(err)
}

func (c *patientConn) extend() {
	if !c.paused.Load() && !c.plain.Load() {
		_ = c.SetDeadline(time.Now().Add(patience))
	}
}

// listen lets the guest take as long as it likes while it has a pulse. Once it has
// none, the returned context ends with errGuestSilent, and so does what waits for it.
func (vg *verifiedGuest) listen(ctx context.Context) (context.Context, context.CancelCauseFunc) {
	ctx, stop := context.WithCancelCause(ctx)
	vg.link.paused.Store(true)
	_ = vg.link.SetDeadline(time.Time{})
	go func() {
		if vg.link.awaitSilence(ctx, vg.vm) {
			stop(withOutput(ctx, vg.vm, errGuestSilent))
			vg.vm.Destroy()
		}
	}()
	return ctx, stop
}

// awaitSilence returns true once one Read has outlasted patience while vm was running,
// or false when ctx ends. It counts ticks and reads no clock, so time for which this
// process was itself stopped is not held against the guest.
func (c *patientConn) awaitSilence(ctx context.Context, vm host.VM) bool {
	const gap, doubt = 5 * time.Second, patience / 3
	tick := time.Tick(gap)
	for seen, silence := uint64(0), time.Duration(0); silence < patience; {
		select {
		case <-ctx.Done():
			return false
		case <-tick:
		}
		if now := c.reads.Load(); now != seen || now%2 == 0 {
			seen, silence = now, 0
		} else if silence += gap; silence >= doubt {
			// A runner that is out of reach has a limit of its own.
			if state, err := stateOf(ctx, vm); err != nil || state == host.Paused {
				silence = 0
			}
		}
	}
	return true
}

// outage is for how long, in all, a remote runner was out of reach. The deadlines
// of its connections stand still meanwhile.
func (c *patientConn) outage() time.Duration {
	if remote, ok := c.Conn.(interface{ Outage() time.Duration }); ok {
		return remote.Outage()
	}
	return 0
}

// classify also hides io.EOF: the agent never ends the connection first.
func (c *patientConn) classify(err error) error {
	if err == nil || c.plain.Load() {
		return err
	}
	switch cause, ok := errors.AsType[net.Error](err); {
	case errors.Is(err, host.ErrRunnerGone):
	case ok && cause.Timeout():
		return errGuestSilent
	case c.explain != nil:
		err = c.explain()
	default:
		err = fmt.Errorf("%w (%s)", errGuestGone, err.Error())
	}
	c.failure.CompareAndSwap(nil, new(err))
	return err
}
